"""Exporting a checkpoint: some of its adapters, the whole model as one file, or a directory for another library."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from fairseq.checkpoints.adapter_file import SUFFIX, AdapterFile
from fairseq.checkpoints.adapter_loading import create_adapter_file
from fairseq.checkpoints.checkpoint import Checkpoint, create_envelope, save_checkpoint
from fairseq.checkpoints.exporters.directory import export_directory
from fairseq.checkpoints.loading import LoadedModel, load_model
from fairseq.checkpoints.run_state import RunState
from fairseq.checkpoints.task_schema import encode_task, encode_upstream_settings
from fairseq.checkpoints.weights import get_model_weights
from fairseq.config.adapters import AdapterFilesConfig
from fairseq.config.checkpoints import ExportSelectionConfig
from fairseq.config.model import ModelConfig
from fairseq.errors import UserError, format_list
from fairseq.models.translation_model import parse_adapter_name
from fairseq.results import ExportResult
from fairseq.tasks.adapter_bases import get_adapter_name
from fairseq.tasks.adapter_registry import AdapterRegistry
from fairseq.tasks.pretrained import BertSpec, PretrainedSpec
from fairseq.utils.files import open_model_output
from fairseq.utils.overwrite import require_not_input

logger = logging.getLogger(__name__)


def open_model(path: Path, config: ModelConfig) -> tuple[Checkpoint, LoadedModel]:
    """Load a model for `fairseq-adapters`, whose -s and -t cannot select a direction."""
    checkpoint = Checkpoint.load(path)
    if checkpoint.metadata and config.languages.explicit_names:
        raise UserError(
            f"-s, -t and --lang-pairs are for a checkpoint that records no direction, unlike {path}; "
            "to export only some adapters, use --lang or --pair"
        )
    return checkpoint, load_model(checkpoint, config)


def export_checkpoint(path: Path, config: ModelConfig, selection: ExportSelectionConfig) -> ExportResult:
    if (output := selection.output) is None:
        raise UserError(f"name the {'directory' if selection.format else 'file'} to write with -o")
    if selection.format:
        if selection.lang or selection.pair or selection.family:
            raise UserError("--lang, --pair and --family do not go with --format; name the direction with -s and -t")
        return export_directory(path, config, selection, output)
    if output.suffix != SUFFIX and (selection.lang or selection.pair or selection.family):
        raise UserError(f"the name of an adapter file must end in {SUFFIX}, and {output} does not")
    checkpoint, loaded = open_model(path, config)
    task, registry = loaded.task, loaded.task.adapters
    require_not_input(output, [Path(task.pretrained.name)] if task.pretrained else [])
    for name in selection.adapter_names:
        if name not in registry.entries:
            raise UserError(f"the model has no adapters for {name}; it has {format_list(registry.entries)}")
        registry.require_current(name)
    names = selection.adapter_names or _select_default_adapters(checkpoint, registry, config.adapter_files, selection)
    if output.suffix != SUFFIX:
        return _export_model(loaded, names, output)
    if not names and registry.domains and not selection.domain:
        raise UserError(f"name the domain to export with --domain: {format_list(registry.domains)}")
    if not names:
        raise UserError(f"{path} has no adapters of --finetune; for the whole model, name a .pt file")
    create_adapter_file(task, loaded.model, names).save(output)
    logger.info(f"wrote the adapters for {format_list(names)} to {output}")
    return ExportResult(output, tuple(names))


def _select_default_adapters(
    checkpoint: Checkpoint, registry: AdapterRegistry, files: AdapterFilesConfig, selection: ExportSelectionConfig
) -> list[str]:
    """Return the adapters that the run trained or that --adapters gives, and those that they were trained over."""
    state, entries = RunState.from_checkpoint(checkpoint), registry.entries
    domain_names = {f"domain:{domain}" for domain in registry.domains}
    # An export, or a checkpoint from before format version 3, does not list what was trained.
    names = set(state.trained_adapters) or entries.keys() - domain_names
    if state.domain:
        names.add(f"domain:{state.domain}")
    names |= {name for path in files.file_paths for name in AdapterFile.load(path).adapters}
    names |= {f"domain:{domain}" for domain in registry.file_domains}
    pending_names = list(names)
    while pending_names:
        base_names = {get_adapter_name(part) for part in entries[pending_names.pop()].base_parts}
        new_names = (base_names & entries.keys()) - names
        names |= new_names
        pending_names += new_names
    if "none" in selection.domain:
        names -= domain_names
    return [name for name in entries if name in names]


def _export_model(loaded: LoadedModel, selected_names: Collection[str], output: Path) -> ExportResult:
    """Write the model with all its adapters, except the domains that are not among `selected_names`."""
    registry = loaded.task.adapters
    omitted_names = {f"domain:{domain}" for domain in registry.domains} - set(selected_names)
    entries = {name: entry for name, entry in registry.entries.items() if name not in omitted_names}
    task = loaded.add_dictionaries(loaded.task.list_usable_pairs()).task
    task = replace(
        task,
        adapters=replace(registry, entries=entries),
        pipeline=task.pipeline and task.pipeline.remove_paths(),
        pretrained=task.pretrained and _remove_local_path(task.pretrained),
        berts={side: _remove_local_path(spec) for side, spec in task.berts.items()},
    )
    loaded.model.external_parameters.clear()
    weights = {
        key: tensor
        for key, tensor in get_model_weights(loaded.model).items()
        if parse_adapter_name(key) not in omitted_names
    }
    record = encode_task(task) | {"is_foreign": task.is_from_upstream}
    with open_model_output(output) as temporary_path:
        save_checkpoint(create_envelope(encode_upstream_settings(task), weights, record), temporary_path)
    omission = f", without {format_list(sorted(omitted_names))}" if omitted_names else ""
    logger.info(f"wrote the whole model to {output}{omission}")
    if not (task.pipeline and task.pipeline.has_subword_model):
        logger.warning(
            "the exported model has no subword model, so its input must be tokenized; "
            "--sentencepiece-model or --bpe-codes adds one"
        )
    return ExportResult(output, tuple(entries))


def _remove_local_path[Spec: (PretrainedSpec, BertSpec)](spec: Spec) -> Spec:
    """Reduce a local directory, which a `spec` without a revision names, to its base name."""
    return spec if spec.revision else replace(spec, name=Path(spec.name).name)
