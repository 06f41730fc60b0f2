"""Converting the Python API's keyword arguments to the values of flags."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field
from numbers import Real
from typing import Any, get_args, get_origin

from fairseq.config.adapters import parse_layer_indices
from fairseq.config.flags import (
    ConfigSection,
    FlagDeclaration,
    get_converter,
    get_flag_fields,
    parse_floats,
    parse_integers,
    parse_json_object,
)
from fairseq.config.lang_pair import LangPair
from fairseq.errors import UserError, format_list


def convert_keywords(keywords: Mapping[str, Any], sections: Sequence[type[ConfigSection]]) -> dict[str, Any]:
    """A value may be a string, as on a command line. None means that the flag is not given."""
    flag_fields = get_flag_fields(*sections)
    if unknown_names := [name for name in keywords if name not in flag_fields]:
        raise UserError(f"there is no option {format_list(unknown_names)}; choose from {format_list(flag_fields)}")
    values = {name: _convert_keyword(flag_fields[name], value) for name, value in keywords.items() if value is not None}
    return {name: value for name, value in values.items() if value is not None}


def _convert_keyword(flag_field: Field[Any], value: Any) -> Any:
    declaration, convert = flag_field.metadata["flag"], get_converter(flag_field)
    if flag_field.type is bool:
        if value not in (True, False):
            raise UserError(f"{flag_field.name} must be True or False, not {value!r:.60}")
        return bool(value)
    if isinstance(value, bool) and declaration.bare is not None:
        return convert(declaration.bare) if value else None
    if isinstance(value, Mapping):
        value = _convert_mapping(declaration, convert, value)
    try:
        if declaration.many and declaration.repeats:
            return tuple(_format_items(flag_field, occurrence) for occurrence in _to_list(value))
        texts = _format_items(flag_field, value)
        if declaration.many or declaration.repeats:
            return tuple(map(convert, texts))
        return convert((declaration.separator or ",").join(texts))
    except UserError:
        raise
    except ValueError as error:
        raise UserError(f"{flag_field.name} cannot be {value!r:.60}: {error}") from None


def _convert_mapping(declaration: FlagDeclaration, convert: Callable[[str], Any], mapping: Mapping[str, Any]) -> Any:
    """Return the list or the JSON string that a command line has in place of a dictionary."""
    if convert is parse_json_object:
        return json.dumps(mapping, default=str)
    if declaration.repeats:  # --system NAME FILE...
        return [[name, *_to_list(value)] for name, value in mapping.items()]
    return [f"{name}={','.join(map(str, _to_list(value)))}" for name, value in mapping.items()]


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _format_items(flag_field: Field[Any], value: Any) -> list[str]:
    """Return the items of `value` as they would be typed on a command line."""
    convert = get_converter(flag_field)
    value_types = map(get_origin, (flag_field.type, *get_args(flag_field.type)))  # also the X of `X | None`
    is_list = tuple in value_types or flag_field.metadata["flag"].separator
    is_numeric = convert in (int, float, parse_integers, parse_floats, parse_layer_indices)
    texts = []
    for item in _to_list(value) if is_list else [value]:
        if isinstance(item, LangPair):
            texts.append(f"{item.source}:{item.target}")  # a code may contain a hyphen
        elif isinstance(item, str | os.PathLike):
            texts.append(os.fspath(item))
        elif is_numeric and isinstance(item, Real) and not isinstance(item, bool):
            texts.append(str(item))
        else:
            expected_type = {"int": "an integer", "float": "a number"}.get(convert.__name__, "a string")
            if is_list:
                expected_type = f"{'a number' if is_numeric else expected_type} or a list"
            raise UserError(f"{flag_field.name} must be {expected_type}, not {value!r:.60}")
    return texts
