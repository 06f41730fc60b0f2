"""Parsing a command line into a command's config, with a parser that is built from the config's sections."""

import argparse
import textwrap
from collections.abc import Sequence
from dataclasses import Field
from functools import reduce
from typing import Any, NoReturn

from fairseq.config.command import Command
from fairseq.config.commands import CommandConfig
from fairseq.config.flags import (
    ConfigSection,
    format_flag,
    get_converter,
    get_flag_fields,
    parse_floats,
    parse_integers,
    raise_problems,
)
from fairseq.config.upstream_flags import explain_refusals, find_enabled_features, get_ignored_flags
from fairseq.errors import UserError, format_list

_POSITIONAL = "positional"


def parse_arguments[Config: CommandConfig](command: Command[Config], arguments: Sequence[str]) -> Config:
    """Raises one UserError that names every problem in `arguments`."""
    parser, flag_fields = create_parser(command, "--help-all" in arguments), get_flag_fields(*command.sections)
    known_names = list(parser._option_string_actions)
    arguments, unknown_names = _remove_unknown_flags(arguments, known_names)
    namespace, extra_arguments = parser.parse_known_args(arguments)
    texts = vars(namespace)
    problems = [f"unrecognized arguments: {' '.join(extra_arguments)}"] if extra_arguments else []
    if command.positional_name and _POSITIONAL in texts:
        text = texts.pop(_POSITIONAL)
        if (flag_text := texts.setdefault(command.positional_name, [text])[-1]) != text:
            problems.append(f"give either the argument {text} or {format_flag(command.positional_name)} {flag_text}")
    problems += find_enabled_features(texts)
    occurrences = {}
    for name in filter(flag_fields.__contains__, texts):
        try:
            occurrences[name] = [_convert_text(flag_fields[name], text) for text in texts[name]]
        except UserError as error:
            problems.append(f"argument {format_flag(name)}: {error}")
    values = {name: _merge_occurrences(flag_fields[name], items) for name, items in occurrences.items()}
    problems += command.find_problems(values, {name: items[0] for name, items in occurrences.items()})
    raise_problems([*problems, *explain_refusals(unknown_names, known_names)])
    return command.config_type.from_values(values)


def create_parser(command: Command[Any], explains_all: bool = False) -> argparse.ArgumentParser:
    summaries = [_format_section(section, command.effective_flags) for section in command.other_sections]
    epilog = "\n".join(["More flags, which --help-all explains:", *filter(None, summaries)])
    positional = f" [{command.positional_name}]" if command.positional_name else ""
    parser = _Parser(
        command.name,
        usage=f"{command.name}{positional} [flags]",
        description=textwrap.fill(command.description, 100),
        epilog=epilog if summaries and not explains_all else None,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        formatter_class=_Formatter,
    )
    parser.add_argument("--help-all", action="help", help=argparse.SUPPRESS)
    for section in command.sections:
        group = parser.add_argument_group(section.__doc__)
        is_shown = section in command.main_sections or (explains_all and section in command.other_sections)
        for name, flag_field in get_flag_fields(section).items():
            _add_flag(group, flag_field, is_shown and name in command.effective_flags, name == command.positional_name)
    for name, settings in get_ignored_flags():
        if name not in parser._option_string_actions:
            parser.add_argument(name, dest=name, help=argparse.SUPPRESS, **settings)
    return parser


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=40, width=120)

    def _format_action_invocation(self, action: argparse.Action) -> str:
        """Omit aliases longer than one letter, which exist for old scripts."""
        names = [name for name in action.option_strings if len(name) == 2 or name == format_flag(action.dest)]
        value = "" if action.nargs == 0 else self._format_args(action, action.dest)
        return f"{', '.join(sorted(names, key=len))} {value}".strip()


def _format_section(section: type[ConfigSection], effective_flags: set[str]) -> str:
    title = (section.__doc__ or "").partition(" (")[0]
    flag_names = [format_flag(name) for name in get_flag_fields(section) if name in effective_flags]
    text = f"{title}: {' '.join(flag_names)}" if flag_names else ""
    return textwrap.fill(text, 120, initial_indent="  ", subsequent_indent="      ", break_on_hyphens=False)


def _add_flag(group: Any, flag_field: Field[Any], is_shown: bool, is_positional: bool) -> None:
    declaration, default = flag_field.metadata["flag"], flag_field.default
    text = declaration.help
    if len(declaration.choices or ()) > 1:
        text += f" [{format_list(dict.fromkeys(choice.strip() for choice in declaration.choices))}]"
    if default and default != -1:
        text += f" (default: {','.join(map(str, default)) if isinstance(default, tuple) else default})"
    settings: dict[str, Any] = {"help": text if is_shown else argparse.SUPPRESS}
    if is_positional:  # and as a flag too
        group.add_argument(_POSITIONAL, metavar=flag_field.name, nargs="?", **settings)
        settings["help"] = argparse.SUPPRESS
    if flag_field.type is bool:
        settings |= {"action": "append_const", "const": ""}
    else:
        settings |= {"action": "append", "metavar": _METAVARS.get(get_converter(flag_field).__name__, "TEXT")}
        settings |= {"nargs": "+"} if declaration.many else {}
        settings |= {} if declaration.bare is None else {"nargs": "?", "const": declaration.bare}
    group.add_argument(format_flag(flag_field.name), *declaration.aliases, **settings)


_METAVARS = {
    "int": "N",
    "parse_integers": "N",
    "float": "X",
    "parse_floats": "X",
    "Path": "PATH",
    "validate_language": "LANG",
}
_METAVARS |= {"parse_layer_indices": "N", "validate_name": "NAME"}


def _remove_unknown_flags(arguments: Sequence[str], known_names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return `arguments` without the unknown long flags and their values, and the names of those flags."""
    remaining_arguments, unknown_names, is_skipping = [], [], False
    for argument in arguments:
        if (name := argument.partition("=")[0]) in known_names:
            is_skipping = False
        elif name.startswith("--") and " " not in name:
            is_skipping = True
            unknown_names.append(name)
        if not is_skipping:
            remaining_arguments.append(argument)
    return remaining_arguments, list(dict.fromkeys(unknown_names))


def _convert_text(flag_field: Field[Any], text: str | list[str]) -> Any:
    """Return the value of one occurrence of a flag. `text` is a list if the flag takes several arguments."""
    if isinstance(text, list):
        return [_convert_text(flag_field, item) for item in text]
    try:
        return flag_field.type is bool or get_converter(flag_field)(text)
    except UserError:
        raise
    except ValueError:
        raise UserError(f"cannot read the value {text!r}") from None


def _merge_occurrences(flag_field: Field[Any], values: list[Any]) -> Any:
    """Lists accumulate. For a scalar, or numbers whose positions have meanings, the last occurrence overrides."""
    declaration = flag_field.metadata["flag"]
    if declaration.repeats:
        return tuple(values)
    if declaration.many:
        return tuple(item for value in values for item in value)
    if declaration.separator == ",":
        return ",".join(reduce(_merge_lists, (tuple(value.split(",")) for value in values)))
    if isinstance(values[-1], tuple) and declaration.parse not in (parse_floats, parse_integers):
        return reduce(_merge_lists, values)
    return values[-1]


def _merge_lists(earlier: tuple[Any, ...], later: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return their union. If `later` has no new item it would have no effect, so it replaces `earlier` instead."""
    if all(item in earlier for item in later):
        return later
    return *(item for item in earlier if item not in later), *later
