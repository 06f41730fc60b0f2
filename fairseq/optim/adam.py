"""Adam with decoupled weight decay, on flat buffers. It updates only the parameters that an update used."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor, nn

from fairseq.config.optimization import OptimizerConfig
from fairseq.data.routed_pair import RoutedPair
from fairseq.ops.backend import AdamStep, Backend
from fairseq.ops.parameters import ParameterBuffer

type Block = Sequence[nn.Parameter]  # parameters that must be adjacent


@dataclass
class Moments:
    step: int  # counted per parameter, so that the bias correction of an inactive adapter does not advance
    exp_avg: Tensor
    exp_avg_sq: Tensor


@dataclass(eq=False)
class ParameterSegment:
    """Adjacent parameters that the same language pairs train, so that they always take a step together."""

    span: slice
    parameters: list[nn.Parameter]
    pairs: frozenset[RoutedPair]
    rate_scale: float  # multiplies the learning rate
    step: int


def merge_spans(segments: Sequence[ParameterSegment]) -> list[slice]:
    spans: list[slice] = []
    for segment in segments:
        start = spans.pop().start if spans and spans[-1].stop == segment.span.start else segment.span.start
        spans.append(slice(start, segment.span.stop))
    return spans


class Adam:
    def __init__(
        self,
        config: OptimizerConfig,
        backend: Backend,
        stages: Sequence[Sequence[Block]],
        parameters_by_pair: Mapping[RoutedPair, Collection[nn.Parameter]],
        stored_moments: Mapping[nn.Parameter, Moments],
        rate_scales: Mapping[Tensor, float],
    ) -> None:
        """Move the trainable parameters into one buffer, stage by stage.

        `stored_moments` is a checkpoint's state. `rate_scales` has learning rate multipliers, which default to 1.
        """
        self.config, self._backend = config, backend
        pairs_by_parameter: dict[nn.Parameter, set[RoutedPair]] = {}
        for pair, parameters in parameters_by_pair.items():
            for parameter in parameters:
                pairs_by_parameter.setdefault(parameter, set()).add(pair)

        def get_segment_key(parameter: nn.Parameter) -> tuple[frozenset[RoutedPair], float, int]:
            step = stored_moments[parameter].step if parameter in stored_moments else 0
            return frozenset(pairs_by_parameter.get(parameter, ())), rate_scales.get(parameter, 1.0), step

        blocks: list[Block] = []
        for stage in stages:
            blocks_by_key: dict[Hashable, list[Block]] = {}
            for block in stage:
                blocks_by_key.setdefault(get_segment_key(block[0])[:2], []).append(block)
            blocks += [block for group in blocks_by_key.values() for block in group]
        self.buffer = buffer = ParameterBuffer(blocks, backend.device)
        self._exp_avg, self._exp_avg_sq = torch.zeros_like(buffer.values), torch.zeros_like(buffer.values)
        self._segments = []
        for key, group in groupby((parameter for block in blocks for parameter in block), get_segment_key):
            segment_parameters = list(group)
            span = slice(buffer.spans[segment_parameters[0]].start, buffer.spans[segment_parameters[-1]].stop)
            self._segments.append(ParameterSegment(span, segment_parameters, *key))
        self._frozen_moments = {
            parameter: stored_moments[parameter] for parameter in stored_moments if parameter not in buffer.spans
        }
        for parameter in stored_moments.keys() - self._frozen_moments.keys():
            buffer.get_view(self._exp_avg, parameter).copy_(stored_moments[parameter].exp_avg)
            buffer.get_view(self._exp_avg_sq, parameter).copy_(stored_moments[parameter].exp_avg_sq)

    def get_moments(self) -> dict[nn.Parameter, Moments]:
        """Return views of the state of each parameter that has taken a step, for a checkpoint."""
        moment_buffers = self._exp_avg, self._exp_avg_sq
        return self._frozen_moments | {
            parameter: Moments(
                segment.step, *(self.buffer.get_view(moment_buffer, parameter) for moment_buffer in moment_buffers)
            )
            for segment in self._segments
            if segment.step
            for parameter in segment.parameters
        }

    def get_segments(self, pairs: Collection[RoutedPair]) -> list[ParameterSegment]:
        """Return the segments that an update of `pairs` trains, in the same order on all workers."""
        return [segment for segment in self._segments if not segment.pairs.isdisjoint(pairs)]

    def enqueue_step(
        self, segments: Sequence[ParameterSegment], learning_rate: float, gradient_divisor: Tensor, skip: Tensor
    ) -> None:
        """The device omits the step if `skip` is nonzero. Call `count_step` once the step is known to be applied."""
        config = self.config
        hyperparameters = config.adam_betas, config.adam_eps, config.weight_decay
        for segment in segments:
            rate, span = learning_rate * segment.rate_scale, segment.span
            step = AdamStep(rate, *hyperparameters, segment.step + 1, gradient_divisor, skip)
            self._backend.step_adam(span, self._exp_avg[span], self._exp_avg_sq[span], step)
            torch.autograd.graph.increment_version(segment.parameters)  # so that derived weights are prepared again

    def count_step(self, segments: Sequence[ParameterSegment]) -> None:
        for segment in segments:
            segment.step += 1
