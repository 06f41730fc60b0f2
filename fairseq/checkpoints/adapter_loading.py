"""Creating an adapter file from a model, and loading adapter files onto their parent."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import starmap
from pathlib import Path

import torch
from torch import Tensor

from fairseq.checkpoints.adapter_file import AdapterFile
from fairseq.checkpoints.peft_import import convert_peft_directory
from fairseq.checkpoints.weights import compute_parent_fingerprint, create_adapters
from fairseq.config.lang_pair import SIDES, LangPair
from fairseq.errors import UserError
from fairseq.models.translation_model import TranslationModel
from fairseq.tasks.adapter_bases import Fingerprints, compute_fingerprints, get_base_fingerprints, require_same_base
from fairseq.tasks.adapter_registry import AdapterEntry, get_adapter_kind
from fairseq.tasks.task import Task
from fairseq.text.dictionary import Dictionary
from fairseq.text.pipeline import TextPipeline
from fairseq.utils.serialization import from_record, to_record


def create_adapter_file(task: Task, model: TranslationModel, names: Collection[str]) -> AdapterFile:
    registry, subword_models = task.adapters, task.pipeline.language_models if task.pipeline else {}
    fingerprints = compute_fingerprints(model)
    routes = [registry.route(pair, None) for pair in task.list_usable_pairs()]
    vocabularies = {
        language: {
            "dictionary": task.dictionaries["encoder", language].serialized_symbols,
            "subword_model": b64encode(subword_models[language]).decode(),
        }
        for language in registry.added_languages
        if language in names
    }
    return AdapterFile(
        compute_parent_fingerprint(model),
        {name: to_record(registry.entries[name]) for name in names},
        [pair.languages for pair in routes if set(names) & {*pair.adapters[0], *pair.adapters[1]}],
        vocabularies,
        {key: parameter.detach().cpu() for key, parameter in model.named_adapter_parameters(names).items()},
        {name: get_base_fingerprints(registry, name, fingerprints) for name in names},
    )


def read_adapters(path: Path, task: Task, model: TranslationModel) -> AdapterFile:
    """Read an adapter file, or convert a peft directory for `model`, which is not modified."""
    return convert_peft_directory(path, task, model) if path.is_dir() else AdapterFile.load(path)


def load_adapter_files(task: Task, model: TranslationModel, paths: Sequence[Path], parent: Path) -> Task:
    """Load the files' tensors into `model`, and return `task` with their adapters, languages and pairs."""
    if not paths:
        return task
    get_fingerprint = cache(partial(compute_parent_fingerprint, model))
    source_paths = dict.fromkeys(task.adapters.entries, parent)
    bases: list[tuple[str, Fingerprints]] = []
    for path in paths:
        file = read_adapters(path, task, model)
        require_same_parent(file, path, get_fingerprint, parent)
        require_same_tensors(model, file, path, source_paths)
        create_adapters(model, file.tensors)
        require_same_shapes(parameters := model.named_adapter_parameters(file.adapters), file.tensors, path)
        for key, parameter in parameters.items():
            parameter.data = file.tensors[key].to(torch.float32, copy=True)
        source_paths |= dict.fromkeys(file.adapters, path)
        task = extend_task(task, file, path)
        bases += file.bases.items()
    task.adapters.require_base_kinds()
    fingerprints = compute_fingerprints(model)
    for name, expected in bases:
        require_same_base(task.adapters, name, expected, fingerprints, source_paths)
    return task


def require_same_parent(file: AdapterFile, path: Path, get_fingerprint: Callable[[], str], parent: Path) -> None:
    if file.parent_fingerprint is not None and file.parent_fingerprint != get_fingerprint():
        raise UserError(
            f"{path} was trained on another parent ({file.parent_fingerprint}) "
            f"than that of {parent} ({get_fingerprint()})"
        )


def require_same_tensors(model: TranslationModel, file: AdapterFile, path: Path, source_paths: dict[str, Path]) -> None:
    """`file` may contain an adapter that `model` already has, but only with identical tensors."""
    for name in file.adapters.keys() & source_paths.keys():
        for key, parameter in model.named_adapter_parameters([name]).items():
            if key not in file.tensors or not torch.equal(parameter.cpu(), file.tensors[key].float()):
                raise UserError(f"{path} and {source_paths[name]} have different adapters for {name}; give only one")


def require_same_shapes(parameters: Mapping[str, Tensor], tensors: Mapping[str, Tensor], path: Path) -> None:
    expected_shapes = {key: parameter.shape for key, parameter in parameters.items()}
    if {key: tensor.shape for key, tensor in tensors.items()} != expected_shapes:
        raise UserError(f"{path} is damaged: its tensors do not fit its parent")


def extend_task(task: Task, file: AdapterFile, path: Path) -> Task:
    entries = {name: from_record(AdapterEntry, entry) for name, entry in file.adapters.items()}
    domains = [name.removeprefix("domain:") for name in entries if get_adapter_kind(name) == "domain"]
    file_domains = tuple(dict.fromkeys([*task.adapters.file_domains, *domains]))
    dictionaries, pipeline = dict(task.dictionaries), task.pipeline
    for language, vocabulary in file.vocabularies.items():
        dictionaries |= {(side, language): Dictionary(vocabulary["dictionary"].split("\n")) for side in SIDES}
        pipeline = (pipeline or TextPipeline()).with_language_model(language, b64decode(vocabulary["subword_model"]))
    return replace(
        task,
        adapters=replace(task.adapters.merge(entries, path), file_domains=file_domains),
        dictionaries=dictionaries,
        pipeline=pipeline,
        trained_pairs=tuple(dict.fromkeys([*task.trained_pairs, *starmap(LangPair, file.trained_pairs)])),
    )
