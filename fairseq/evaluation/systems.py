"""The systems to evaluate, which --path and --system specify."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fairseq.checkpoints.checkpoint import Checkpoint
from fairseq.checkpoints.loading import load_model
from fairseq.config.adapters import AdapterFilesConfig, validate_name
from fairseq.config.checkpoint_paths import locate_checkpoints
from fairseq.config.commands import EngineConfig, EvaluateConfig
from fairseq.config.data import DataConfig
from fairseq.config.model import ModelPathConfig
from fairseq.errors import UserError, format_list
from fairseq.tasks.task import Task


@dataclass(frozen=True)
class System:
    name: str
    engine_config: EngineConfig
    domain: str | None  # the value of --domain, if the system has domains
    task: Task
    pivot: str | None
    training_data_bins: list[str]  # the data-bins that its checkpoint names

    @property
    def pivot_by_name(self) -> dict[str, str | None]:
        """The system's names in the report, each with its pivot language, or None for direct translation."""
        if self.pivot:
            return {self.name: None, f"{self.name}-via-{self.pivot}": self.pivot}
        return {self.name: None}


def load_systems(config: EvaluateConfig) -> list[System]:
    """Return the systems of --path and --system, in that order."""
    engine_configs = _create_engine_configs(config)
    first_name, _ = engine_configs[0]
    pivot_names = config.systems.pivot_systems or [first_name]
    systems = [
        _load_system(name, engine_config, config, config.systems.pivot if name in pivot_names else None)
        for name, engine_config in engine_configs
    ]
    _validate_systems(systems, config)
    return systems


def _create_engine_configs(config: EvaluateConfig) -> list[tuple[str, EngineConfig]]:
    """Return the name and the engine config of each system. There is at least one."""
    base_config = config.engine
    engine_configs = []
    if base_config.model_path.path:
        engine_configs.append(("system", base_config))
    elif base_config.model.adapter_files.adapters:
        raise UserError("--adapters goes with --path; with --system, list the files after its checkpoint")
    for name, *paths in config.systems.system:
        if not paths:
            raise UserError(f"--system {name} needs a name and a checkpoint, as in --system parent parent.pt")
        checkpoint_path, *adapter_paths = paths
        model_config = replace(base_config.model, adapter_files=AdapterFilesConfig(tuple(map(Path, adapter_paths))))
        model_path = ModelPathConfig(locate_checkpoints(checkpoint_path))
        engine_configs.append((validate_name(name), replace(base_config, model_path=model_path, model=model_config)))
    if not engine_configs:
        raise UserError("name a checkpoint with --path, or several with --system NAME CHECKPOINT")
    return engine_configs


def _validate_systems(systems: Sequence[System], config: EvaluateConfig) -> None:
    """Require unique names, and that --baselines, --pivot-systems and --domain refer to `systems`."""
    names = [name for system in systems for name in system.pivot_by_name]
    if len(set(names)) < len(names) or "references" in names:
        raise UserError(f"the systems' names must differ, and none can be `references`: {format_list(names)}")
    if config.systems.pivot_systems and not config.systems.pivot:
        raise UserError("--pivot-systems needs --pivot")
    unknown_names = set(config.systems.baselines) - set(names)
    unknown_names |= set(config.systems.pivot_systems) - {system.name for system in systems}
    if unknown_names:
        raise UserError(f"there is no system {min(unknown_names)}; there are {format_list(names)}")
    domain = config.domain.domain or "none"
    if domain != "none" and not any(domain in system.task.adapters.domains for system in systems):
        raise UserError(f"no system has adapters for the domain {domain}")


def _load_system(name: str, engine_config: EngineConfig, config: EvaluateConfig, pivot: str | None) -> System:
    """Load the model only to read its task, so that an invalid file is rejected before any translation."""
    paths, model_config = engine_config.model_path.list_paths(), engine_config.model
    checkpoint = Checkpoint.load(paths[0])
    if checkpoint.metadata.get("dictionaries"):  # then the data-bin supplies only text, and may have another vocabulary
        model_config = replace(model_config, data=DataConfig())
    is_one_of_several = bool(config.systems.system) or len(paths) > 1
    task = load_model(checkpoint, model_config, is_one_of_several=is_one_of_several).task
    # --lang-pairs selects test sets, and may name pairs that this system lacks.
    model_config = replace(model_config, languages=replace(model_config.languages, lang_pairs=()))
    domain = config.domain.domain if task.adapters.domains else None
    training_data_bins = list(filter(None, str(checkpoint.settings.get("data", "")).split(os.pathsep)))
    return System(name, replace(engine_config, model=model_config), domain, task, pivot, training_data_bins)
