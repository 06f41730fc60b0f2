"""Converting adapter modules to `PackedAdapter`s, which a direction carries instead of naming them."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fairseq.data.routed_pair import AdapterSegment, RoutedPair
from fairseq.errors import UserError
from fairseq.models.stacks import LayerStack
from fairseq.models.translation_model import TranslationModel
from fairseq.modules.linear import LoRA
from fairseq.modules.transformer_layer import AdapterLayer, TransformerLayer
from fairseq.ops.packed_adapter import PackedAdapter, SiteWeights

type AdapterModules = Mapping[tuple[TransformerLayer, str], nn.Module]  # by layer and adapter name
type PackedAdapters = Mapping[tuple[LayerStack, str], Any]  # by stack and adapter name


def list_stacks(module: nn.Module) -> list[LayerStack]:
    if isinstance(module, LayerStack):
        return [module]
    return list(dict.fromkeys(stack for child in module.children() for stack in list_stacks(child)))


def get_adapter_modules(model: TranslationModel, names: Collection[str]) -> AdapterModules:
    layers = (layer for stack in list_stacks(model) for layer in stack.layers)
    return {(layer, name): module for layer in layers for name, module in layer.adapters.items() if name in names}


@torch.no_grad()
def pack_adapters(stacks: Collection[LayerStack], modules: AdapterModules, dtype: torch.dtype) -> PackedAdapters:
    """Pack each adapter that has only LoRA and bottlenecks on a stack. A plug-in cannot be packed."""
    packed = {}
    for stack in stacks:
        for name in dict.fromkeys(name for _, name in modules):
            by_layer = {layer: modules[layer, name] for layer in stack.layers if (layer, name) in modules}
            if by_layer and all(isinstance(module, LoRA | AdapterLayer) for module in by_layer.values()):
                sites = dict(site for layer, module in by_layer.items() for site in _iterate_sites(layer, module))
                packed[stack, name] = PackedAdapter.from_sites(sites, stack.site_count, dtype)
    return packed


def _iterate_sites(layer: TransformerLayer, module: Any) -> Iterator[tuple[int, SiteWeights]]:
    """Fold LoRA's scale and a norm's parameters into the matrices. Omit zero factors, which pad a peft adapter."""
    if isinstance(module, LoRA):
        for projection, factors in module.by_projection.items():
            up = factors.up if factors.scale == 1 else factors.up * factors.scale
            blocks = (factor.chunk(len(projection.sites)) for factor in (factors.down, up))
            for site, down_block, up_block in zip(projection.sites, *blocks, strict=True):
                if up_block.detach().numpy().any():
                    yield site, SiteWeights(down_block, up_block)
        return
    down, down_bias, norm = module.down_proj.weight, module.down_proj.bias, module.layer_norm
    if norm is not None:
        down, down_bias = down * norm.weight, down_bias + (down * norm.bias).sum(1)
    biases = down_bias, module.up_proj.bias
    yield layer.bottleneck_site, SiteWeights(down, module.up_proj.weight, biases, norm is not None)


def attach_packed_adapters(
    route: RoutedPair, model: TranslationModel, packed: PackedAdapters, packed_copies: PackedAdapters
) -> RoutedPair:
    """Replace each side's last adapter names with packed adapters. `model` also has those in `packed_copies`."""
    segments, sides, available = [], [], {**packed_copies, **packed}
    for stack, names in zip(model.get_stacks(route), route.adapters, strict=True):
        adapters: tuple[PackedAdapter, ...] = ()
        for name in reversed(names):
            if (stack, name) in available:
                adapters, names = (available[stack, name], *adapters), tuple(other for other in names if other != name)
            elif any(name in layer.adapters for layer in stack.layers):
                break
        if shadowed_names := [name for name in names if (stack, name) in packed]:
            raise UserError(f"the model's {names[-1]} cannot be applied over the file's adapter {shadowed_names[0]}")
        segments.append((AdapterSegment(names),))
        sides.append(adapters)
    return replace(
        route, encoder_segments=segments[0], decoder_segments=segments[1], packed_adapters=(sides[0], sides[1])
    )
