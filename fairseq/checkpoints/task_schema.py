"""Creating a task from flags, reading one from a checkpoint, and the entries that a checkpoint stores for it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from itertools import starmap
from pathlib import Path
from typing import Any

from fairseq.checkpoints.berts import attach_berts
from fairseq.checkpoints.checkpoint import Checkpoint
from fairseq.config.data import DirectionConfig
from fairseq.config.flags import get_flag_fields, parse_names, refuse_flags, require_same
from fairseq.config.lang_pair import LangPair
from fairseq.config.model import ArchitectureConfig, ModelConfig
from fairseq.config.task import (
    BILINGUAL_TASKS,
    MBART_TASK,
    MULTILINGUAL_TASK,
    PLAIN_TASKS,
    SIMPLE_EPOCH_TASK,
    TASKS,
    TaskConfig,
    read_languages,
)
from fairseq.errors import UserError, format_list
from fairseq.tasks.adapter_registry import AdapterEntry, AdapterRegistry
from fairseq.tasks.direction import select_pairs
from fairseq.tasks.pretrained import BertSpec, PretrainedSpec
from fairseq.tasks.task import Task
from fairseq.text.dictionary import Dictionary
from fairseq.text.pipeline import TextPipeline
from fairseq.text.source_profile import SourceProfile
from fairseq.utils.serialization import from_record, to_record

# The task flags that each task accepts. A task that is absent accepts all.
_FLAGS_BY_TASK = {
    **{name: {"task"} for name in PLAIN_TASKS},
    MBART_TASK: {"task", "langs"},
    MULTILINGUAL_TASK: {"task", "encoder_langtok", "decoder_langtok"},
}


def create_task(config: ModelConfig, pairs: tuple[LangPair, ...], architecture: ArchitectureConfig) -> Task:
    explicit_values = _get_explicit_task_values(config)
    task_config = TaskConfig.from_values(explicit_values)
    name, languages = task_config.task, task_config.langs
    if architecture.is_multilingual != (name == MULTILINGUAL_TASK):
        raise UserError(
            f"--arch {architecture.arch} does not go with --task {name}: "
            "the multilingual_* presets and --task multilingual_translation require each other"
        )
    if architecture.is_single_pair and name not in PLAIN_TASKS:
        raise UserError(f"--arch {architecture.arch} is for one pair, and does not go with --task {name}")
    refuse_flags(explicit_values.keys() - _FLAGS_BY_TASK.get(name, explicit_values), f"does not go with --task {name}")
    if name == MBART_TASK and not languages:
        raise UserError(f"--task {MBART_TASK} needs --langs: the languages of pretraining, in their order")
    for language in (language for pair in pairs for language in pair.languages):
        if languages and language not in languages:
            raise UserError(f"{language} is in a direction, but not among the languages {format_list(languages)}")
    return attach_berts(Task(task_config, architecture, pairs, pairs, AdapterRegistry(architecture)), config)


def read_task(checkpoint: Checkpoint, config: ModelConfig) -> Task:
    """Return the checkpoint's task, after refusing explicit flags in `config` that contradict it."""
    architecture = config.architecture.resolve_stored(checkpoint.architecture, checkpoint.path)
    explicit_values, stored_name = _get_explicit_task_values(config), checkpoint.settings.get("task")
    requested_name = explicit_values.get("task", MBART_TASK)
    replaces_mbart_task = not checkpoint.metadata and stored_name == MBART_TASK and requested_name != MBART_TASK
    if stored_name not in TASKS or replaces_mbart_task:  # pretrained on another task, so only its weights are used
        return create_task(config, select_pairs(config.languages, [], checkpoint.path), architecture)
    task_config = _read_task_config(checkpoint, explicit_values)
    if checkpoint.metadata:
        task = _decode_task(checkpoint.metadata, task_config, architecture)
    else:
        pairs = _read_upstream_pairs(checkpoint, config.languages)
        task = Task(task_config, architecture, pairs, pairs, AdapterRegistry(architecture), is_from_upstream=True)
    if task_config.task == SIMPLE_EPOCH_TASK:
        task_config = replace(task_config, langs=task.language_tokens.languages)
    if {explicit_values.get("task"), task_config.task} == set(PLAIN_TASKS):
        del explicit_values["task"]
    require_same(explicit_values, task_config, checkpoint.path)
    if "adapters" in checkpoint.metadata or task.berts:
        return task
    return replace(task, adapters=AdapterRegistry.from_tensor_names(architecture, checkpoint.weights))


def encode_upstream_settings(task: Task) -> dict[str, Any]:
    """Return the settings in a checkpoint's envelope, as upstream reads them."""
    settings = task.architecture.get_values() | task.config.get_values()
    settings |= {"langs": list(task.config.langs) or None, "lang_pairs": [str(pair) for pair in task.pairs]}
    settings |= {"left_pad_source": True, "left_pad_target": False}  # we do not pad, but upstream requires them
    settings["finetune"] = bool(task.adapters.entries or task.berts)  # the original fork's marker for adapters
    if task.config.task in BILINGUAL_TASKS:
        settings["source_lang"], settings["target_lang"] = task.trained_pairs[-1].languages
    return settings


def encode_task(task: Task) -> dict[str, Any]:
    """Return the task's entries in a checkpoint's metadata."""
    record = {
        "pairs": [pair.languages for pair in task.pairs],
        "trained": [pair.languages for pair in task.trained_pairs],
        "adapters": to_record(dict(task.adapters.entries)),
        "source_profiles": to_record(dict(task.source_profiles)),
        "pipeline": to_record(task.pipeline),
        "dictionaries": {
            embedding_key: dictionary.serialized_symbols for embedding_key, dictionary in task.dictionaries.items()
        },
    }
    if task.berts:
        record["berts"] = to_record(dict(task.berts))
    if task.pretrained:
        record["published"] = to_record(task.pretrained)
    return record


def _decode_task(record: Mapping[str, Any], config: TaskConfig, architecture: ArchitectureConfig) -> Task:
    parse_dictionary = cache(lambda text: Dictionary(text.split("\n")))
    entries = {name: from_record(AdapterEntry, entry) for name, entry in record.get("adapters", {}).items()}
    return Task(
        config,
        architecture,
        pairs=tuple(starmap(LangPair, record["pairs"])),
        trained_pairs=tuple(starmap(LangPair, record["trained"])),
        adapters=AdapterRegistry(architecture, entries),
        pipeline=record["pipeline"] and from_record(TextPipeline, record["pipeline"]),
        dictionaries={embedding_key: parse_dictionary(text) for embedding_key, text in record["dictionaries"].items()},
        is_from_upstream=record["is_foreign"],
        pretrained=record["published"] and from_record(PretrainedSpec, record["published"]),
        berts={side: from_record(BertSpec, spec) for side, spec in record["berts"].items()},
        source_profiles={
            language: from_record(SourceProfile, profile) for language, profile in record["source_profiles"].items()
        },
    )


def _get_explicit_task_values(config: ModelConfig) -> dict[str, Any]:
    values = config.task.get_explicit_values()
    if path := config.dictionary_files.lang_dict:
        if "langs" in values:
            raise UserError("give either --langs or --lang-dict")
        values["langs"] = read_languages(path)
    return values


def _read_task_config(checkpoint: Checkpoint, explicit_values: Mapping[str, Any]) -> TaskConfig:
    settings = checkpoint.settings
    if settings["task"] == MBART_TASK and settings.get("prepend_bos"):
        raise UserError(f"{checkpoint.path} was trained with --prepend-bos, which is not supported")
    flag_names = _FLAGS_BY_TASK.get(settings["task"], get_flag_fields(TaskConfig))
    values = {name: settings[name] for name in flag_names if name in settings}
    if "lang_dict" in settings and "langs" not in values:  # upstream stores the file's name, not its languages
        values["langs"] = explicit_values.get("langs") or _find_language_list(Path(settings["lang_dict"]), checkpoint)
    return TaskConfig.from_values(values | {"langs": _to_tuple(values.get("langs", ()))})


def _find_language_list(stored_path: Path, checkpoint: Checkpoint) -> tuple[str, ...]:
    for path in (checkpoint.path.with_name(stored_path.name), stored_path):
        if path.is_file():
            return read_languages(path)
    raise UserError(
        f"{checkpoint.path} was trained with the language list {stored_path}; give it again with --lang-dict"
    )


def _read_upstream_pairs(checkpoint: Checkpoint, languages: DirectionConfig) -> tuple[LangPair, ...]:
    settings = checkpoint.settings
    if settings["task"] not in BILINGUAL_TASKS:
        return tuple(map(LangPair.parse, _to_tuple(settings["lang_pairs"])))
    if "source_lang" in settings and "target_lang" in settings:
        return (LangPair(settings["source_lang"], settings["target_lang"]),)
    return select_pairs(languages, [], checkpoint.path)


def _to_tuple(value: Any) -> tuple[str, ...]:
    return parse_names(value) if isinstance(value, str) else tuple(value)
