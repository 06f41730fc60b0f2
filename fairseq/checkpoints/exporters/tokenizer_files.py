"""Writing the tokenizer and the generation config that every exported directory has, in transformers' format."""

import logging
import shutil
from pathlib import Path
from typing import Any

from fairseq.checkpoints.exporters.json_files import remove_path_settings, write_json
from fairseq.checkpoints.exporters.routed_model import RoutedModel
from fairseq.checkpoints.exporters.tokenizer_definition import create_tokenizer_definition
from fairseq.config.inference import SearchConfig
from fairseq.config.presets import T5
from fairseq.tasks.direction import Direction
from fairseq.text.subword_tokenizers import remove_training_paths
from fairseq.text.tokenizer_config import TOKENIZER_CLASSES
from fairseq.utils.pretrained_files import read_json

logger = logging.getLogger(__name__)

_CONFIG_NAME, _GENERATION_NAME = "tokenizer_config.json", "generation_config.json"
_SENTENCEPIECE_NAMES = "sentencepiece.bpe.model", "spiece.model", "source.spm", "target.spm"
_COPIED_NAMES = (
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "target_vocab.json", "merges.txt"),
)
TOKENIZER_FILE_NAMES = _CONFIG_NAME, _GENERATION_NAME, *_SENTENCEPIECE_NAMES, *_COPIED_NAMES
_MAX_OUTPUT_LENGTH = 1024  # transformers' default of 20 tokens would truncate translations


def write_tokenizer(routed: RoutedModel, directory: Path) -> None:
    if routed.task.pretrained:
        settings = _copy_pretrained_tokenizer(routed, directory)
    else:
        settings = _write_converted_tokenizer(routed.direction, directory)
    write_json(directory / _CONFIG_NAME, settings)


def _copy_pretrained_tokenizer(routed: RoutedModel, directory: Path) -> dict[str, Any]:
    """Return the tokenizer's settings, with the direction's languages as its defaults."""
    source, direction = routed.locate_parent_files(), routed.direction
    for name in (*_COPIED_NAMES, *_SENTENCEPIECE_NAMES):
        if (path := source.find_file(name)) and name in _SENTENCEPIECE_NAMES:
            (directory / name).write_bytes(remove_training_paths(path.read_bytes()))
        elif path:
            shutil.copyfile(path, directory / name)
    settings = remove_path_settings(read_json(path)) if (path := source.find_file(_CONFIG_NAME)) else {}
    if not settings.get("tokenizer_class"):  # only an export for transformers has a config.json that implies it
        config = read_json(source.get_file("config.json"))
        class_names = TOKENIZER_CLASSES[config["model_type"]]
        is_nllb = "NllbTokenizer" in class_names and not (directory / "vocab.json").exists()
        settings["tokenizer_class"] = config.get("tokenizer_class") or ("NllbTokenizer" if is_nllb else class_names[0])
    if routed.task.architecture.arch == T5 and "<extra_id_0>" not in direction.source_dictionary.ids:
        settings.setdefault("extra_ids", 0)  # the default adds 100 tokens, for which peft would resize the embeddings
    framing, symbols = direction.framing, direction.source_dictionary.symbols
    if routed.task.config.decoder_langtok and framing.source_first is not None and framing.target_first is not None:
        settings["src_lang"] = symbols[framing.source_first].strip("_")
        settings["tgt_lang"] = symbols[framing.target_first].strip("_")
    return settings


def _write_converted_tokenizer(direction: Direction, directory: Path) -> dict[str, Any]:
    """Return the tokenizer's settings."""
    write_json(directory / "tokenizer.json", create_tokenizer_definition(direction))
    pipeline = direction.pipeline
    if pipeline and pipeline.tokenizer == "moses":
        logger.warning("the exported tokenizer has no Moses step: tokenize its input and detokenize its output")
    if not (pipeline and pipeline.has_subword_model):
        logger.warning(
            "the exported tokenizer has no subword model, and only splits at spaces; "
            "--sentencepiece-model or --bpe-codes adds one"
        )
    dictionary = direction.target_dictionary
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **{f"{name}_token": dictionary.symbols[index] for name, index in dictionary.specials._asdict().items()},
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }


def write_generation_config(routed: RoutedModel, directory: Path) -> None:
    """Write the direction's special tokens, and the search settings that our commands use by default."""
    task, framing, specials = routed.task, routed.direction.framing, routed.direction.search_specials
    search = SearchConfig().with_defaults(task.search_defaults)
    # transformers' lengths include the decoder's start token, and its maximum also includes </s>.
    max_length = min(task.architecture.max_source_positions, task.architecture.max_target_positions, _MAX_OUTPUT_LENGTH)
    settings = {
        "decoder_start_token_id": framing.decoder_start,
        "forced_bos_token_id": framing.target_first,
        "eos_token_id": specials.eos,
        "forced_eos_token_id": specials.eos,
        "pad_token_id": specials.pad,
        "bad_words_ids": [[specials.pad]],
        "num_beams": search.beam,
        "length_penalty": search.lenpen if search.beam > 1 else None,
        "no_repeat_ngram_size": search.no_repeat_ngram_size,
        "min_length": search.min_len + 1 if "min_len" in task.search_defaults else None,
        "max_length": max_length if search.max_len_b is None else search.max_len_b + 2,
    }
    write_json(directory / _GENERATION_NAME, {name: value for name, value in settings.items() if value is not None})
