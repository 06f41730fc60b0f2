"""Declaring a flag once, as a field of a typed dataclass, for the commands and the Python API alike."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from functools import cache
from typing import Any, ClassVar, Self, get_args

from fairseq.errors import SCOPE, UserError, format_list


@dataclass(frozen=True)
class FlagDeclaration:
    help: str
    aliases: Sequence[str] = ()
    choices: Sequence[str] | None = None
    parse: Callable[[str], Any] | None = None  # by default, the field's annotation converts the text
    bare: str | None = None  # the value when the flag is given without an argument
    at_least: float = -math.inf
    at_most: float = math.inf
    positional: bool = False
    many: bool = False  # it takes any number of values
    repeats: bool = False  # its value has one item for each occurrence
    separator: str | None = None  # if its value is a string that holds a list


def flag(default: Any, help: str, **details: Any) -> Any:
    """A dataclass field that is also a flag. `details` are the fields of `FlagDeclaration`."""
    return field(default=default, metadata={"flag": FlagDeclaration(help, **details)})


def get_converter(flag_field: Field[Any]) -> Callable[[str], Any]:
    """Return the function that parses a flag's text into its value."""
    value_type: Any = (get_args(flag_field.type) or [flag_field.type])[0]  # the X of `X | None`
    return flag_field.metadata["flag"].parse or value_type


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class ConfigSection:
    """A group of flags. The first line of a subclass's docstring is its heading in --help."""

    # Whether some defaults come from the model. Such a section is validated by `with_defaults`, not by `from_values`.
    is_model_dependent: ClassVar[bool] = False

    # The flags that the user gave, which override the values of a preset or a checkpoint.
    explicit_names: frozenset[str] = field(default=frozenset(), kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        raise_problems(list(self.find_problems(vars(self))))

    @classmethod
    def from_values(cls, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Self:
        """Build the section from its flags in `values`, and then in `defaults`. Both may also hold other flags."""
        names, merged = get_flag_fields(cls).keys(), {**(defaults or {}), **values}
        section = cls(**{name: merged[name] for name in names & merged}, explicit_names=frozenset(names & values))
        if not cls.is_model_dependent:
            section.validate()
        return section

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Return a validated copy in which `defaults` supplies the flags that are not explicit."""
        section = self.from_values(self.get_explicit_values(), defaults)
        section.validate()
        return section

    def validate(self) -> None:
        """Raise UserError if values of this section contradict one another."""

    def get_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in get_flag_fields(type(self))}

    def get_explicit_values(self) -> dict[str, Any]:
        return {name: value for name, value in self.get_values().items() if name in self.explicit_names}

    def get_non_default_values(self) -> dict[str, Any]:
        return {name: value for name, value in self.get_values().items() if value != getattr(type(self), name)}

    @classmethod
    def find_problems(cls, values: Mapping[str, Any]) -> Iterator[str]:
        """Yield a message for each value that is outside its flag's choices or range."""
        for name, flag_field in get_flag_fields(cls).items():
            declaration, value = flag_field.metadata["flag"], values.get(name)
            if value is not None and declaration.choices and value not in declaration.choices:
                choices = format_list(declaration.choices) if len(declaration.choices) <= 15 else "those in --help-all"
                scope = f". {SCOPE}" if name in ("arch", "task") else ""
                yield f"{format_flag(name)} {value} is not supported; choose from {choices}{scope}"
            for number in value if isinstance(value, tuple) else (value,):
                if isinstance(number, int | float) and (problem := _find_range_problem(number, declaration)):
                    yield f"{format_flag(name)} {problem}"


@dataclass(frozen=True)
class ConfigGroup:
    """A config whose fields are sections or other groups."""

    @classmethod
    def list_sections(cls) -> list[type[ConfigSection]]:
        sections: list[type[ConfigSection]] = []
        for part_type in cls._get_part_types().values():
            sections += part_type.list_sections() if issubclass(part_type, ConfigGroup) else [part_type]
        return sections

    @classmethod
    def from_values(cls, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Self:
        return cls(**cls._create_parts(values, defaults))

    @classmethod
    def _create_parts(cls, values: Mapping[str, Any], defaults: Mapping[str, Any] | None) -> dict[str, Any]:
        return {name: part_type.from_values(values, defaults) for name, part_type in cls._get_part_types().items()}

    @classmethod
    def _get_part_types(cls) -> dict[str, Any]:
        return {part.name: part.type for part in fields(cls) if isinstance(part.type, type)}


def get_flag_fields(*sections: type[ConfigSection]) -> Mapping[str, Field[Any]]:
    """Return the dataclass field of each flag in `sections`, by its name."""
    return _collect_flag_fields(sections)  # type: ignore[arg-type]  # a dataclass's type is hashable


@cache
def _collect_flag_fields(sections: tuple[Any, ...]) -> Mapping[str, Field[Any]]:
    return {item.name: item for section in sections for item in fields(section) if "flag" in item.metadata}


def _find_range_problem(number: float, declaration: FlagDeclaration) -> str | None:
    if isinstance(number, int) and number.bit_length() > 63:
        return "is too large: it must fit a 64-bit integer"
    if not math.isfinite(number):
        return f"must be a finite number, not {number}"
    if number < declaration.at_least:
        return f"must be at least {declaration.at_least}, not {number}"
    return f"must be at most {declaration.at_most}, not {number}" if number > declaration.at_most else None


def raise_problems(problems: Sequence[str]) -> None:
    """Raise one UserError with all the messages in `problems`, if there are any."""
    if problems:
        raise UserError(". ".join(dict.fromkeys(problems)))


def refuse_flags(names: Iterable[str], reason: str) -> None:
    """Raise UserError for the flags in `names`, if there are any. `reason` follows each flag's name."""
    raise_problems([f"{format_flag(name)} {reason}" for name in sorted(names)])


def require_same(explicit_values: Mapping[str, Any], stored: ConfigSection, checkpoint_name: object) -> None:
    """Refuse an explicit value that differs from the one that defines a trained model."""
    for name, value in explicit_values.items():
        if value != getattr(stored, name):
            raise UserError(
                f"{format_flag(name)} is {value}, but {checkpoint_name} was trained with {getattr(stored, name)}; "
                "omit the flag to use the checkpoint's value"
            )


def parse_floats(text: str) -> tuple[float, ...]:
    """`0.9,0.98`, `(0.9, 0.98)` or `[0.9, 0.98]`."""
    return tuple(float(part) for part in text.strip("()[] ").split(","))


def parse_integers(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.strip("()[] ").split(","))


def parse_names(text: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.split(",") if part.strip())


def parse_json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value
