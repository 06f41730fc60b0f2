"""Choosing the adapters that --finetune trains, adding them to the parent, and freezing all other parameters."""

import logging
from collections.abc import Collection, Sequence
from itertools import product

from fairseq.checkpoints.loading import LoadedModel
from fairseq.checkpoints.peft_import import Updates, create_padded_lora
from fairseq.config.adapters import AdapterConfig
from fairseq.config.commands import TrainConfig
from fairseq.config.flags import format_flag
from fairseq.config.lang_pair import SIDES, LangPair
from fairseq.data.routed_pair import RoutedPair
from fairseq.errors import UserError, format_list
from fairseq.models.stacks import LayerStack
from fairseq.models.translation_model import TranslationModel
from fairseq.modules.adapter_spec import AdapterSpec, read_adapter_specs
from fairseq.modules.linear import LoRA
from fairseq.modules.plugins import BOTTLENECK, LORA, require_registered
from fairseq.modules.transformer_layer import AdapterLayer
from fairseq.tasks.adapter_registry import AdapterRegistry
from fairseq.tasks.task import Task

logger = logging.getLogger(__name__)


def plan_adapters(
    task: Task, pairs: Sequence[LangPair], domain: str | None, frozen_names: Collection[str], config: TrainConfig
) -> tuple[AdapterRegistry, set[str]]:
    """Return the task's registry with the adapters that a run on `pairs` trains, and their names."""
    adapter_config = config.adapters
    if adapter_config.lora_rank and (
        config.dropout.adapter_dropout or "adapter_latent_size" in adapter_config.explicit_names
    ):
        raise UserError(
            "--adapter-latent-size and --adapter-dropout are for bottlenecks, and do not go with --lora-rank"
        )
    _validate_type_flags(adapter_config)
    if domain and task.adapters.kind is None and (adapter_config.adapter_kind or adapter_config.adapter_families):
        raise UserError(
            "--domain trains only the domain's adapters, so --adapter-kind and --adapter-families have no effect; "
            "remove them, or train those adapters first in a run without --domain"
        )
    registry, names = task.adapters.plan_training(
        pairs, adapter_config.adapter_kind, dict(adapter_config.adapter_families), domain
    )
    registry = registry.with_entries({name: task.adapters.entries[name] for name in frozen_names})  # they gain no stack
    names -= set(frozen_names)
    if not names:
        raise UserError(f"there is nothing to train: --adapters has all that {format_list(pairs)} use")
    if registry.kind == "pair" and config.synthetic_data.denoise:
        raise UserError("--denoise does not go with adapters by pair, of which it would train none that is used")
    targets = {pair.target for pair in (*task.trained_pairs, *pairs)} - set(registry.added_languages)
    has_target_signal = adapter_config.decoder_adapter_layers != () or domain or task.signals_target_language
    if not has_target_signal and registry.kind != "pair" and len(targets) > 1:
        raise UserError("without adapters in the decoder or a language token, nothing would tell the target language")
    return registry, names


def _validate_type_flags(config: AdapterConfig) -> None:
    if config.lora_rank and config.adapter_type not in (None, LORA):
        raise UserError(f"--adapter-type {config.adapter_type} does not go with --lora-rank; remove one of them")
    if config.adapter_type == LORA and not config.lora_rank:
        raise UserError("--adapter-type lora needs --lora-rank")
    if config.lora_alpha is not None and not config.lora_rank:
        raise UserError("--lora-alpha needs --lora-rank")
    if config.lora_alpha == 0:
        raise UserError("--lora-alpha must be greater than 0")
    if config.adapter_type:
        require_registered(config.adapter_type)


def check_initial_updates(loaded: LoadedModel, is_resumed: bool) -> None:
    """A peft adapter can start a run only on a model without adapters."""
    if loaded.initial_updates and is_resumed:
        logger.warning("the run in --save-dir continues with its own adapters, so the peft adapter is not applied")
    elif loaded.initial_updates and loaded.task.adapters.entries:
        raise UserError(
            f"the model has adapters for {format_list(loaded.task.adapters.entries):.100}, which the peft adapter was "
            "not trained over; start from its base model"
        )


def add_trainable_adapters(
    model: TranslationModel,
    pairs: Sequence[RoutedPair],
    names: Collection[str],
    config: AdapterConfig,
    initial_updates: Updates | None = None,
) -> None:
    """Add the adapters in `names` to the stacks where `pairs` use them, and freeze all other parameters.

    An adapter that a stack already has keeps its type, its size and its layers. If there are
    `initial_updates`, each new adapter is LoRA with those values.
    """
    existing_parameters = model.named_adapter_parameters(names)
    for pair in pairs:
        for side, stack, route in zip(SIDES, model.get_stacks(pair), pair.adapters, strict=True):
            missing_names = [
                name for name in route if name in names and not any(name in layer.adapters for layer in stack.layers)
            ]
            if initial_updates:
                _add_initialized_adapters(stack, missing_names, initial_updates)
            else:
                _add_identity_adapters(stack, side, missing_names, config)
    if not (parameters := model.named_adapter_parameters(names)):
        raise UserError("there is nothing to train: no layer has an adapter")
    if initial_updates or len(parameters) == len(existing_parameters):
        origin = "the peft directory" if initial_updates else "the checkpoint"
        _require_matching_flags(read_adapter_specs(parameters).values(), config, origin)
    model.requires_grad_(False)
    active_parameters = {parameter for pair in pairs for parameter in model.get_active_parameters(pair)}
    for parameter in active_parameters & set(parameters.values()):
        parameter.requires_grad_(True)
    for pair in pairs:
        if not any(parameter.requires_grad for parameter in model.get_active_parameters(pair)):
            raise UserError(f"{pair} would train nothing, since all of its adapters are frozen; leave it out")


def _add_initialized_adapters(stack: LayerStack, names: Sequence[str], updates: Updates) -> None:
    for name, layer in product(names, stack.layers):
        if lora := create_padded_lora(layer, updates):
            layer.adapters[name] = lora


def _add_identity_adapters(stack: LayerStack, side: str, names: Sequence[str], config: AdapterConfig) -> None:
    requested_indices, layer_count = getattr(config, f"{side}_adapter_layers"), len(stack.layers)
    if (max_index := max(requested_indices or [0])) >= layer_count:
        raise UserError(f"--{side}-adapter-layers has {max_index}, but the last layer is {layer_count - 1}")
    layer_indices = range(layer_count) if requested_indices is None else sorted(set(requested_indices))
    if config.lora_rank:
        spec = AdapterSpec(LORA, config.lora_rank, config.lora_alpha)
    else:
        spec = AdapterSpec(config.adapter_type or BOTTLENECK, config.adapter_latent_size)
    for name in names:
        for layer in (stack.layers[index] for index in layer_indices):
            layer.adapters[name] = adapter = spec.create_adapter(layer)
            if isinstance(adapter, AdapterLayer | LoRA):  # a plug-in's constructor initializes it
                adapter.reset_parameters()


def _require_matching_flags(specs: Collection[AdapterSpec], config: AdapterConfig, origin: str) -> None:
    """If the flags describe no new adapter, refuse an explicit flag whose value none of the trained adapters has."""
    lora_specs = [spec for spec in specs if spec.type_name == LORA]
    stored_values: dict[str, set[object]] = {
        "adapter_type": {spec.type_name for spec in specs},
        "adapter_latent_size": {spec.size for spec in specs if spec.type_name != LORA} or {0},
        "lora_rank": {spec.size for spec in lora_specs} or {0},
        "lora_alpha": {spec.alpha for spec in lora_specs},
    }
    for name, values in stored_values.items():
        value = getattr(config, name)
        if name in config.explicit_names and value is not None and value not in values:
            raise UserError(f"{format_flag(name)} is {value}, but {origin}'s adapters have {format_list(values)}")
