"""Writing a model's config.json and model.safetensors for transformers."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq.checkpoints.exporters.json_files import remove_path_settings, write_json
from fairseq.checkpoints.exporters.routed_model import BANNED_SCORE, RoutedModel
from fairseq.checkpoints.exporters.tokenizer_definition import Vocabulary
from fairseq.checkpoints.exporters.transformers_architecture import create_config
from fairseq.checkpoints.formats.tensor_files import write_safetensors
from fairseq.checkpoints.formats.transformers_names import SHARED_EMBEDDING_NAME, T5_FAMILIES
from fairseq.config.lang_pair import SIDES
from fairseq.models.translation_model import parse_adapter_name
from fairseq.utils.pretrained_files import read_json

_SOURCE_TABLE, _TARGET_TABLE = (f"{side}.embed_tokens.weight" for side in SIDES)
_OUTPUT_WEIGHT, _OUTPUT_BIAS = "decoder.output_projection.weight", "decoder.output_projection.bias"


def write_transformers_model(routed: RoutedModel, directory: Path) -> None:
    routed.merge_adapters()
    tensors: dict[str, Tensor] = {
        name: parameter
        for side, stack in routed.stacks.items()
        for name, parameter in stack.named_parameters(side, remove_duplicate=False)
        if parse_adapter_name(name) is None
    }
    if routed.task.pretrained:
        config = remove_path_settings(read_json(routed.locate_parent_files().get_file("config.json")))
    else:
        vocabulary = Vocabulary.from_direction(routed.direction)
        config = create_config(routed, len(vocabulary.symbols))
        tensors |= _create_position_tables(routed, config) | _convert_vocabulary(tensors, vocabulary, config)
    if _OUTPUT_BIAS in tensors:
        tensors[_OUTPUT_BIAS] = tensors[_OUTPUT_BIAS][None]
    _apply_weight_tying(tensors, config)
    family = config["model_type"]
    write_json(directory / "config.json", config | {"dtype": "float32", "torch_dtype": "float32"})
    write_safetensors(
        directory / "model.safetensors",
        {routed.get_transformers_name(family, name): tensor for name, tensor in tensors.items()},
    )


def _create_position_tables(routed: RoutedModel, config: dict[str, Any]) -> dict[str, Tensor]:
    unused_row_counts = {"fsmt": config["pad_token_id"] + 1, "bart": 2, "mbart": 2, "blenderbot": 0}
    if (offset := unused_row_counts.get(config["model_type"])) is None:
        return {}
    tables = {side: routed.get_position_table(side)[: config["max_position_embeddings"]] for side in SIDES}
    return {f"{side}.embed_positions.weight": F.pad(table, (0, 0, offset, 0)) for side, table in tables.items()}


def _convert_vocabulary(
    tensors: dict[str, Tensor], vocabulary: Vocabulary, config: dict[str, Any]
) -> dict[str, Tensor]:
    """Return the embedding tables with a row for each id of `vocabulary`. The decoder cannot output the added rows."""
    converted = {_SOURCE_TABLE: tensors[_SOURCE_TABLE][vocabulary.source_ids]}
    target_count = len(tensors[_TARGET_TABLE])
    if added_count := config.get("vocab_size", target_count) - target_count:
        converted |= {name: F.pad(tensors[name], (0, 0, 0, added_count)) for name in (_TARGET_TABLE, _OUTPUT_WEIGHT)}
        converted[_OUTPUT_BIAS] = F.pad(torch.zeros(target_count), (0, added_count), value=BANNED_SCORE)
    return converted


def _apply_weight_tying(tensors: dict[str, Tensor], config: dict[str, Any]) -> None:
    """Store one copy of the tables that transformers ties, under the name that it reads."""
    family, table = config["model_type"], tensors[_TARGET_TABLE]
    has_shared_module = family != "fsmt" and config.get("share_encoder_decoder_embeddings", True)
    is_tied = config.get("tie_word_embeddings", True)
    if is_tied and tensors[_OUTPUT_WEIGHT] is table:
        del tensors[_OUTPUT_WEIGHT]
    if family in T5_FAMILIES or (is_tied and has_shared_module):
        del tensors[_SOURCE_TABLE], tensors[_TARGET_TABLE]
    elif is_tied and family == "fsmt":
        del tensors[_SOURCE_TABLE]
    if has_shared_module:
        tensors[SHARED_EMBEDDING_NAME] = table
