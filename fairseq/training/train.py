"""The epoch loop, and the choice of one language pair per update under --finetune."""

import logging
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tqdm import tqdm

from fairseq.checkpoints.run_state import Meters
from fairseq.config.commands import TrainConfig
from fairseq.config.output import LoggingConfig
from fairseq.data.epoch_planner import UpdatePlan
from fairseq.distributed.launch import launch_workers
from fairseq.distributed.workers import Workers
from fairseq.errors import TrainingInterrupted
from fairseq.ops.device import configure_allocator
from fairseq.results import TrainResult
from fairseq.training.checkpoint_directory import CheckpointDirectory
from fairseq.training.components import RunComponents, create_components
from fairseq.training.dataset import align_position_with_plan
from fairseq.training.metrics import Metrics, compute_train_metrics
from fairseq.training.reporter import Reporter
from fairseq.training.stopping import StopSignals, find_reached_limit
from fairseq.training.summary import create_train_result, log_train_summary
from fairseq.training.validator import ValidationInterrupted
from fairseq.utils.files import lock_directory
from fairseq.utils.progress import create_progress_bar

logger = logging.getLogger(__name__)


class WorkerOutcome(NamedTuple):
    result: TrainResult
    stop_signal: int  # 0 if the run reached one of its limits


def launch_training(config: TrainConfig) -> TrainResult:
    """Train on this node's workers. Raises `TrainingInterrupted` if a signal stopped the run."""
    outcomes = launch_workers(partial(train, config), config)
    if stop_signal := max(outcome.stop_signal for outcome in outcomes):
        raise TrainingInterrupted(stop_signal)
    return outcomes[0].result


def train(config: TrainConfig, workers: Workers) -> WorkerOutcome:
    """Run one worker's part of the training run."""
    configure_allocator()
    directory = CheckpointDirectory(config.save)
    logging_config = config.logging if workers.is_primary else LoggingConfig(log_format="none")
    with ExitStack() as stack:
        reporter = stack.enter_context(Reporter(logging_config))
        if workers.is_primary and not config.save.no_save:
            stack.enter_context(lock_directory(config.save.save_dir, wait=False))
            directory.remove_partial_files()
        components = create_components(config, directory, workers)
        # Before the first update, so that an unusable output wastes no training time.
        reporter.open_event_file("train")
        reporter.start_wandb_run(components.wandb_identity, config.flag_values)
        loop = TrainingLoop(components, reporter, workers)
        with loop.signals.intercept():
            return loop.run()


def split_updates_by_pair(updates: list[UpdatePlan]) -> list[UpdatePlan]:
    """Replace each update with one update per language pair, in sequence, so that no pair's batches are dropped."""
    return [UpdatePlan((order,), update.bounds) for update in updates for order in update.orders]


class TrainingLoop:
    def __init__(self, components: RunComponents, reporter: Reporter, workers: Workers) -> None:
        self.components, self.reporter, self.workers = components, reporter, workers
        self.config, self.state, self.trainer = components.config, components.state, components.trainer
        self.signals = StopSignals()
        self._stop_signal = 0  # the signal that all workers have agreed to stop for
        self._is_saving_worker = workers.is_primary and not self.config.save.no_save
        self._start_time, self._previous_seconds = time.perf_counter(), self.state.seconds

    def run(self) -> WorkerOutcome:
        """Train until a limit is reached or a signal is received."""
        state, directory = self.state, self.components.saver.directory
        try:
            self._measure_baseline()
        except ValidationInterrupted:
            self._synchronize_stop_state()
            logger.info("interrupted before the first update; the same command restarts the run")
            return WorkerOutcome(create_train_result(state, directory, "interrupted"), self._stop_signal)

        if state.has_pending_validation:
            stop_reason = self._validate_and_save(was_applied=True)
        else:
            stop_reason = self._find_reached_limit()
        while not stop_reason:
            stop_reason = self._train_epoch()
            if not stop_reason:
                self.components.load_shard(state.epoch)

        log_train_summary(self.components.best_tracker, self._get_launch_seconds(), stop_reason)
        is_complete = self._find_reached_limit() and not state.has_pending_validation
        result = create_train_result(state, directory, stop_reason)
        return WorkerOutcome(result, 0 if is_complete else self._stop_signal)

    def _measure_baseline(self) -> None:
        baseline = self.components.baseline
        paths = baseline.measure(self.signals.has_received) if baseline else []
        if paths and self._is_saving_worker:
            self.components.saver.save(paths, self.state, self._get_update_freq(), self.state.best_score)

    def _train_epoch(self) -> str | None:
        """Run the remaining updates of the current epoch. Returns the stop reason, or None to continue."""
        state, updates = self.state, self._plan_epoch()
        epoch, epoch_meters, logging_config = state.epoch, state.epoch_meters, self.reporter.config
        stop_reason = None
        with create_progress_bar(
            logging_config.shows_progress_bar, f"epoch {epoch:03d}", len(updates), " updates", state.position
        ) as progress_bar:
            while state.epoch == epoch and not stop_reason:
                was_applied = self._run_update(*updates[state.position : state.position + 2])
                progress_bar.update()
                if self._is_at_interval(logging_config.log_interval, was_applied):
                    self._log_interval(progress_bar)
                if state.position == state.epoch_length:
                    state.epoch += 1
                    state.rewind_epoch()
                stop_reason = self._validate_and_save(was_applied)
            if epoch_meters.update_count:
                self.reporter.log_summary("train", epoch, *self._compute_metrics(epoch_meters, epoch))
        return stop_reason

    def _plan_epoch(self) -> list[UpdatePlan]:
        planner, steps_per_update = self.components.planner, self._get_update_freq() * self.workers.world_size
        updates = planner.plan_epoch(self.state.epoch, steps_per_update)
        if self.state.finetune:  # an update trains the adapters of one language pair
            updates = split_updates_by_pair(updates)
        align_position_with_plan(self.state, f"{planner.fingerprint} {steps_per_update}", len(updates))
        return updates

    def _run_update(self, update: UpdatePlan, next_update: UpdatePlan | None = None) -> bool:
        """Returns False if the update was skipped because of a float16 overflow."""
        state, start_time = self.state, time.perf_counter()
        result = self.trainer.update(
            self.components.planner.corpus,
            update.get_batches(),
            next_update.get_batches() if next_update else [],
            self.components.schedule.get_learning_rate(state.num_updates, state.epoch),
            state.num_updates + 1,
            should_stop=self._should_stop,
        )
        state.position += 1
        if result.stop_requested:
            self._synchronize_stop_state()
        if result.gradient_norm is None:
            return False
        state.num_updates += 1
        sums_by_pair = {str(pair): sums for pair, sums in result.sums_by_pair.items()}
        is_clipped = result.gradient_norm > self.config.optimizer.clip_norm
        for meters in (state.epoch_meters, state.interval_meters):
            meters.add_update(sums_by_pair, result.gradient_norm, is_clipped, time.perf_counter() - start_time)
        return True

    def _log_interval(self, progress_bar: tqdm) -> None:
        state = self.state
        metrics, pair_metrics = self._compute_metrics(state.interval_meters, state.epoch)
        self.reporter.log_interval(state.epoch, state.position, progress_bar, metrics, pair_metrics)
        state.interval_meters = Meters()

    def _validate_and_save(self, was_applied: bool) -> str | None:
        """Run the validation and the saves scheduled after an update. Returns the stop reason, or None to continue."""
        state, best_tracker = self.state, self.components.best_tracker
        save_config, validation_schedule = self.config.save, self.config.validation_schedule
        is_epoch_end = state.position == 0
        epoch = state.epoch - 1 if is_epoch_end else state.epoch
        saves_epoch = is_epoch_end and epoch % save_config.save_interval == 0
        saves_update = self._is_at_interval(save_config.save_interval_updates, was_applied)
        # A signal neither adds nor removes a validation, so that the best score equals an uninterrupted run's.
        is_validation_scheduled = state.num_updates >= validation_schedule.validate_after_updates and (
            saves_update
            or self._is_at_interval(validation_schedule.validate_interval_updates, was_applied)
            or (is_epoch_end and epoch % validation_schedule.validate_interval == 0)
            or self._find_reached_limit() is not None
        )

        score, state.has_pending_validation = None, False
        if best_tracker and is_validation_scheduled:
            try:
                score = best_tracker.validate(epoch, self.reporter, self.signals.has_received)
            except ValidationInterrupted:
                self._synchronize_stop_state()
                state.has_pending_validation = True
                saves_epoch = saves_update = False

        stop_reason = None if state.has_pending_validation else self._find_reached_limit()
        if self._stop_signal and not stop_reason:
            stop_reason = "interrupted; the same command continues the run"
        if self._is_saving_worker:
            paths = self.components.saver.directory.select_paths(
                epoch,
                state.num_updates,
                best_tracker.claim_paths(score) if best_tracker and score is not None else [],
                saves_epoch=saves_epoch,
                saves_update=saves_update or (self._stop_signal > 0 and save_config.no_last_checkpoints),
                is_final=stop_reason is not None,
            )
            if paths:
                self.trainer.require_finite_model(self.components.planner.corpus, state.num_updates)
                state.save_count += 1
                saved_state = replace(state, seconds=self._get_total_seconds())
                self.components.saver.save(paths, saved_state, self._get_update_freq(), score)
        return stop_reason

    def _should_stop(self) -> bool:
        return self.signals.has_received() or self.config.stopping.exceeds_time_limit(self._get_total_seconds())

    def _synchronize_stop_state(self) -> None:
        """After one worker's stop request, give all workers the same time and signal, and so the same stop reason."""
        self.state.seconds = max(self.workers.all_gather(self._get_total_seconds()))
        self._stop_signal = max(self.workers.all_gather(self.signals.signal_number))

    def _find_reached_limit(self) -> str | None:
        return find_reached_limit(self.config.stopping, self.state, self.components.schedule)

    def _is_at_interval(self, interval: int, was_applied: bool) -> bool:
        return was_applied and interval > 0 and self.state.num_updates % interval == 0

    def _compute_metrics(self, meters: Meters, epoch: int) -> tuple[Metrics, Metrics]:
        learning_rate = self.components.schedule.get_learning_rate(self.state.num_updates, epoch)
        return compute_train_metrics(
            meters, self.state, self.trainer, self.components.task, learning_rate, self._get_launch_seconds()
        )

    def _get_update_freq(self) -> int:
        values_by_epoch = self.config.optimizer.update_freq
        return values_by_epoch[min(self.state.epoch - self.state.first_epoch, len(values_by_epoch) - 1)]

    def _get_launch_seconds(self) -> float:
        return time.perf_counter() - self._start_time

    def _get_total_seconds(self) -> float:
        """Return the training time of this launch and of the run's previous launches."""
        return self._previous_seconds + self._get_launch_seconds()
