"""Describing a checkpoint or an adapter file."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from itertools import product, starmap
from pathlib import Path

from torch import Tensor

from fairseq.checkpoints.adapter_file import SUFFIX, AdapterFile
from fairseq.checkpoints.export import open_model
from fairseq.checkpoints.weights import compute_parent_fingerprint
from fairseq.config.lang_pair import SIDES, LangPair
from fairseq.config.model import ModelConfig
from fairseq.errors import UserError
from fairseq.models.translation_model import parse_adapter_name
from fairseq.modules.adapter_spec import AdapterSpec, read_adapter_specs
from fairseq.results import AdapterFileInfo, AdapterInfo, ModelInfo
from fairseq.tasks.adapter_bases import get_adapter_name
from fairseq.tasks.adapter_registry import AdapterEntry, get_adapter_kind
from fairseq.tasks.task import Task
from fairseq.utils.serialization import from_record


def read_info(path: Path, config: ModelConfig) -> ModelInfo | AdapterFileInfo:
    if path.suffix == SUFFIX:
        file = AdapterFile.load(path)
        entries = {name: from_record(AdapterEntry, entry) for name, entry in file.adapters.items()}
        directions = tuple(map(str, starmap(LangPair, file.trained_pairs)))
        return AdapterFileInfo(str(file.parent_fingerprint), directions, _describe_adapters(entries, file.tensors))
    _, loaded = open_model(path, config)
    task, parameters = loaded.task, dict(loaded.model.named_parameters())
    sources, targets = map(task.list_languages, SIDES)
    usable_pairs = [pair for pair in starmap(LangPair, product(sources, targets)) if _is_usable(task, pair)]
    return ModelInfo(
        parent_fingerprint=compute_parent_fingerprint(loaded.model),
        trained_directions=tuple(str(pair) for pair in usable_pairs if pair in task.trained_pairs),
        adapters=_describe_adapters(task.adapters.entries, parameters),
        architecture=task.architecture.arch,
        task=task.config.task,
        parameter_count=sum(parameter.numel() for parameter in parameters.values()),
        subword_model=task.pipeline.bpe if task.pipeline else None,
        source_languages=tuple(sources),
        target_languages=tuple(targets),
        unseen_directions=tuple(
            str(pair) for pair in usable_pairs if pair not in task.trained_pairs and pair.source != pair.target
        ),
    )


def _is_usable(task: Task, pair: LangPair) -> bool:
    with suppress(UserError):
        task.require_translatable(pair)
        return not task.adapters.describe_missing(pair, None)
    return False


def _describe_adapters(entries: Mapping[str, AdapterEntry], tensors: Mapping[str, Tensor]) -> tuple[AdapterInfo, ...]:
    parameter_counts: Counter[str | None] = Counter()
    layers: dict[tuple[str | None, str], set[int]] = {}  # by adapter name and side
    for key, tensor in tensors.items():
        parameter_counts[parse_adapter_name(key)] += tensor.numel()
        stack_name, is_in_layer, suffix = key.partition(".layers.")
        if is_in_layer:
            side, layer_index = stack_name.rpartition(".")[2], int(suffix.partition(".")[0])
            layers.setdefault((parse_adapter_name(key), side), set()).add(layer_index)
    specs: defaultdict[str | None, list[AdapterSpec]] = defaultdict(list)
    for path, spec in read_adapter_specs(tensors).items():
        specs[parse_adapter_name(path)].append(spec)
    return tuple(
        AdapterInfo(
            name=name.rpartition(":")[2],
            kind=get_adapter_kind(name),
            members=entry.members,
            has_vocabulary=entry.is_added,
            parameter_count=parameter_counts[name],
            layers={side: tuple(sorted(layers[name, side])) for side in SIDES if (name, side) in layers},
            base_adapters=tuple(sorted(set(map(get_adapter_name, entry.base_parts)))),
            is_outdated=entry.is_outdated,
            plugin_types=tuple(sorted({spec.type_name for spec in specs[name] if spec.is_plugin})),
            lora_alphas=tuple(sorted({spec.alpha for spec in specs[name] if spec.alpha and spec.is_scaled})),
        )
        for name, entry in entries.items()
    )
