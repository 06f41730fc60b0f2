"""Calling a command's function, with its output and its log on the right streams."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from fairseq.cli.formatting import format_info, format_score
from fairseq.config.commands import CommandConfig
from fairseq.errors import TrainingInterrupted
from fairseq.utils.logs import log_to_stream

# The commands that are built on `fairseq.api`, and so cannot be part of it.
_MODULES = {"adapt": "fairseq.adaptation.adapt", "serve": "fairseq.server.serve"}
_STREAMING_COMMANDS = {"generate", "interactive", "translate", "evaluate"}
# Their standard output holds only the result. The others log there, as upstream's commands do.
_STDERR_LOG_COMMANDS = {"translate", "evaluate", "info", "export"}
_FORMATTERS: dict[str, Callable[[Any], str]] = {"score": format_score, "info": format_info}


def call_api(name: str, config: CommandConfig) -> int:
    """Return the exit status: 0, or 128 plus the signal that stopped training."""
    function = getattr(import_module(_MODULES.get(name, "fairseq.api")), name)
    try:
        with log_to_stream(sys.stderr if name in _STDERR_LOG_COMMANDS else sys.stdout):
            result = function(config, stream=sys.stdout) if name in _STREAMING_COMMANDS else function(config)
    except TrainingInterrupted as interruption:
        return 128 + interruption.signal_number
    if name in _FORMATTERS:
        print(_FORMATTERS[name](result))
    return 0
