"""Linear layers, whose float32 parameters are cast and concatenated only when they have changed, and LoRA for them."""

import threading
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fairseq.modules.backend_module import BackendModule
from fairseq.ops.backend import PreparedWeights
from fairseq.ops.packed_adapter import RowAdapters
from fairseq.ops.transfer import to_device

_CACHE_LOCK = threading.Lock()
_MAX_PREPARED_COUNT = 8  # copies of a projection's weights, one for each combination of merged LoRA adapters

# The model's adapters, which apply to all rows. A `RowAdapters` may follow them.
type ActiveLoRA = Sequence[LoRA | RowAdapters]


class Linear(BackendModule):
    def __init__(self, input_width: int, output_width: int, bias: bool = True, is_wide: bool = False) -> None:
        """`is_wide` says that the outputs may exceed float16's range."""
        super().__init__()
        self.is_wide = is_wide
        self.weight = nn.Parameter(torch.empty(output_width, input_width))
        self.bias = nn.Parameter(torch.empty(output_width)) if bias else None
        self.projection = Projection(self)
        self._subsets: dict[tuple[object, ...], Linear] = {}

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, lora: ActiveLoRA = (), relu: bool = False) -> Tensor:
        return self.projection(x, lora, relu)

    def select_outputs(self, output_indices: np.ndarray) -> "Linear":
        """Return a frozen copy with only the outputs at `output_indices`. It is cached for later searches."""
        key = output_indices.tobytes(), self.weight.data_ptr(), self.weight._version, self.backend
        with _CACHE_LOCK:
            if key not in self._subsets:
                subset = Linear(self.weight.shape[1], 0, self.bias is not None).requires_grad_(False)
                row_indices = to_device(output_indices, self.weight.device)
                for name, parameter in subset.named_parameters():
                    parameter.data = self.backend.copy_rows(self.get_parameter(name), row_indices)
                subset.backend = self.backend
                # Drop the subsets of earlier weights or of another back end.
                self._subsets = {other: layer for other, layer in self._subsets.items() if other[1:] == key[1:]}
                self._subsets[key] = subset
            return self._subsets[key]


class Projection:
    """One matmul for several layers that read the same input. Their outputs are concatenated."""

    def __init__(self, *layers: Linear) -> None:
        self.layers = layers
        self.sites = range(0)  # those of `layers` in a packed adapter, which the stack assigns
        self._prepared: dict[tuple[LowRankFactors, ...], tuple[object, PreparedWeights]] = {}  # by last use

    @cached_property
    def parameters(self) -> tuple[list[Tensor], list[Tensor]]:
        """Weights and biases. Once a model is built, they change only in place."""
        biases: list[Tensor] = [layer.bias for layer in self.layers if layer.bias is not None]
        return [layer.weight for layer in self.layers], biases

    def get_weights(self, merged: "tuple[LowRankFactors, ...]" = ()) -> PreparedWeights:
        (weights, biases), backend = self.parameters, self.layers[0].backend
        version = backend, weights[0].data_ptr(), [tensor._version for tensor in weights + biases]
        with _CACHE_LOCK:  # concurrent threads must share the result, or each would pack a copy
            entry = self._prepared.pop(merged, None)
            if entry is None or entry[0] != version:
                entry = version, backend.prepare_weights(weights, biases, merged, self.layers[0].is_wide)
            self._prepared[merged] = entry
            if len(self._prepared) > _MAX_PREPARED_COUNT:
                del self._prepared[next(iter(self._prepared))]
        return entry[1]

    def __call__(self, x: Tensor, lora: ActiveLoRA = (), relu: bool = False) -> Tensor:
        """The model's frozen LoRA is merged into the weights, so it adds no matmul."""
        backend = self.layers[0].backend
        if lora and isinstance(row_adapters := lora[-1], RowAdapters):
            return backend.add_row_low_ranks(self(x, lora[:-1]), x, row_adapters, self.sites, relu)
        factors = tuple(adapter.by_projection[self] for adapter in lora if isinstance(adapter, LoRA))
        if any(pair.up.requires_grad for pair in factors):
            return backend.linear(x, self.get_weights(), factors, relu)
        return backend.linear(x, self.get_weights(factors), relu=relu)


class LowRankFactors(nn.Module):
    def __init__(self, projection: Projection, rank: int, scale: float) -> None:
        super().__init__()
        (output_width, input_width), layer_count = projection.layers[0].weight.shape, len(projection.layers)
        self.scale = scale
        self.down: Tensor = nn.Parameter(torch.empty(layer_count * rank, input_width))
        self.up: Tensor = nn.Parameter(torch.empty(layer_count * output_width, rank))


class LoRA(nn.Module):
    """An adapter that adds alpha / rank * up @ down to each of its layer's matrices (Hu et al. 2021)."""

    def __init__(self, projections: Mapping[str, Projection], rank: int, alpha: float | None = None) -> None:
        """`alpha` defaults to `rank`."""
        super().__init__()
        alpha = rank if alpha is None else alpha
        factors = {name: LowRankFactors(projection, rank, alpha / rank) for name, projection in projections.items()}
        self.by_projection = {projection: factors[name] for name, projection in projections.items()}
        # The tensor names store alpha, as a fraction because a module's name cannot contain a decimal point.
        self.add_module("lora" if alpha == rank else f"lora:alpha={Fraction(str(alpha))}", nn.ModuleDict(factors))

    def reset_parameters(self) -> None:
        for factors in self.by_projection.values():
            bound = factors.down.shape[1] ** -0.5
            nn.init.uniform_(factors.down, -bound, bound)
            nn.init.zeros_(factors.up)

    def forward(self, x: object) -> object:
        """The identity, because the layer's projections have already applied the factors."""
        return x
