"""The exceptions that users see, and helpers for their messages."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any

SCOPE = (
    "fairseq-adapters translates text with Transformers: speech, language modelling, RNN and convolutional models, "
    "TPUs, Hydra and TorchScript are not among its goals"
)


class UserError(ValueError):
    """Bad input or a bad request. Commands print only the message, without a traceback."""


class TrainingInterrupted(KeyboardInterrupt):
    """A signal stopped training, after any checkpoint was saved. The same call continues the run."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def format_list(items: Iterable[object]) -> str:
    return ", ".join(map(str, items)) or "none"


def import_optional_library(name: str, extra: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError:
        raise UserError(
            f"this needs {name}: install our package with its extra, as in pip install '.[{extra}]'"
        ) from None


def is_out_of_memory(error: Exception) -> bool:
    """Match by name and message: this module must not import torch, which raises several types for it."""
    phrases = "can't allocate memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED"
    return type(error).__name__.endswith("MemoryError") or any(phrase in str(error) for phrase in phrases)


def get_user_message(error: Exception) -> str | None:
    """Return the message for an error that a user can fix, or None for a bug, which keeps its traceback."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, UserError | OSError):
        return str(error)
    return f"out of memory: {str(error)[:100].partition('\n')[0]}" if is_out_of_memory(error) else None
