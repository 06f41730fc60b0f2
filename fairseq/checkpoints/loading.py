"""Loading a model from any checkpoint, and creating a new one."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch

from fairseq.checkpoints.adapter_loading import load_adapter_files
from fairseq.checkpoints.adapter_packing import (
    PackedAdapters,
    attach_packed_adapters,
    get_adapter_modules,
    list_stacks,
    pack_adapters,
)
from fairseq.checkpoints.berts import initialize_berts, load_external_bert_weights
from fairseq.checkpoints.checkpoint import Checkpoint
from fairseq.checkpoints.external_weights import load_external_weights
from fairseq.checkpoints.formats.peft_files import is_peft_directory
from fairseq.checkpoints.peft_import import Updates, read_peft_updates
from fairseq.checkpoints.resources import Resources
from fairseq.checkpoints.task_schema import create_task, read_task
from fairseq.checkpoints.weights import load_weights
from fairseq.config.flags import refuse_flags
from fairseq.config.lang_pair import LangPair
from fairseq.config.model import DropoutConfig, ModelConfig, PluginConfig
from fairseq.errors import UserError, format_list
from fairseq.models.build import EmbeddingKey, build_model, build_single_pair_model
from fairseq.models.translation_model import TranslationModel
from fairseq.tasks.direction import Direction
from fairseq.tasks.task import Task
from fairseq.text.dictionary import Dictionary
from fairseq.utils.plugins import import_user_module

_BERT_ONLY_FLAGS = {"adapter_dimension", "enc_top_layer_adapter", "dec_top_layer_adapter", "bert_dropout"}
_DEFAULT_DROPOUT = DropoutConfig()


@dataclass(frozen=True)
class LoadedModel:
    task: Task
    model: TranslationModel
    resources: Resources
    checkpoint_pairs: tuple[LangPair, ...] = ()  # `task.trained_pairs`, without the pairs that adapter files added
    initial_updates: Updates = field(default_factory=dict)  # of a peft adapter, from which new adapters start
    file_adapter_names: frozenset[str] = frozenset()  # those that --adapters added
    packed_copies: PackedAdapters = field(default_factory=dict)  # of those adapters, for int8
    packed_adapters: PackedAdapters = field(default_factory=dict)  # those of `task` that `model` lacks
    extension: Any = None  # if `model` is the private copy of a `ModelExtension`

    def add_dictionaries(self, pairs: Iterable[LangPair]) -> Self:
        """Return a copy whose task has the dictionaries of `pairs`, which upstream's checkpoints lack."""
        task = self.task
        for pair in pairs:
            task = self.resources.add_dictionaries(task, pair, self.model)
        return replace(self, task=task)

    def pack_file_adapters(self) -> Self:
        """Return a copy whose int8 directions do not quantize the adapters of --adapters, as with --adapter-dir."""
        modules = get_adapter_modules(self.model, self.file_adapter_names)
        packed = pack_adapters(list_stacks(self.model), modules, self.model.backend.activation_dtype)
        return replace(self, packed_copies=packed)

    def create_direction(self, pair: LangPair, domain: str | None) -> Direction:
        direction = self.add_dictionaries([pair]).task.create_direction(pair, domain)
        copies = self.packed_copies if self.model.backend.precision == torch.int8 else {}
        if not (copies or self.packed_adapters or self.extension):
            return direction
        route = attach_packed_adapters(direction.lang_pair, self.model, self.packed_adapters, copies)
        return replace(direction, lang_pair=replace(route, extension=self.extension))


def load_model(
    checkpoint: Checkpoint,
    config: ModelConfig,
    *,
    dropout: DropoutConfig = _DEFAULT_DROPOUT,
    is_frozen_parent: bool = False,
    is_one_of_several: bool = False,
    dictionary_directory: Path | None = None,
) -> LoadedModel:
    """Build the checkpoint's model on the CPU, with its weights and with the adapter files of `config`.

    With `is_frozen_parent`, the task records the checksum of a pretrained parent, whose weights stay external,
    and a peft directory is returned as `initial_updates` instead of being loaded.
    With `is_one_of_several`, flags that this model cannot use are accepted, since they may be for another.
    `dictionary_directory` replaces the checkpoint's directory as the default location of dictionary files.
    """
    import_plugins(config.plugins)
    task = read_task(checkpoint, config)
    checkpoint_pairs = task.trained_pairs
    if not is_one_of_several:
        _refuse_unused_flags(task, config, dropout)
    # Other models' embeddings start empty, and take their row counts from the checkpoint.
    model = _build_empty_model(task, dropout, task.dictionaries if task.pretrained else {})
    if (spec := task.pretrained) and not all(name in checkpoint.weights for name, _ in model.named_parameters()):
        # A pretrained model that is named directly has no fingerprint against which to verify a copy.
        copy_name = None if spec.fingerprint is None else config.pretrained_copy.pretrained
        task = replace(task, pretrained=load_external_weights(model, spec, copy_name, is_frozen_parent))
    task = load_external_bert_weights(task, model, checkpoint, config.bert_names)
    load_weights(model, checkpoint)
    paths = [*filter(is_peft_directory, [checkpoint.path]), *config.adapter_files.adapters]
    initial_paths = [path for path in paths if is_frozen_parent and path.is_dir()]
    if len(initial_paths) > 1:
        raise UserError(f"training can start from only one peft directory, not from {format_list(initial_paths)}")
    initial_updates = read_peft_updates(initial_paths[0], task, model) if initial_paths else {}
    checkpoint_adapters = task.adapters.entries.keys()
    task = load_adapter_files(task, model, [path for path in paths if path not in initial_paths], checkpoint.path)
    resources = Resources(config, None if task.dictionaries else dictionary_directory or checkpoint.path.parent)
    file_names = frozenset(task.adapters.entries.keys() - checkpoint_adapters)
    return LoadedModel(
        resources.complete_pipeline(task), model, resources, checkpoint_pairs, initial_updates, file_names
    )


def create_model(
    pairs: tuple[LangPair, ...], config: ModelConfig, resources: Resources, dropout: DropoutConfig, loads_berts: bool
) -> LoadedModel:
    """Build a model for `pairs` with random weights, apart from those of any BERTs if `loads_berts`."""
    import_plugins(config.plugins)
    task = resources.complete_pipeline(create_task(config, pairs, config.architecture.resolve_preset()))
    for pair in pairs:
        task = resources.add_dictionaries(task, pair, None)
    _refuse_unused_flags(task, config, dropout)
    model = _build_empty_model(task, dropout, task.dictionaries)
    model.initialize_parameters()
    return LoadedModel(initialize_berts(task, model, loads_berts), model, resources)


def import_plugins(config: PluginConfig) -> None:
    if config.user_dir:
        import_user_module(config.user_dir)


def _build_empty_model(
    task: Task, dropout: DropoutConfig, dictionaries: Mapping[EmbeddingKey, Dictionary]
) -> TranslationModel:
    if not task.architecture.is_single_pair:
        row_counts = {embedding_key: len(dictionary) for embedding_key, dictionary in dictionaries.items()}
        return build_model(task.architecture, dropout, task.pairs, row_counts)
    direction = task.create_direction(task.pairs[0])
    bert_configs = {side: bert.config for side, bert in task.berts.items()}
    pair_dictionaries = direction.source_dictionary, direction.target_dictionary
    return build_single_pair_model(task.architecture, dropout, task.pairs[0], pair_dictionaries, bert_configs)


def _refuse_unused_flags(task: Task, config: ModelConfig, dropout: DropoutConfig) -> None:
    """Refuse flags for pretrained parts that the model lacks."""
    if not task.berts:
        explicit_names = config.architecture.explicit_names | dropout.explicit_names
        refuse_flags(
            config.bert_names.explicit_names | (explicit_names & _BERT_ONLY_FLAGS),
            f"is for a model with BERTs, which --arch {task.architecture.arch} lacks; remove the flag",
        )
    copy_name, spec = config.pretrained_copy.pretrained, task.pretrained
    if copy_name and (
        spec is None or (spec.fingerprint is None and spec.name not in (copy_name, os.path.realpath(copy_name)))
    ):
        raise UserError(
            f"--pretrained {copy_name} names a copy of a checkpoint's pretrained parent, and this model has no such "
            "parent; name the model itself with --path or --finetune-from-model"
        )
