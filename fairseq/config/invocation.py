"""What every function that implements a command does before and after its work."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TextIO

from fairseq.config.command import Command
from fairseq.config.commands import CommandConfig
from fairseq.config.inputs import list_inputs
from fairseq.config.output import LoggingConfig, OverwriteConfig
from fairseq.errors import UserError, get_user_message
from fairseq.utils.logs import log_to_file
from fairseq.utils.overwrite import OverwritePolicy, apply_overwrite_policy, require_text_output

type Location = str | os.PathLike[str]
type Locations = Location | Sequence[Location]


@contextmanager
def enter_command[Config: CommandConfig](
    command: Command[Config],
    argument: Locations | Config | None,
    flags: Mapping[str, Any],
    stream: TextIO | None = None,
) -> Iterator[Config]:
    """Build the config, protect its inputs, open its log file, and raise I/O and memory errors as `UserError`."""
    if stream is not None and not hasattr(stream, "write"):
        raise UserError(f"stream must be a file that is open for writing text, not {stream!r:.60}")
    try:
        config = _create_config(command, argument, flags)
        values = config.flag_values
        policy = OverwritePolicy(partial(list_inputs, values), OverwriteConfig.from_values(values).overwrite)
        with apply_overwrite_policy(policy):
            if log_file := LoggingConfig.from_values(values).log_file:
                require_text_output(log_file)
                if (output := values.get("output")) and output.resolve() == log_file.resolve():
                    raise UserError(f"--log-file and --output both name {output}; choose another name for one of them")
            with log_to_file(log_file):
                yield config
    except (UserError, BrokenPipeError):
        raise
    except Exception as error:
        if (message := get_user_message(error)) is None:
            raise
        raise UserError(message) from error


def _create_config[Config: CommandConfig](
    command: Command[Config], argument: Locations | Config | None, flags: Mapping[str, Any]
) -> Config:
    if isinstance(argument, command.config_type) and not flags:
        return argument
    if argument is None:
        return command.convert_keywords(flags)
    if command.positional_name is None:
        raise UserError(f"{command.name} takes only keywords, not the argument {argument!r:.60}")
    return command.convert_keywords({**flags, command.positional_name: argument})
