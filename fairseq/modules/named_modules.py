"""A ModuleDict for language codes."""

from torch import nn


class NamedModules(nn.ModuleDict):
    """A ModuleDict that takes any language code. torch's rejects names of its methods, such as `to`."""

    def __setitem__(self, name: str, module: nn.Module) -> None:
        self._modules[name] = module
