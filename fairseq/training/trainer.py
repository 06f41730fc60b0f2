"""One update: gradients over its batches, their sum across workers, and the optimizer's step."""

import logging
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fairseq.criterions.accumulator import LossAccumulator
from fairseq.criterions.cross_entropy import CrossEntropyCriterion, LossSums
from fairseq.data.corpus import Corpus
from fairseq.data.examples import Examples
from fairseq.data.routed_pair import RoutedPair
from fairseq.distributed.workers import Workers
from fairseq.errors import UserError, is_out_of_memory
from fairseq.models.translation_model import TranslationModel
from fairseq.ops.device import count_micro_batches
from fairseq.ops.transfer import start_download, to_device
from fairseq.optim.adam import Adam, ParameterSegment, merge_spans
from fairseq.optim.loss_scale import LossScale
from fairseq.training.synthetic_data import Synthesizer

logger = logging.getLogger(__name__)

_LARGE_MODEL_PARAMETER_COUNT = 400_000_000
_NORM_CHUNK_SIZE = 1 << 20  # a CPU's float32 sum of squares loses precision on longer vectors


@dataclass(frozen=True)
class UpdateResult:
    sums_by_pair: dict[RoutedPair, LossSums]
    gradient_norm: float | None  # None if the update overflowed in float16, and was skipped
    stop_requested: bool


@dataclass
class _Gradients:
    """This worker's gradients for one update. They are in the gradient buffer, or their computation is enqueued."""

    key: Hashable
    segments: list[ParameterSegment]
    accumulator: LossAccumulator
    failure: str | None = None


@dataclass
class Trainer:
    model: TranslationModel
    criterion: CrossEntropyCriterion
    optimizer: Adam
    loss_scale: LossScale | None
    workers: Workers
    seed: int
    synthesizer: Synthesizer | None = None  # required if the corpus has monolingual text

    def __post_init__(self) -> None:
        self._backend = self.model.backend
        self._backend.attach_parameters(self.optimizer.buffer, self.workers.world_size > 1)
        self._prefetched: _Gradients | None = None
        parameter_count = sum(parameter.numel() for parameter in self.model.parameters())
        self._is_large_model = parameter_count > _LARGE_MODEL_PARAMETER_COUNT

    def update(
        self,
        corpus: Corpus,
        batches: list[np.ndarray],
        next_batches: list[np.ndarray],
        learning_rate: float,
        update_number: int,
        should_stop: Callable[[], bool],
    ) -> UpdateResult:
        """Every worker receives all `batches`, and computes those of its rank. `update_number` starts at 1.

        `next_batches` belong to the next update, if it has the same corpus. Their gradients are enqueued before this
        update's result is read, so the device never waits for the host. Prefetching changes no weight, and its
        gradients are discarded if this update is skipped.
        """
        gradients, self._prefetched = self._prefetched, None
        if gradients is None or gradients.key != self._get_gradient_key(corpus, batches, update_number):
            gradients = self._compute_gradients(corpus, batches, update_number)
        wait_for_summary = start_download(self._enqueue_step(gradients, learning_rate, should_stop()))
        if next_batches and self._backend.is_asynchronous:
            self._prefetched = self._compute_gradients(corpus, next_batches, update_number + 1)
        *loss_values, stop_count, failure_count, norm = wait_for_summary().tolist()
        if failure_count:
            rank, cause = next(entry for entry in enumerate(self.workers.all_gather(gradients.failure)) if entry[1])
            raise UserError(f"worker {rank}: {cause}" if self.workers.world_size > 1 else cause)
        is_applied = self._record_step(gradients.segments, norm, update_number)
        return UpdateResult(
            gradients.accumulator.decode_sums(loss_values), norm if is_applied else None, stop_count > 0
        )

    @torch.no_grad()
    def require_finite_model(self, corpus: Corpus, update_number: int) -> None:
        """Check the weights and a sample loss before saving. Otherwise only the next update would detect divergence."""
        accumulator = LossAccumulator(list(corpus.indices), self.model.device)
        for indices in corpus.indices.values():
            accumulator.add_batch(self.model, self.criterion, self._prepare_examples(corpus, indices[:1]))
        weight_range = torch.stack(self.optimizer.buffer.values.aminmax())
        if not (accumulator.as_tensor().isfinite().all() and weight_range.isfinite().all()):
            raise _create_divergence_error(update_number)

    def _prepare_examples(self, corpus: Corpus, indices: np.ndarray) -> list[Examples]:
        """Read a micro-batch, and synthesize pairs from its monolingual text."""
        groups = corpus.get_examples(indices)
        return [self.synthesizer.synthesize(group) for group in groups] if self.synthesizer else groups

    def _get_loss_scale(self) -> float:
        return self.loss_scale.value if self.loss_scale else 1.0

    def _get_gradient_key(self, corpus: Corpus, batches: list[np.ndarray], update_number: int) -> Hashable:
        """Return everything that an update's gradients depend on, except the weights."""
        return corpus, update_number, self._get_loss_scale(), *(batch.tobytes() for batch in batches)

    def _compute_gradients(self, corpus: Corpus, batches: list[np.ndarray], update_number: int) -> _Gradients:
        pairs = corpus.get_pairs(np.concatenate(batches))
        segments, accumulator = self.optimizer.get_segments(pairs), LossAccumulator(pairs, self.model.device)
        gradients = _Gradients(self._get_gradient_key(corpus, batches, update_number), segments, accumulator)
        try:
            self._accumulate_with_oom_retry(corpus, batches, gradients, update_number)
        except UserError as error:  # raised after the all-reduce, in which the other workers would otherwise block
            gradients.failure = str(error)
        return gradients

    def _accumulate_with_oom_retry(
        self, corpus: Corpus, batches: list[np.ndarray], gradients: _Gradients, update_number: int
    ) -> None:
        """When out of memory, retry without graphs, whose pool may be the cause, then with smaller micro-batches."""
        local_batches = list(enumerate(batches))[self.workers.rank :: self.workers.world_size]
        if self._try_accumulate(corpus, local_batches, gradients, update_number, 1):
            return
        split_factor = 1 if self._backend.release_memory() else 2
        with self._backend.suspend_graphs():
            while True:
                if split_factor > 1:  # logged as an error, because only the primary worker logs warnings
                    logger.error(
                        f"worker {self.workers.rank} ran out of memory in update {update_number}; "
                        f"splitting batches into {split_factor} parts"
                    )
                if self._try_accumulate(corpus, local_batches, gradients, update_number, split_factor):
                    return
                if split_factor >= max(len(indices) for _, indices in local_batches):
                    raise UserError(f"out of memory in update {update_number}, even for one sentence at a time")
                split_factor *= 2

    def _try_accumulate(
        self,
        corpus: Corpus,
        local_batches: list[tuple[int, np.ndarray]],
        gradients: _Gradients,
        update_number: int,
        split_factor: int,
    ) -> bool:
        """Zero the gradients, and accumulate them over micro-batches. Returns False when out of memory."""
        self._backend.zero_gradients(merge_spans(gradients.segments))
        try:
            for batch_index, indices in local_batches:
                token_count = int(corpus.get_sizes(indices).sum())
                micro_batch_count = split_factor * count_micro_batches(
                    token_count, self._is_large_model, self.model.device
                )
                # Dropout and noise depend only on the batch, not on the worker's rank or on earlier batches.
                seeds = np.random.SeedSequence([self.seed, update_number, batch_index])
                self._backend.set_seed(int(seeds.generate_state(1)[0]))
                for micro_indices in np.array_split(indices, min(micro_batch_count, len(indices))):
                    groups = self._prepare_examples(corpus, micro_indices)
                    gradients.accumulator.add_batch(self.model, self.criterion, groups, self._get_loss_scale())
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            gradients.accumulator.clear()
            return False
        return True

    def _enqueue_step(self, gradients: _Gradients, learning_rate: float, stop_requested: bool) -> Tensor:
        """Returns the summary: the loss sums, the counts of stop requests and of failures, and the gradient norm.

        The norm is not finite if the gradient or the loss is not. Then, and after a failure, the step is skipped.
        """
        status_flags = to_device(
            np.array([stop_requested, gradients.failure is not None], np.float32), self.model.device
        )
        summary, spans = torch.cat([gradients.accumulator.as_tensor(), status_flags]), merge_spans(gradients.segments)
        if self.workers.world_size > 1:
            self._backend.reduce_gradients(spans, self.workers.all_reduce)
            self.workers.all_reduce(summary)
        chunks = [chunk for span in spans for chunk in self.optimizer.buffer.gradients[span].split(_NORM_CHUNK_SIZE)]
        totals = summary[:-2].view(-1, 4).sum(0)
        divisor = torch.as_tensor(self.criterion.get_sample_size(LossSums(*totals))) * self._get_loss_scale()
        # Multiplying by 0 turns a non-finite value into NaN without a host synchronization.
        norm = nn.utils.get_total_norm(chunks, foreach=True) / divisor + 0 * totals[0]
        if clip_norm := self.optimizer.config.clip_norm:
            divisor = divisor * ((norm + 1e-6) / clip_norm).clamp_(min=1)
        skip = (0 * norm + summary[-1] != 0).float()
        self.optimizer.enqueue_step(gradients.segments, learning_rate, divisor, skip)
        return torch.cat([summary, norm[None]])

    def _record_step(self, segments: list[ParameterSegment], norm: float, update_number: int) -> bool:
        """Returns whether the device applied the step."""
        config, loss_scale = self.optimizer.config, self.loss_scale
        if not math.isfinite(norm):
            if loss_scale is None or loss_scale.value / 2 < config.min_loss_scale:
                raise _create_divergence_error(update_number)
            loss_scale.record_overflow()
            logger.info(
                f"float16 overflow in update {update_number}: skipping its data, with loss scale {loss_scale.value:g}"
            )
            return False
        self.optimizer.count_step(segments)
        if loss_scale:
            loss_scale.record_update(config.fp16_scale_window)
        return True


def _create_divergence_error(update_number: int) -> UserError:
    return UserError(
        f"training diverged in update {update_number}: the loss or its gradient is not finite. "
        "The saved checkpoints are from earlier updates; try a lower --lr, a longer warm-up or --clip-norm"
    )
