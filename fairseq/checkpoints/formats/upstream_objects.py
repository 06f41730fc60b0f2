"""Stubs for the meter and OmegaConf objects that upstream pickles, and their conversion to plain data."""

import argparse
import re
from typing import Any

_INTERPOLATION = re.compile(r"\$\{(\.*)(\w[\w.]*)\}")
_MISSING_VALUE = "???"


class _ObjectStub:
    """Receives a pickled object's attributes, and has none of its class's code."""


class _MeterStub(_ObjectStub):
    """A logging meter."""


class _ConfigNode(_ObjectStub):
    """An OmegaConf container, which has `_content`, or a value node, which has `_val`."""


def _ignore_type_annotation(*arguments: object) -> None:
    """Replaces the types in OmegaConf's metadata, and the subscription that builds one such as `Dict[str, Any]`."""


_METER_CLASSES = ("AverageMeter", "SumMeter", "TimeMeter", "StopwatchMeter")
_VALUE_NODE_CLASSES = ("AnyNode", "StringNode", "IntegerNode", "FloatNode", "BooleanNode", "BytesNode")
_ANNOTATIONS = "typing.Any typing.Dict typing.List typing.Optional typing.Union _operator.getitem".split()

# By the qualified name in the pickle.
STUB_GLOBALS: dict[str, Any] = {
    **{f"fairseq.{module}.{name}": _MeterStub for module in ("meters", "logging.meters") for name in _METER_CLASSES},
    **{f"omegaconf.nodes.{name}": _ConfigNode for name in _VALUE_NODE_CLASSES},
    "omegaconf.dictconfig.DictConfig": _ConfigNode,
    "omegaconf.listconfig.ListConfig": _ConfigNode,
    "omegaconf.base.Metadata": _ObjectStub,
    "omegaconf.base.ContainerMetadata": _ObjectStub,
    **dict.fromkeys(_ANNOTATIONS, _ignore_type_annotation),
}


def replace_stubs(value: Any) -> Any:
    """Return `value` with configs as dicts, lists and scalars, and each meter as a dict of its attributes.

    Dicts, lists and namespaces are updated in place.
    """
    if isinstance(value, _ConfigNode):
        return _convert_config_node(value)
    if isinstance(value, _MeterStub):
        return replace_stubs(vars(value))
    if isinstance(value, argparse.Namespace):
        replace_stubs(vars(value))
    elif isinstance(value, dict):
        for key, item in value.items():
            value[key] = replace_stubs(item)
    elif isinstance(value, list):
        value[:] = map(replace_stubs, value)
    elif type(value) is tuple:
        return tuple(map(replace_stubs, value))
    return value


def _get_payload(node: Any) -> Any:
    attributes = vars(node)
    return attributes["_content"] if "_content" in attributes else attributes["_val"]


def _convert_config_node(node: _ConfigNode) -> Any:
    payload = _get_payload(_resolve_interpolation(node))
    if isinstance(payload, str) and payload == _MISSING_VALUE:
        return None
    # The container's own children must stay nodes, since a later interpolation may refer to them.
    return replace_stubs(payload.copy() if isinstance(payload, dict | list) else payload)


def _resolve_interpolation(node: Any) -> Any:
    """Return the node that a value such as `${model.encoder.embed_dim}` or `${.embed_dim}` refers to.

    Any other node is returned unchanged, as is one whose reference has no target.
    """
    payload = _get_payload(node)
    if not isinstance(payload, str) or not (match := _INTERPOLATION.fullmatch(payload)):
        return node
    dots, key_path = match.groups()
    target = _get_ancestor(node, len(dots) or None)
    for key in key_path.split("."):
        children = _get_payload(target)
        if not isinstance(children, dict) or key not in children:
            return node
        target = _resolve_interpolation(children[key])
    return target


def _get_ancestor(node: Any, level_count: int | None) -> Any:
    """Return the ancestor `level_count` levels above `node`, or the root if `level_count` is None."""
    if level_count == 0 or node._parent is None:
        return node
    return _get_ancestor(node._parent, level_count and level_count - 1)
