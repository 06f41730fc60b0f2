"""Adapter types that a user's module registers. See docs/extending.md."""

import re
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fairseq.errors import UserError, format_list
from fairseq.ops.backend import Hidden

BOTTLENECK, LORA = BUILT_IN_TYPES = "bottleneck", "lora"

_PLUGIN_CLASSES: dict[str, type[nn.Module]] = {}
_PROBE_TOKEN_COUNT = 3


def register_adapter[Class: type[nn.Module]](name: str) -> Callable[[Class], Class]:
    """Return a class decorator that makes a module available as `--adapter-type name`.

    The class has `__init__(width, size)`, and a `forward` from [tokens, width] to [tokens, width].
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name):
        raise UserError('register_adapter takes a name of letters, digits, "_" and "-": @register_adapter("gated")')

    def register_class(module_class: Class) -> Class:
        if name in BUILT_IN_TYPES or name in _PLUGIN_CLASSES:
            raise UserError(f"the adapter type {name} is already registered; choose another name")
        if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
            raise UserError(f"the adapter type {name} must be a subclass of torch.nn.Module")
        _PLUGIN_CLASSES[name] = module_class
        return module_class

    return register_class


def require_registered(type_name: str) -> None:
    if type_name not in (*BUILT_IN_TYPES, *_PLUGIN_CLASSES):
        raise UserError(
            f"the adapter type {type_name} is not registered; name the module that registers it with --user-dir "
            f"(registered types: {format_list([*BUILT_IN_TYPES, *_PLUGIN_CLASSES])})"
        )


class PluginAdapter(nn.Module):
    """Applies a registered module to the residual stream, with torch's own float32 operations on every back end."""

    def __init__(self, type_name: str, width: int, size: int) -> None:
        super().__init__()
        require_registered(type_name)
        try:
            module = _PLUGIN_CLASSES[type_name](width, size)
            problem = _find_state_problem(module) or _find_forward_problem(module, width)
        except Exception as error:
            raise UserError(
                f"the adapter type {type_name} fails with width {width} and size {size}: "
                f"{type(error).__name__}: {error}"
            ) from error
        if problem:
            raise UserError(f"the adapter type {type_name} {problem}")
        self.add_module(f"{type_name}:size={size}", module)  # the tensor names store the type and the size

    def forward(self, x: Hidden) -> Hidden:
        (module,) = self.children()
        # Always a new tensor, even if `module` returns its input. The CPU back end replays a search step only if
        # every tensor in it is a kernel's output, so a replay cannot omit this call.
        stream = module(x.residual).clone(memory_format=torch.contiguous_format)
        return Hidden(stream, stream)


def _find_state_problem(module: nn.Module) -> str | None:
    """Checkpoints and the optimizer's flat buffer hold only trainable float32 parameters."""
    for prefix, submodule in module.named_modules():
        for name, value in (*submodule.named_buffers(recurse=False), *vars(submodule).items()):
            if isinstance(value, Tensor):
                path = f"{prefix}.{name}" if prefix else name
                return f"has the buffer {path}, which checkpoints would not store; make it an nn.Parameter"
    parameters = dict(module.named_parameters())
    for name, parameter in parameters.items():
        if parameter.dtype != torch.float32 or not parameter.requires_grad:
            return f"has the parameter {name}, which must be float32 with requires_grad=True"
        if not parameter.dim() or not parameter.numel():
            return f"has the parameter {name} of shape {list(parameter.shape)}; the smallest supported shape is [1]"
    return None if parameters else "has no parameters to train"


def _find_forward_problem(module: nn.Module, width: int) -> str | None:
    x = torch.linspace(-1, 1, _PROBE_TOKEN_COUNT * width).view(_PROBE_TOKEN_COUNT, width)
    original, random_state = x.clone(), torch.get_rng_state()
    with torch.no_grad():
        output = module(x)
    if not isinstance(output, Tensor):
        return f"must return a tensor from forward, not a {type(output).__name__}"
    if output.shape != x.shape or output.dtype != x.dtype:
        expected, actual = (f"{list(tensor.shape)} {tensor.dtype}" for tensor in (x, output))
        return f"must return its input's shape and dtype, {expected}, not {actual}"
    if not torch.equal(x, original):
        return "modifies its input in place; return a new tensor"
    if not torch.equal(random_state, torch.get_rng_state()):  # the CUDA back end does not seed torch's generator
        return "draws random numbers in forward, which resuming cannot reproduce; use --adapter-dropout"
    return None
