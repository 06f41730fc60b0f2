"""The type and hyperparameters of an adapter on one layer, which its tensors' names and shapes determine."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

from torch import Tensor, nn

from fairseq.modules.linear import LoRA
from fairseq.modules.plugins import BOTTLENECK, BUILT_IN_TYPES, LORA, PluginAdapter
from fairseq.modules.transformer_layer import AdapterLayer, TransformerLayer

_ADAPTER_KEY = re.compile(
    r"""(?P<path>.*?\.layers\.\d+\.adapters\.[^.]+)\.(
        (?P<bottleneck>down_proj\.weight)
        | lora(:alpha=(?P<alpha>\d+(/[1-9]\d*)?))?\.fc2\.down
        | (?P<plugin>[\w-]+):size=(?P<size>\d+)\..+
    )""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class AdapterSpec:
    type_name: str
    size: int  # the latent size, or LoRA's rank
    alpha: float | None = None  # only for LoRA
    has_norm: bool = True  # only for a bottleneck

    @property
    def is_plugin(self) -> bool:
        return self.type_name not in BUILT_IN_TYPES

    @property
    def is_scaled(self) -> bool:
        """Whether it is LoRA with a scale other than 1."""
        return self.alpha not in (None, self.size)

    def create_adapter(self, layer: TransformerLayer) -> nn.Module:
        """The parameters of a built-in type are uninitialized: load them, or call `reset_parameters`."""
        if self.type_name == LORA:
            return LoRA(layer.get_projections(), self.size, self.alpha)
        if self.type_name == BOTTLENECK:
            return AdapterLayer(layer.shape.width, self.size, self.has_norm)
        return PluginAdapter(self.type_name, layer.shape.width, self.size)


def read_adapter_specs(tensors: Mapping[str, Tensor]) -> dict[str, AdapterSpec]:
    """Return the spec of each adapter in `tensors` by its module path, such as `encoder.layers.0.adapters.de`."""
    specs = {}
    for key, tensor in tensors.items():
        if ".adapters." not in key or not (match := _ADAPTER_KEY.fullmatch(key)):
            continue
        path = match["path"]
        if match["plugin"]:
            specs[path] = AdapterSpec(match["plugin"], int(match["size"]))
        elif tensor.dim() == 2 and match["bottleneck"]:
            specs[path] = AdapterSpec(BOTTLENECK, len(tensor), has_norm=f"{path}.layer_norm.weight" in tensors)
        elif tensor.dim() == 2:
            specs[path] = AdapterSpec(LORA, len(tensor), float(Fraction(match["alpha"] or len(tensor))))
    return specs


def has_extended_adapters(tensors: Mapping[str, Tensor]) -> bool:
    """Whether `tensors` have a plug-in or scaled LoRA, which need checkpoint format 4 or adapter file format 3."""
    return any(spec.is_plugin or spec.is_scaled for spec in read_adapter_specs(tensors).values())
