"""Running a command: parse its arguments, dispatch it, and turn errors into short messages."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace

from fairseq.cli.parsing import create_parser, parse_arguments
from fairseq.config.command_table import COMMANDS
from fairseq.errors import get_user_message
from fairseq.utils.signals import handle_signals

_ADAPTERS_ACTIONS = ("info", "export")
PROGRAM_NAMES = (*(name for name in COMMANDS if name not in _ADAPTERS_ACTIONS), "adapters")


def run_program(name: str, arguments: Sequence[str] | None = None) -> int:
    """Run `fairseq-NAME`, and return its exit status. Without `arguments`, it is the whole process."""
    if arguments is None:
        arguments = sys.argv[1:]
        # Garbage collection over torch's and Numba's objects, during imports and at exit, takes a second in total.
        gc.set_threshold(100_000)
        atexit.register(_skip_final_collection)
    if name != "adapters":
        return _run_command(name, arguments)
    action, *arguments = arguments or [""]
    if action in _ADAPTERS_ACTIONS:
        return _run_command(action, arguments)
    if action in ("-h", "--help"):
        print(*(create_parser(COMMANDS[action]).format_help() for action in _ADAPTERS_ACTIONS), sep="\n")
        return 0
    print("fairseq-adapters: error: the first argument must be info or export; see --help", file=sys.stderr)
    return 1


# setup.py installs each attribute as a console script.
ENTRY_POINTS = SimpleNamespace(**{name: partial(run_program, name) for name in PROGRAM_NAMES})


def _run_command(name: str, arguments: Sequence[str]) -> int:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    try:
        config = parse_arguments(COMMANDS[name], arguments)
        from fairseq.cli.dispatch import call_api  # after parsing, so that --help imports as little as possible

        # SIGTERM exits through the clean-up code, so that no partial file remains.
        with handle_signals([signal.SIGTERM], lambda number, _: sys.exit(128 + number)):
            exit_status = call_api(name, config)
        sys.stdout.flush()
        return exit_status
    except BrokenPipeError:  # the reader closed the pipe, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if (message := get_user_message(error)) is None:
            raise
        print(f"{COMMANDS[name].name}: error: {message}", file=sys.stderr)
        return 1


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # whose bindings print each uncollected object as a leak
        gc.freeze()
