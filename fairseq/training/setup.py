"""The task and model of a training run, with adapters added and the parent frozen under --finetune."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import starmap

import torch
from torch import nn

from fairseq.checkpoints.adapter_file import AdapterFile
from fairseq.checkpoints.formats.bert import get_base_parameters
from fairseq.checkpoints.loading import LoadedModel, create_model, load_model
from fairseq.checkpoints.resources import Resources
from fairseq.checkpoints.run_state import RunState
from fairseq.config.commands import TrainConfig
from fairseq.config.data import DirectionConfig
from fairseq.config.flags import refuse_flags
from fairseq.config.lang_pair import LangPair
from fairseq.config.task import BILINGUAL_TASKS
from fairseq.config.training import BertTrainingConfig
from fairseq.data.data_bin import DataBin
from fairseq.errors import UserError, format_list
from fairseq.tasks.adapter_bases import record_bases
from fairseq.tasks.direction import Direction, select_pairs
from fairseq.tasks.task import Task
from fairseq.training.adapters import add_trainable_adapters, check_initial_updates, plan_adapters
from fairseq.training.new_languages import add_language, find_new_languages
from fairseq.training.resume import StartPoint
from fairseq.training.synthetic_data import list_synthetic_pairs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingSetup:
    loaded: LoadedModel
    pairs: tuple[LangPair, ...]  # the pairs that have parallel text
    domain: str | None

    def get_direction(self, pair: LangPair) -> Direction:
        self.loaded.task.require_translatable(pair)
        return self.loaded.create_direction(pair, self.domain)


def set_up_model(config: TrainConfig, start: StartPoint) -> TrainingSetup:
    """Load or create the model, choose its trainable parameters, and record those choices in `start.state`."""
    torch.manual_seed(config.device.seed)
    loaded, pairs = _load_or_create_model(config, start)
    state, task, requested_domain = start.state, loaded.task, config.domain.domain
    _check_bert_flags(task, pairs, config, is_new_model=start.checkpoint is None)
    for side in task.berts:
        _freeze_bert_parameters(getattr(loaded.model, side), config.bert_training)
    if task.adapters.domains and not (requested_domain or start.is_resumed):
        raise UserError(
            f"the model has adapters for the domain {format_list(task.adapters.domains)}: "
            "specify the adapters to train, with --domain NAME, or with --domain none for the language adapters"
        )
    state.domain = None if requested_domain == "none" else requested_domain or state.domain
    state.pairs = [pair.languages for pair in pairs]
    if config.adapters.finetune:
        check_initial_updates(loaded, start.is_resumed)
        loaded = _prepare_adapter_training(loaded, pairs, state, config)
    else:
        loaded = _prepare_full_training(loaded, pairs, state.domain, config)
    task = loaded.task.with_trained_pairs(pairs)
    if task.pipeline:  # the data may have been prepared for more new languages than this run adds
        task = replace(task, pipeline=task.pipeline.select_languages(task.list_all_languages()))
    loaded = replace(loaded, task=task)
    if not config.validation_schedule.disable_validation:  # the checkpoints also hold these pairs' dictionaries
        for pair in config.validation.eval_lang_pairs:
            task.require_translatable(pair)
        loaded = loaded.add_dictionaries(config.validation.eval_lang_pairs)
    parameters = list(loaded.model.parameters())
    trained_count = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    frozen_count = sum(parameter.numel() for parameter in parameters) - trained_count
    logger.info(
        f"{task.architecture.arch} for {format_list(pairs)}: "
        f"{trained_count:,} trained and {frozen_count:,} frozen parameters"
    )
    return TrainingSetup(loaded, pairs, state.domain)


def _load_or_create_model(config: TrainConfig, start: StartPoint) -> tuple[LoadedModel, tuple[LangPair, ...]]:
    """Return the model, and the pairs to train it on."""
    split, languages = config.epoch.split_names[0], config.model.languages
    if start.checkpoint is None:
        resources = Resources(config.model)
        data_bin = resources.data_bins[0]
        pairs = _select_training_pairs(languages, config.model.task.task, data_bin.list_pairs(split), data_bin.path)
        loads_berts = not config.bert_training.train_from_scratch
        return create_model(pairs, config.model, resources, config.dropout, loads_berts), pairs
    loaded = load_model(
        start.checkpoint, config.model, dropout=config.dropout, is_frozen_parent=config.adapters.finetune
    )
    if start.is_resumed and start.state.pairs:
        known_pairs = list(starmap(LangPair, start.state.pairs))
    else:
        known_pairs = _find_default_pairs(loaded.checkpoint_pairs, loaded.resources.data_bins, split)
    return loaded, _select_training_pairs(languages, loaded.task.config.task, known_pairs, start.checkpoint.path)


def _check_bert_flags(task: Task, pairs: tuple[LangPair, ...], config: TrainConfig, is_new_model: bool) -> None:
    arch = task.architecture.arch
    if not task.berts:
        refuse_flags(config.bert_training.explicit_names, f"is for a model with BERTs, which --arch {arch} lacks")
    elif config.adapters.finetune or pairs != task.pairs:
        raise UserError(
            f"a model with BERTs already has its adapters, for {task.pairs[0]}: continue training without --finetune"
        )
    elif is_new_model:
        ineffective_names = config.adapters.explicit_names & {"adapter_latent_size"}
        refuse_flags(ineffective_names, f"has no effect with --arch {arch}; remove the flag")


def _freeze_bert_parameters(stack: nn.Module, config: BertTrainingConfig) -> None:
    """Set requires_grad on the non-adapter parameters of `stack`."""
    trains_all = config.finetune_whole_encoder or config.train_from_scratch
    for name, parameter in get_base_parameters(stack).items():
        parameter.requires_grad_(trains_all or (config.finetune_embeddings and "embed" in name))


def _prepare_full_training(
    loaded: LoadedModel, pairs: Sequence[LangPair], domain: str | None, config: TrainConfig
) -> LoadedModel:
    task, registry = loaded.task, loaded.task.adapters
    registry.select_domain(domain or "none")
    for other_domain in sorted(set(registry.domains) - {domain}):
        registry = registry.mark_outdated(f"domain:{other_domain}")
    # The original recipe passes --adapter-latent-size when it trains the parent too.
    adapter_flags = {*config.adapters.get_non_default_values(), *config.model.adapter_files.explicit_names}
    if config.dropout.adapter_dropout and not (registry.entries or task.berts):
        adapter_flags.add("adapter_dropout")
    refuse_flags(adapter_flags - {"adapter_latent_size"}, "needs --finetune")
    if languages := find_new_languages(task, pairs, loaded.resources.data_bins[0]):
        raise UserError(f"adding {languages[0]} needs --finetune")
    loaded = replace(loaded, task=replace(task, adapters=registry)).add_dictionaries(pairs)
    for pair in pairs:
        loaded.task.create_direction(pair, domain)  # rejects a pair that lacks an adapter or a language token
    return loaded


def _prepare_adapter_training(
    loaded: LoadedModel, parallel_pairs: Sequence[LangPair], state: RunState, config: TrainConfig
) -> LoadedModel:
    task, data_bin, domain = loaded.task, loaded.resources.data_bins[0], state.domain
    pairs = (*parallel_pairs, *list_synthetic_pairs(config.synthetic_data))
    file_adapters = (name for path in config.model.adapter_files.file_paths for name in AdapterFile.load(path).adapters)
    state.frozen_adapters = sorted({*state.frozen_adapters, *file_adapters})
    added_languages = find_new_languages(task, pairs, data_bin)
    for language in added_languages:
        task = add_language(task, loaded.model, language, pairs, data_bin)
    for pair in pairs:
        if added_languages and (domain or set(pair.languages).isdisjoint(task.adapters.added_languages)):
            raise UserError(
                f"a run that adds {format_list(added_languages)} cannot train other adapters: remove {domain or pair}"
            )
        task.require_trainable(pair)
    registry, names = plan_adapters(task, pairs, domain, state.frozen_adapters, config)
    task = replace(loaded, task=replace(task, adapters=registry)).add_dictionaries(pairs).task
    routes = [task.create_direction(pair, domain).lang_pair for pair in pairs]
    add_trainable_adapters(loaded.model, routes, names, config.adapters, loaded.initial_updates)
    state.trained_adapters = sorted({*state.trained_adapters, *names})
    return replace(loaded, task=replace(task, adapters=record_bases(registry, routes, names)))


def _find_default_pairs(
    checkpoint_pairs: Sequence[LangPair], data_bins: Sequence[DataBin], split: str
) -> list[LangPair]:
    """Return the checkpoint's pairs if the data has them all, and otherwise the data's."""
    if checkpoint_pairs and all(
        any(data_bin.find_prefix(split, pair, pair.source) for data_bin in data_bins) for pair in checkpoint_pairs
    ):
        return list(checkpoint_pairs)
    return [pair for pair in data_bins[0].list_pairs(split) if pair.source != pair.target] or list(checkpoint_pairs)


def _select_training_pairs(
    languages: DirectionConfig, task_name: str, known_pairs: list[LangPair], origin: object
) -> tuple[LangPair, ...]:
    if task_name not in BILINGUAL_TASKS:
        return languages.lang_pairs or select_pairs(languages, known_pairs, origin)
    pairs = select_pairs(languages, known_pairs, origin)
    if len(pairs) > 1:
        raise UserError(
            f"--task translation has one direction: choose among {format_list(pairs)} with -s and -t, or another --task"
        )
    return pairs
