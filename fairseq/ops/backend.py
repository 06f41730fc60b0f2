"""The interface between the layers and the code that computes them. A model gets its back end when it is loaded."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from fairseq.ops.beam_state import BeamState, SpecialColumns
from fairseq.ops.layout import KVCacheView, Layout, PagedKVCache, PagedLayout
from fairseq.ops.norms import Norm
from fairseq.ops.packed_adapter import RowAdapters
from fairseq.ops.pages import release_pages
from fairseq.ops.parameters import ParameterBuffer

IGNORED_LABEL = -1  # the label of a padding row

type PreparedWeights = Any  # the result of `prepare_weights`, which only the same back end can read
type StepRunner = Callable[[Callable[[], Tensor], Sequence[Any]], Tensor]


class Hidden(NamedTuple):
    """The activations between two sublayers, both [tokens, width]. They may be the same tensor."""

    residual: Tensor  # the float32 residual stream
    inputs: Tensor  # what the next matrix multiplication reads, which a back end may have cast already


class RelativeBias(Protocol):
    """Adds weight[buckets[D + key position - query position], head] to a score. The distance is clamped to ±D."""

    weight: Tensor  # [buckets, heads]
    buckets: Tensor  # [2 * D + 1]


class Scoring(NamedTuple):
    """An attention score is scale * dot(query, key) + bias. With a bias, the queries are the last of the keys."""

    scale: float | None = None  # by default, head_dim ** -0.5
    bias: RelativeBias | None = None

    def get_scale(self, head_dim: int) -> float:
        return head_dim**-0.5 if self.scale is None else self.scale


SCALED_DOT_PRODUCT = Scoring()


class AttentionPattern(NamedTuple):
    """The queries of sentence i attend to the keys of sentence i."""

    queries: Layout
    keys: Layout
    heads: int
    width: int
    causal: bool = False
    dropout: float = 0.0
    scoring: Scoring = SCALED_DOT_PRODUCT

    @property
    def scale(self) -> float:
        return self.scoring.get_scale(self.width // self.heads)


class LowRank(Protocol):
    """LoRA's factors for k layers with the same input. Each layer has separate rows in both."""

    down: Tensor  # [k * rank, inputs]
    up: Tensor  # [k * outputs, rank]
    scale: float  # of up @ down: alpha / rank


class Bottleneck(NamedTuple):
    """The weights of x + up(relu(down(norm(x))))."""

    norm: nn.LayerNorm | None
    down: PreparedWeights
    up: PreparedWeights


class AdamStep(NamedTuple):
    learning_rate: float
    betas: tuple[float, ...]
    epsilon: float  # added before the bias correction, as upstream does
    weight_decay: float
    step: int  # from 1
    gradient_divisor: Tensor  # a scalar on the device
    skip: Tensor  # a scalar on the device: 1.0 leaves all state unchanged


class Backend(ABC):
    """Parameters are float32. `precision` is that of the matrix multiplications' operands."""

    name: str
    searches_on_device = False  # whether it implements the operations of search on the device

    def __init__(self, device: torch.device, precision: torch.dtype, for_training: bool = False) -> None:
        self.device, self.precision, self.for_training = device, precision, for_training
        self.frozen_precision = precision  # of the matmuls with frozen weights
        self.activation_dtype = precision  # of a linear layer's output
        self.is_asynchronous = device.type == "cuda"  # whether operations return before their results exist
        self.workspaces: dict[Hashable, Any] = {}  # callers' reusable allocations, which `release_memory` drops
        self.lock = threading.RLock()  # threads hold it to use `workspaces` or `run_graph`

    # Layers

    @abstractmethod
    def prepare_weights(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor], merged: Sequence[LowRank] = (), is_wide: bool = False
    ) -> PreparedWeights:
        """Concatenate and cast the parameters of linear layers with the same input, and add `merged` to them.

        `is_wide` says that the outputs may exceed float16's range, in which int8 would otherwise store them.
        """

    def copy_rows(self, parameter: Tensor, row_indices: Tensor) -> Tensor:
        """Return a copy of these rows, which the caller uses instead of `parameter`."""
        rows = parameter.data[row_indices]
        release_pages(parameter)
        return rows

    @abstractmethod
    def linear(
        self, x: Tensor, weights: PreparedWeights, low_ranks: Sequence[LowRank] = (), relu: bool = False
    ) -> Tensor:
        """[tokens, inputs] in any dtype to [tokens, outputs]. `low_ranks` are applied unmerged, so they can train."""

    @abstractmethod
    def embed(self, ids: Tensor, table: Tensor) -> Tensor:
        """table[ids], with a deterministic gradient."""

    @abstractmethod
    def activate(self, x: Tensor, name: str) -> Tensor:
        """Any --activation-fn but ReLU, which `linear` applies."""

    @abstractmethod
    def activate_gated(self, x: Tensor, name: str) -> Tensor:
        """The activation of the first half of the columns, times the second half."""

    @abstractmethod
    def dropout(self, x: Tensor, rate: float) -> Tensor:
        """The result has the dtype of `x`."""

    @abstractmethod
    def add(self, stream: Tensor | None, branch: Tensor, dropout: float = 0.0) -> Hidden:
        """stream + dropout(branch). Without `stream`, `branch` is float32 and starts the stream."""

    @abstractmethod
    def norm(self, stream: Tensor, norm: Norm) -> Hidden:
        """The unchanged stream, with norm(stream) as the inputs."""

    @abstractmethod
    def add_norm(self, stream: Tensor, branch: Tensor | None, norm: Norm, dropout: float = 0.0) -> Hidden:
        """norm(stream + dropout(branch)), or norm(stream) without `branch`."""

    @abstractmethod
    def attend(self, queries: Tensor, keys: Tensor | None, pattern: AttentionPattern) -> Tensor:
        """Return [query tokens, width].

        A row of `queries` starts with the query, and a row of `keys` holds the key and then the value. Without `keys`,
        `queries` is [tokens, 3 * width] and holds all three.
        """

    @abstractmethod
    def drop_layer(self, layer: Callable[[Hidden], Hidden], x: Hidden, rate: float) -> Hidden:
        """`x` with probability `rate`, and otherwise `layer(x)`."""

    @abstractmethod
    def map_segments(
        self, function: Callable[[Tensor, Any], Tensor], stream: Tensor, segments: Sequence[tuple[Any, int]]
    ) -> Tensor:
        """Concatenate `function(rows, key)` for each segment's key and row count."""

    @abstractmethod
    def recompute(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`function(*inputs)`, which the backward pass computes again, with the same dropout."""

    @abstractmethod
    def compute_loss(
        self, hidden: Tensor, output: PreparedWeights, labels: Tensor, smoothing: float, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The output projection and label-smoothed cross-entropy, without holding all the logits at once.

        Returns `scale` times the summed loss, for `backward`, and [tokens, 2]: each token's loss and negative
        log-likelihood, in nats. The gradient of `output` is added immediately, so the loss must not be weighted
        afterwards. Scaling later would also find float16's smoothing term already flushed to zero.
        """

    # Adapters that differ by row, without gradients. Their weights are stored in `activation_dtype`.

    @abstractmethod
    def add_row_low_ranks(self, output: Tensor, x: Tensor, adapters: RowAdapters, sites: range, relu: bool) -> Tensor:
        """Add each row's LoRA of `x` to `output`, which has a block of columns for each site and may be overwritten."""

    @abstractmethod
    def apply_row_bottlenecks(self, stream: Tensor, adapters: RowAdapters, site: int) -> Tensor:
        """Pass each row of the float32 `stream` through its bottlenecks."""

    # Search on the host

    @abstractmethod
    def attend_cached(
        self, projected: Tensor, cache: KVCacheView, heads: int, scoring: Scoring = SCALED_DOT_PRODUCT
    ) -> Tensor:
        """Append the keys and values of `projected`, [hypotheses, 3 * width], to `cache`, and attend to it."""

    @abstractmethod
    def compute_log_normalizers(self, logits: Tensor) -> Tensor:
        """[rows], float32: the log-sum-exp of each row."""

    @abstractmethod
    def find_top_k(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each row's largest entries in float32, best first, and their columns: both [rows, count]."""

    @abstractmethod
    def create_step_runner(self) -> StepRunner:
        """For one search: `runner(function, inputs)` returns `function()`, and may replay its first call's kernels."""

    # Search on the device

    def attend_paged(
        self, queries: Tensor, keys: Tensor, layout: PagedLayout, heads: int, scoring: Scoring = SCALED_DOT_PRODUCT
    ) -> Tensor:
        """Cross-attention of each slot's beams to its source in the pool `keys`."""
        raise NotImplementedError

    def attend_paged_cache(
        self, projected: Tensor, cache: PagedKVCache, heads: int, scoring: Scoring = SCALED_DOT_PRODUCT
    ) -> Tensor:
        """`attend_cached` for a paged cache."""
        raise NotImplementedError

    def apply_bottlenecks(self, x: Hidden, routes: Sequence[Sequence[Bottleneck]], route_index: Tensor) -> Hidden:
        """Split the rows evenly among the sentences, and pass sentence i through `routes[route_index[i]]`."""
        raise NotImplementedError

    def advance_beams(self, logits: Tensor, state: BeamState, slots: Tensor, specials: SpecialColumns) -> None:
        """One step of beam search for each of `slots`, from `logits`, [len(slots) * beam, vocabulary]."""
        raise NotImplementedError

    # Training

    @abstractmethod
    def set_seed(self, seed: int) -> None:
        """Seed dropout, and torch's generator on the host."""

    @abstractmethod
    def attach_parameters(self, buffer: ParameterBuffer, is_distributed: bool) -> None:
        """Register the trainable parameters. From now on only `step_adam` may change them."""

    @abstractmethod
    def zero_gradients(self, spans: Sequence[slice]) -> None:
        """Spans are those of the attached buffer."""

    @abstractmethod
    def reduce_gradients(self, spans: Sequence[slice], all_reduce: Callable[[Tensor], None]) -> None:
        """Call `all_reduce` on these gradients, in chunks and in an order that are the same on every worker."""

    @abstractmethod
    def step_adam(self, span: slice, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamStep) -> None:
        """Update one span of the attached parameters, and its moments."""

    # Graphs

    @abstractmethod
    def get_capacities(self, *counts: int) -> tuple[int, ...]:
        """The row counts to which the tensors of one `run_graph` call are padded. They depend on `counts` alone."""

    @abstractmethod
    def run_graph[Result](self, key: Hashable, function: Callable[[], Result], inputs: Sequence[Tensor]) -> Result:
        """Return `function()`, or replay an earlier call's function that had the same `key` and input shapes.

        Whatever differs between such calls must be in `inputs`, which later calls overwrite, or in tensors that are
        updated in place. `function` must not read from the device. The result is valid until the next call.
        """

    @abstractmethod
    def suspend_graphs(self) -> AbstractContextManager[None]:
        """Within this context, `run_graph` captures and replays nothing, so no memory pool is reserved."""

    @abstractmethod
    def release_memory(self) -> bool:
        """After running out of memory: drop graphs and workspaces, and return whether there were any."""
