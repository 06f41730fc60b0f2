"""Converting dataclasses to and from the plain records in checkpoints, adapter files and manifests.

Each stored field names its key, as in `length: Annotated[int, Key("length")]`. Keys are part of a file format and never
change, so a field can be renamed without breaking stored files.
"""

from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints


@dataclass(frozen=True)
class Key:
    name: str


@cache
def _get_schema(stored_type: type) -> dict[str, tuple[str, Any]]:
    """Return the field name and the field type for each key. Every field must be annotated with a `Key`."""
    schema = {}
    for field_name, annotation in get_type_hints(stored_type, include_extras=True).items():
        field_type, key = get_args(annotation)
        schema[key.name] = field_name, field_type
    return schema


def to_record(value: Any) -> Any:
    """Return a deep copy of `value` in which each dataclass is a dictionary."""
    if is_dataclass(value):
        return {key: to_record(getattr(value, name)) for key, (name, _) in _get_schema(value.__class__).items()}
    if isinstance(value, dict):
        return {key: to_record(item) for key, item in value.items()}
    return list(value) if isinstance(value, list) else value


def from_record[Stored](stored_type: type[Stored], record: Mapping[str, Any]) -> Stored:
    """Invert `to_record`. An absent key leaves its field at the default, and an unknown one raises KeyError."""
    schema = _get_schema(stored_type)  # type: ignore[arg-type]
    return stored_type(**{schema[key][0]: _decode_value(schema[key][1], value) for key, value in record.items()})


def _decode_value(value_type: Any, value: Any) -> Any:
    container, item_types = get_origin(value_type), get_args(value_type)
    if value is None:
        return None
    if container is UnionType:
        return _decode_value(item_types[0], value)
    if is_dataclass(value_type):
        return from_record(value_type, value)  # type: ignore[arg-type]
    if container is dict:
        return {key: _decode_value(item_types[1], item) for key, item in value.items()}
    return container(value) if container in (list, tuple) else value  # JSON stores a tuple as a list
