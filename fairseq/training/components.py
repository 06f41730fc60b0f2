"""Constructing the objects that the epoch loop uses."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fairseq.checkpoints.run_state import RunState
from fairseq.checkpoints.weights import get_preserved_tensors, read_moments
from fairseq.config.commands import TrainConfig
from fairseq.config.data import BatchConfig
from fairseq.config.optimization import OptimizerConfig
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.selection import create_criterion
from fairseq.data.epoch_planner import EpochPlanner
from fairseq.data.routed_pair import RoutedPair
from fairseq.distributed.workers import Workers
from fairseq.errors import UserError
from fairseq.inference.engine import Engine
from fairseq.models.stacks import LayerStack
from fairseq.models.translation_model import TranslationModel
from fairseq.modules.backend_module import set_backend
from fairseq.modules.linear import LowRankFactors
from fairseq.ops.device import choose_device, choose_precision, describe_backend
from fairseq.ops.selection import create_backend
from fairseq.optim.adam import Adam
from fairseq.optim.loss_scale import LossScale
from fairseq.optim.schedules import Schedule
from fairseq.tasks.task import Task
from fairseq.training.baseline import Baseline
from fairseq.training.best_score import BestScoreTracker
from fairseq.training.checkpoint_directory import CheckpointDirectory
from fairseq.training.dataset import create_epoch_planner
from fairseq.training.defaults import with_finetune_defaults
from fairseq.training.identity import check_identity
from fairseq.training.resume import StartPoint, choose_start
from fairseq.training.saving import CheckpointSaver
from fairseq.training.setup import TrainingSetup, set_up_model
from fairseq.training.source_profiles import measure_source_profiles
from fairseq.training.stopping import require_remaining_updates
from fairseq.training.synthetic_data import Synthesizer
from fairseq.training.teacher import load_teacher
from fairseq.training.trainer import Trainer
from fairseq.training.validator import ValidatorConfig, ValidSet, create_valid_sets
from fairseq.training.wandb_run import WandbIdentity

logger = logging.getLogger(__name__)


@dataclass
class RunComponents:
    config: TrainConfig  # with the defaults of --finetune applied
    state: RunState
    task: Task
    schedule: Schedule
    planner: EpochPlanner  # for the current epoch's shard
    create_shard_planner: Callable[[int], EpochPlanner] | None  # takes the epoch; None if the data is not sharded
    trainer: Trainer
    best_tracker: BestScoreTracker | None  # None with --disable-validation, as is `baseline`
    baseline: Baseline | None
    saver: CheckpointSaver
    wandb_identity: WandbIdentity

    def load_shard(self, epoch: int) -> None:
        if self.create_shard_planner:
            self.planner = self.create_shard_planner(epoch)


def create_components(config: TrainConfig, directory: CheckpointDirectory, workers: Workers) -> RunComponents:
    """Load the model, the data and the run's state. Writes no file."""
    start = choose_start(config, directory)
    state = start.state
    config = with_finetune_defaults(config, state)
    schedule = Schedule(config.schedule, config.stopping.max_update, state.first_update, state.first_epoch)
    if not start.is_resumed:
        require_remaining_updates(config.stopping, state, schedule)

    setup = set_up_model(config, start)
    task, model, data_bins = setup.loaded.task, setup.loaded.model, setup.loaded.resources.data_bins
    synthesizer = Synthesizer(config.synthetic_data, model, setup.get_direction, load_teacher(config))
    create_planner = partial(create_epoch_planner, config.epoch, config.batch, config.device.seed, setup, synthesizer)
    planner = create_planner(state.epoch)
    if has_new_data := check_identity(config, start, setup, planner.fingerprint):
        state.reset_best()
        require_remaining_updates(config.stopping, state, schedule)
    # Adapters keep their parent's profiles, so that an adapter file and its checkpoint give the same translations.
    if not state.finetune:
        has_parent = start.checkpoint is not None
        profiles = measure_source_profiles(task, planner.corpus, setup.get_direction, has_parent)
        task = replace(task, source_profiles=profiles)

    _move_to_device(model, config, workers)
    optimizer = _create_optimizer(config.optimizer, model, planner.corpus.indices, start, workers)
    criterion = create_criterion(config.criterion, config.masked_loss, model.architecture, {})
    trainer = Trainer(model, criterion, optimizer, state.loss_scale, workers, config.device.seed, synthesizer)

    best_tracker = baseline = None
    if not config.validation_schedule.disable_validation:
        validator_config = ValidatorConfig(config.validation, config.scoring, config.batch)
        create_sets = partial(
            _create_valid_sets, validator_config, planner.batch_config, config.device.seed, criterion, workers
        )
        best_tracker = BestScoreTracker(create_sets(setup), directory, state, config.stopping.min_improvement)
        baseline = Baseline(
            config.model, config.device, setup, best_tracker, create_sets, start.is_resumed, has_new_data
        )

    preserved_tensors = get_preserved_tensors(start.checkpoint) if start.checkpoint and state.finetune else {}
    _require_same_run_on_all_workers(state, planner, workers)
    return RunComponents(
        config=config,
        state=state,
        task=task,
        schedule=schedule,
        planner=planner,
        create_shard_planner=create_planner if len(data_bins) > 1 else None,
        trainer=trainer,
        best_tracker=best_tracker,
        baseline=baseline,
        saver=CheckpointSaver(directory, task, trainer, data_bins[0].path, preserved_tensors),
        wandb_identity=_create_wandb_identity(start, directory),
    )


def _move_to_device(model: TranslationModel, config: TrainConfig, workers: Workers) -> None:
    device = choose_device(config.device, workers.local_rank)
    precision = choose_precision(config.device, device, training=True, int8=config.quantization.int8)
    set_backend(model, create_backend(config.device.backend, device, precision, model.head_dim, for_training=True))
    for module in model.modules():
        if isinstance(module, LayerStack):
            module.checkpoints_activations = config.memory.checkpoint_activations
    hint = "; --fp32 disables bfloat16" if precision == torch.bfloat16 and not config.device.bf16 else ""
    logger.info(f"training with {workers.world_size} worker(s), each on {describe_backend(model.backend)}{hint}")


def _create_optimizer(
    config: OptimizerConfig, model: TranslationModel, pairs: Iterable[RoutedPair], start: StartPoint, workers: Workers
) -> Adam:
    """Restore Adam's moments from the checkpoint, and set `start.state.loss_scale` for the model's precision."""
    moments = {}
    if start.checkpoint and start.keeps_moments:
        moments = read_moments(model, start.checkpoint)
        if not moments:
            logger.warning(f"{start.checkpoint.path} has no optimizer state, so Adam's moments start at zero")
    parameters_by_pair = {pair: model.get_active_parameters(pair) for pair in pairs}
    rate_scales = _get_rate_scales(config, model)
    optimizer = Adam(config, model.backend, model.get_trainable_blocks(), parameters_by_pair, moments, rate_scales)
    # Different CPU models may draw different initial weights from the same seed.
    workers.broadcast([optimizer.buffer.values])
    loss_scale = start.state.loss_scale or LossScale(config.fp16_init_scale)
    start.state.loss_scale = loss_scale if model.backend.precision == torch.float16 else None
    return optimizer


def _get_rate_scales(config: OptimizerConfig, model: TranslationModel) -> dict[Tensor, float]:
    """Return the learning rate multiplier of each trainable `up` matrix of LoRA."""
    matrices = [module.up for module in model.modules() if isinstance(module, LowRankFactors)]
    scales = {matrix: config.lora_up_lr_scale for matrix in matrices if matrix.requires_grad}
    if config.lora_up_lr_scale != 1 and not scales:
        raise UserError("--lora-up-lr-scale has no effect, because the run trains no LoRA adapter; add --lora-rank")
    return scales


def _create_valid_sets(
    config: ValidatorConfig,
    engine_batch_config: BatchConfig,
    seed: int,
    criterion: CrossEntropyCriterion,
    workers: Workers,
    setup: TrainingSetup,
) -> list[ValidSet]:
    engine = Engine([setup.loaded], engine_batch_config, seed)
    directions = [setup.get_direction(pair) for pair in config.validation.eval_lang_pairs or setup.pairs]
    if config.validation.valid_subset == ("valid",) and not engine.data_bin.list_pairs("valid"):
        raise UserError(
            f"{engine.data_bin.path} has no valid set; add one with fairseq-preprocess --validpref, "
            "or train without a best checkpoint, with --disable-validation"
        )
    return create_valid_sets(config, engine, directions, criterion, workers)


def _require_same_run_on_all_workers(state: RunState, planner: EpochPlanner, workers: Workers) -> None:
    progress = state.num_updates, state.epoch, state.position, state.best_score
    fingerprints = state.parent_fingerprint, state.data_fingerprint, planner.fingerprint
    workers.require_agreement(
        progress + fingerprints, "checkpoints or data; --save-dir and the data must be the same on every node"
    )


def _create_wandb_identity(start: StartPoint, directory: CheckpointDirectory) -> WandbIdentity:
    """W&B ignores steps below a run's last one, so a rollback or --reset-optimizer starts a new W&B run."""
    save_directory, latest_path = directory.config.save_dir.resolve(), directory.find_latest()
    if directory.config.no_save:
        return WandbIdentity(save_directory.name)
    is_from_latest = start.checkpoint is not None and start.checkpoint.path == latest_path
    id_path = save_directory / f"wandb_run_id{directory.config.checkpoint_suffix}.txt"
    return WandbIdentity(save_directory.name, id_path, start.is_resumed and is_from_latest and start.keeps_moments)
