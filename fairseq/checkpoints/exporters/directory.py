"""Exporting one direction of a model as a directory for peft, transformers or CTranslate2."""

import logging
from pathlib import Path

import torch

from fairseq.checkpoints.checkpoint import Checkpoint
from fairseq.checkpoints.exporters.ctranslate2_model import write_ctranslate2_model
from fairseq.checkpoints.exporters.peft_adapter import write_peft_adapter
from fairseq.checkpoints.exporters.routed_model import RoutedModel
from fairseq.checkpoints.exporters.tokenizer_definition import convert_symbols
from fairseq.checkpoints.exporters.tokenizer_files import (
    TOKENIZER_FILE_NAMES,
    write_generation_config,
    write_tokenizer,
)
from fairseq.checkpoints.exporters.transformers_model import write_transformers_model
from fairseq.checkpoints.formats import peft_files
from fairseq.checkpoints.formats.transformers_config import ANY_PAIR
from fairseq.checkpoints.loading import LoadedModel, load_model
from fairseq.checkpoints.run_state import RunState
from fairseq.config.checkpoints import ExportSelectionConfig
from fairseq.config.data import DirectionConfig
from fairseq.config.lang_pair import SIDES
from fairseq.config.model import ModelConfig
from fairseq.data.examples import Framing
from fairseq.errors import UserError, format_list
from fairseq.modules.adapter_spec import read_adapter_specs
from fairseq.modules.plugins import LORA
from fairseq.results import ExportResult
from fairseq.tasks.direction import Direction, select_pairs
from fairseq.tasks.task import Task
from fairseq.utils.files import open_directory_output

logger = logging.getLogger(__name__)

# An existing output directory that has any other file is never replaced.
_FILE_NAMES = {
    *TOKENIZER_FILE_NAMES,
    *(peft_files.CONFIG_NAME, peft_files.WEIGHT_FILE_NAMES[0], "config.json", "model.safetensors", "model.bin"),
    *(f"{side}_vocabulary.json" for side in ("source", "target", "shared")),
}


@torch.no_grad()
def export_directory(path: Path, config: ModelConfig, selection: ExportSelectionConfig, output: Path) -> ExportResult:
    checkpoint = Checkpoint.load(path)
    loaded = load_model(checkpoint, config)
    task = loaded.task
    if task.architecture.is_single_pair:
        raise UserError(f"{selection.format} cannot express --arch {task.architecture.arch}; export a .pt file instead")
    direction = _select_direction(loaded, config.languages, _select_domain(checkpoint, task, selection))
    routed = RoutedModel(task, loaded.model.requires_grad_(False), direction, config.pretrained_copy.pretrained)
    adapter_names = _require_only_lora(routed, selection, [path, *config.adapter_files.adapters])
    inputs = [Path(name) for name in (task.pretrained and task.pretrained.name, selection.base_model) if name]
    with open_directory_output(output, _FILE_NAMES, inputs) as directory:
        if selection.format == "peft":
            write_peft_adapter(routed, directory, selection.base_model)
        elif selection.format == "transformers":
            write_transformers_model(routed, directory)
        else:
            write_ctranslate2_model(routed, directory)
        write_tokenizer(routed, directory)
        write_generation_config(routed, directory)
    logger.info(f"wrote {output} for {selection.format}; adapters: {format_list(adapter_names)}")
    _log_required_prefixes(routed, selection)
    return ExportResult(output, tuple(adapter_names))


def _select_domain(checkpoint: Checkpoint, task: Task, selection: ExportSelectionConfig) -> str | None:
    """The default is the domain of --adapters, or else the one that the checkpoint's run trained."""
    registry = task.adapters
    if len(selection.domain) > 1:
        raise UserError(f"--format {selection.format} holds one domain, not {format_list(selection.domain)}")
    requested = next(iter(selection.domain), None)
    if requested is None and not registry.file_domains:
        requested = RunState.from_checkpoint(checkpoint).domain
        if requested is None and registry.domains:
            raise UserError(f"name the domain to export with --domain: {format_list(registry.domains)}, or none")
    return registry.select_domain(requested)


def _select_direction(loaded: LoadedModel, languages: DirectionConfig, domain: str | None) -> Direction:
    """A pretrained model whose weights are the same for all directions needs none, and gets no language tokens."""
    task = loaded.task
    usable_pairs = task.list_usable_pairs()
    if task.pretrained and not (task.adapters.kind or languages.explicit_names) and len(usable_pairs) != 1:
        pair = task.pairs[0]
        source, target = (task.dictionaries[task.get_embedding_key(side, pair.source)] for side in SIDES)
        framing = Framing(decoder_start=task.pretrained.decoder_start)
        return Direction(task.adapters.route(pair, domain), source, target, framing, task.pipeline)
    pairs = select_pairs(languages, usable_pairs, "the model")
    if len(pairs) > 1:
        raise UserError(f"the export holds one direction: choose among {format_list(pairs):.300} with -s and -t")
    task.require_translatable(pair := task.resolve_pair(pairs[0]))
    if added_languages := set(pair.languages) & set(task.adapters.added_languages):
        raise UserError(
            f"{min(added_languages)} has a separate vocabulary, from --new-langs; export a .pt file instead"
        )
    return loaded.create_direction(pair, domain)


def _require_only_lora(routed: RoutedModel, selection: ExportSelectionConfig, model_paths: list[Path]) -> list[str]:
    """Return the names of the direction's adapters. `model_paths` are the checkpoint and its adapter files."""
    route = routed.direction.lang_pair
    names = [name for name in routed.task.adapters.entries if name in route.adapters[0] + route.adapters[1]]
    for name in names:
        specs = read_adapter_specs(routed.model.named_adapter_parameters([name])).values()
        if type_name := next((spec.type_name for spec in specs if spec.type_name != LORA), None):
            pair = "SRC-TGT" if route.languages == ANY_PAIR else route.pair
            raise UserError(
                f"{selection.format} cannot express the {type_name} adapter {name}. Distil it into LoRA, and export "
                f"that: fairseq-train DATA --finetune --finetune-from-model PARENT --lora-rank 16 --lang-pairs {pair} "
                f"--distil {pair} --distil-teacher {' '.join(map(str, model_paths))} --save-dir DIRECTORY"
            )
    return names


def _log_required_prefixes(routed: RoutedModel, selection: ExportSelectionConfig) -> None:
    """Log the tokens that the library does not add by itself."""
    task, direction = routed.task, routed.direction
    framing, source_symbols = direction.framing, direction.source_dictionary.symbols
    prefix_ids = list(framing.source_prompt)
    if task.pretrained and task.config.encoder_langtok == "tgt" and framing.source_first is not None:
        prefix_ids.append(framing.source_first)
    if prefix_ids:
        prefix = direction.join_subwords(" ".join(source_symbols[index] for index in prefix_ids), None)
        logger.info(f"start each source with {prefix + ' '!r}")
    if framing.target_first is not None and selection.format == "ctranslate2":
        token = convert_symbols(direction.target_dictionary, direction.pipeline)[framing.target_first]
        logger.info(f"pass the target_prefix {[token]} for each sentence")
    if selection.format == "peft":
        logger.info("peft does not read generation_config.json: pass it to generate() as generation_config")
