"""Choosing the start of a training run: random weights, another run's checkpoint, or its own latest checkpoint."""

import hashlib
import logging
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fairseq.checkpoints.checkpoint import Checkpoint, DamagedCheckpointError
from fairseq.checkpoints.formats.tensor_files import read_tensors
from fairseq.checkpoints.formats.transformers_weights import compute_fingerprint
from fairseq.checkpoints.run_state import Meters, RunState
from fairseq.config.checkpoints import RestoreConfig
from fairseq.config.commands import TrainConfig
from fairseq.config.distributed import ClusterConfig, WorkerConfig
from fairseq.config.flags import get_flag_fields
from fairseq.config.lang_pair import LangPair
from fairseq.config.output import LoggingConfig
from fairseq.config.training import StoppingConfig
from fairseq.errors import UserError
from fairseq.training.checkpoint_directory import CheckpointDirectory
from fairseq.utils.pretrained_files import PretrainedFiles

logger = logging.getLogger(__name__)

_UPSTREAM_DEFAULT_RESTORE_FILE = "checkpoint_last.pt"


@dataclass(frozen=True)
class StartPoint:
    checkpoint: Checkpoint | None
    state: RunState
    keeps_moments: bool = False
    is_resumed: bool = False  # whether it continues the run in --save-dir
    previous_checkpoints: tuple[Checkpoint, ...] = ()  # if resumed: those whose data and adapters it must match


def choose_start(config: TrainConfig, directory: CheckpointDirectory) -> StartPoint:
    restore, finetune, command_digest = config.restore, config.adapters.finetune, _compute_command_digest(config)
    path = _resolve_requested_path(restore, directory)
    latest = _load_latest(directory, path, restore)
    if latest and _is_baseline(latest) and not config.validation_schedule.disable_validation:
        latest = None  # that run saved no update, and this run overwrites its only file
    if latest and (state := RunState.from_checkpoint(latest)).command_digest == command_digest:
        if latest.path == directory.last_path or directory.config.no_last_checkpoints or state.save_count > 1:
            return replace(_resume_repeated_command(latest, path, directory), previous_checkpoints=(latest,))
        latest = None  # the run was killed during its first save, which this launch repeats
    requested = Checkpoint.load(path) if path else None
    start = _choose_new_command_start(requested, latest, directory, restore, finetune)
    start.state.command_digest = command_digest
    if start.checkpoint and start.keeps_moments and start.checkpoint is not latest:
        start.checkpoint.verify_all_tensors()
    if not start.is_resumed:
        return start
    previous_checkpoints = [start.checkpoint] if latest is start.checkpoint else [start.checkpoint, latest]
    return replace(start, previous_checkpoints=tuple(filter(None, previous_checkpoints)))


def load_if_intact(path: Path) -> Checkpoint | None:
    """Return None if `path` is absent or damaged."""
    with suppress(DamagedCheckpointError):
        if path.is_file():
            (checkpoint := Checkpoint.load(path)).verify_all_tensors()
            return checkpoint
    return None


def _load_latest(directory: CheckpointDirectory, requested: Path | None, config: RestoreConfig) -> Checkpoint | None:
    """Load the checkpoint that identifies the run in `directory`."""
    # With --no-save, the run cannot overwrite anything in `directory`.
    if (requested and directory.config.no_save) or not (latest_path := directory.find_latest()):
        return None
    if checkpoint := load_if_intact(latest_path):
        return checkpoint
    intact = next(filter(None, map(load_if_intact, directory.list_checkpoints())), None)
    if config.restore_file and requested and directory.contains(requested):
        logger.warning(f"{latest_path} is damaged, and is ignored")
        return intact
    remedy = f"continue with --restore-file {intact.path}" if intact else "restore it from a copy"
    raise UserError(f"{latest_path} is damaged, truncated or not a checkpoint; {remedy}, or choose another --save-dir")


def _is_baseline(checkpoint: Checkpoint) -> bool:
    return (state := RunState.from_checkpoint(checkpoint)).baseline_score is not None and not state.save_count


def _compute_command_digest(config: TrainConfig) -> str:
    """Hash the explicit flags, except those for the distributed launch, logging and stopping."""
    ignored_names = {
        *get_flag_fields(WorkerConfig, ClusterConfig, LoggingConfig, StoppingConfig),
        "continue_with_new_data",
    }
    values = tuple(sorted(item for item in config.flag_values.items() if item[0] not in ignored_names))
    return hashlib.sha256(_format_digest_value(values, "[{}]").encode()).hexdigest()[:16]


def _format_digest_value(value: object, template: str | None = None) -> str:
    """Checkpoints store the digest, so this string is part of their format and must not depend on class reprs."""
    if isinstance(value, LangPair):
        return f"LangPair(source={value.source!r}, target={value.target!r})"
    if isinstance(value, Path):
        return f"PosixPath({str(value)!r})"
    if isinstance(value, tuple):
        template = template or ("({},)" if len(value) == 1 else "({})")
        return template.format(", ".join(map(_format_digest_value, value)))
    return repr(value)


def _resolve_requested_path(config: RestoreConfig, directory: CheckpointDirectory) -> Path | None:
    """Return the path in --restore-file or --finetune-from-model; None if absent or equal to `directory.last_path`."""
    name = config.restore_file
    if name == _UPSTREAM_DEFAULT_RESTORE_FILE and (directory.last_path.exists() or not os.path.exists(name)):
        name = None
    if name and not os.path.exists(name) and (directory.config.save_dir / name).is_file():
        name = str(directory.config.save_dir / name)
    # A rollback within the run may add --restore-file to a command with --finetune-from-model.
    if name is not None and config.finetune_from_model is not None and not directory.contains(Path(name)):
        raise UserError("pass either --restore-file or --finetune-from-model")
    name = config.finetune_from_model if name is None else name
    if name is None:
        return None
    is_last = os.path.exists(name) and directory.last_path.exists() and directory.last_path.samefile(name)
    return None if is_last and not directory.config.no_save else Path(name)


def _resume_repeated_command(latest: Checkpoint, requested: Path | None, directory: CheckpointDirectory) -> StartPoint:
    """The first launch has already applied `requested` and the --reset-* flags, so `requested` need not exist."""
    start = _resume(latest, RunState.from_checkpoint(latest).finetune, RestoreConfig())
    if requested is None or not requested.exists() or directory.contains(requested):
        return start
    if not _is_parent_of(Checkpoint.load(requested), latest):
        raise UserError(
            f"{requested} has changed since the run in {directory.config.save_dir} started from it; "
            "choose another --save-dir, or omit --restore-file and --finetune-from-model to continue that run"
        )
    return start


def _is_parent_of(parent: Checkpoint, latest: Checkpoint) -> bool:
    """Whether the run of `latest` started from `parent`."""
    state, record = RunState.from_checkpoint(latest), latest.metadata.get("published")
    if state.parent_fingerprint != parent.compute_fingerprint():
        return False
    # The fingerprint of a pretrained model's directory covers only its path. A frozen one is verified on load.
    if record and parent.path.is_dir() and not state.finetune:
        return compute_fingerprint(read_tensors(PretrainedFiles.locate(str(parent.path)))[0]) == record["fingerprint"]
    return True


def _choose_new_command_start(
    requested: Checkpoint | None,
    latest: Checkpoint | None,
    directory: CheckpointDirectory,
    config: RestoreConfig,
    finetune: bool,
) -> StartPoint:
    """`latest` is the latest checkpoint in `directory`, and `requested` is the one in the flags."""
    is_in_directory = requested is not None and directory.contains(requested.path) and not directory.config.no_save
    existing_checkpoints = [requested, latest] if is_in_directory else [latest]
    for checkpoint in filter(None, existing_checkpoints):
        if finetune and not RunState.from_checkpoint(checkpoint).finetune:
            raise UserError(
                f"--save-dir {directory.config.save_dir} contains a parent ({checkpoint.path.name}), which fine-tuning "
                f"would overwrite; save into a new directory, as in --restore-file {checkpoint.path} --save-dir adapted"
            )
    if requested is None:
        if latest and latest.path == directory.last_path:
            return _resume(latest, finetune, config)
        if latest and not directory.config.no_save:
            raise UserError(
                f"{directory.config.save_dir} has no {directory.last_path.name}, and a new run would overwrite "
                f"{latest.path.name}; continue with --restore-file {latest.path}, or choose another --save-dir"
            )
        if finetune:
            raise UserError("--finetune needs a trained parent: name it with --restore-file or --finetune-from-model")
        return StartPoint(None, RunState())
    if is_in_directory and config.restore_file and _belongs_to_run(requested, latest, directory):
        return _roll_back(requested, directory, finetune, config)
    if latest is None:
        start = _start_from_checkpoint(requested, finetune, config)
        start.state.parent_fingerprint, start.state.save_count = requested.compute_fingerprint(), 0
        return start
    # Upstream's checkpoints do not record their parent, and upstream continues after --finetune-from-model.
    is_upstream_run = not latest.metadata and latest.path == directory.last_path
    if _is_parent_of(requested, latest) or (config.finetune_from_model and is_upstream_run):
        return _resume(latest, finetune, RestoreConfig())
    raise UserError(
        f"{latest.path} belongs to a run that did not start from {requested.path}, and would be overwritten; "
        "choose another --save-dir, or omit --restore-file and --finetune-from-model to continue that run"
    )


def _belongs_to_run(requested: Checkpoint, latest: Checkpoint | None, directory: CheckpointDirectory) -> bool:
    """A file in `directory` may also be a parent, or another run's checkpoint, that was copied there."""
    if latest:
        requested_state, latest_state = RunState.from_checkpoint(requested), RunState.from_checkpoint(latest)
        return requested_state.parent_fingerprint == latest_state.parent_fingerprint
    return any(map(requested.path.samefile, directory.list_checkpoints()))


def _roll_back(
    requested: Checkpoint, directory: CheckpointDirectory, finetune: bool, config: RestoreConfig
) -> StartPoint:
    """Resume from an earlier checkpoint of the same run, with the score of the best checkpoint, which may be newer."""
    start = _resume(requested, finetune, config)
    if (state := start.state).best_score is not None:
        if best := load_if_intact(directory.best_path):
            best_state = RunState.from_checkpoint(best)
            state.best_score, state.best_update = best_state.best_score, best_state.best_update
            state.best_metric_key = best_state.best_metric_key
            state.baseline_score, state.baseline_update = best_state.baseline_score, best_state.baseline_update
        else:
            state.reset_best()
    return start


def _resume(checkpoint: Checkpoint, finetune: bool, config: RestoreConfig) -> StartPoint:
    state = RunState.from_checkpoint(checkpoint)
    if state.finetune and not finetune:
        raise UserError(
            f"{checkpoint.path} belongs to a run that trains adapters: add --finetune to continue it, "
            "or choose another --save-dir to train all the weights"
        )
    logger.info(f"continuing from {checkpoint.path} (epoch {state.epoch}, {state.num_updates} updates)")
    return StartPoint(checkpoint, state, _apply_resets(state, config), is_resumed=True)


def _start_from_checkpoint(checkpoint: Checkpoint, finetune: bool, config: RestoreConfig) -> StartPoint:
    if config.finetune_from_model:
        logger.info(f"starting from the weights of {checkpoint.path}")
        return StartPoint(checkpoint, RunState(finetune))
    state = RunState.from_checkpoint(checkpoint)
    keeps_moments = _apply_resets(state, config)
    logger.info(f"starting from {checkpoint.path} (epoch {state.epoch}, {state.num_updates} updates)")
    if finetune:
        updates, epoch = state.num_updates, state.epoch
        return StartPoint(
            checkpoint, RunState(True, num_updates=updates, first_update=updates, epoch=epoch, first_epoch=epoch)
        )
    state.finetune = state.has_pending_validation = False
    state.domain, state.frozen_adapters, state.trained_adapters = None, [], []
    state.reset_best()  # the new --save-dir gets a separate checkpoint_best.pt
    return StartPoint(checkpoint, state, keeps_moments)


def _apply_resets(state: RunState, config: RestoreConfig) -> bool:
    """Returns whether Adam's moments are kept."""
    if config.reset_optimizer:
        state.num_updates, state.loss_scale = 0, None
    if config.reset_optimizer or config.reset_lr_scheduler:
        state.first_update = 0
    if config.reset_dataloader:
        state.epoch = state.first_epoch = 1
        state.rewind_epoch()
    if config.reset_meters:
        state.seconds, state.epoch_meters, state.interval_meters = 0.0, Meters(), Meters()
    if config.reset_optimizer or config.reset_meters:
        state.reset_best()
    return not config.reset_optimizer
