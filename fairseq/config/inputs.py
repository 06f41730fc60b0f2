"""Listing the files that a command's flags name as inputs, which no output may replace."""

import glob
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fairseq.config.flags import format_flag

# Every other flag with a `Path` value names an input.
_OUTPUT_FLAGS = ("output", "log_file", "results_path", "destdir", "save_dir", "tensorboard_logdir")
# Flags that name inputs as strings: paths, which may be joined by ':', and prefixes, which may be joined by ','.
_PATH_FLAGS = (
    *("path", "data", "input", "sys", "system", "replace_unk", "restore_file", "finetune_from_model"),
    *("pretrained", "bert_model_name", "decoder_bert_model_name"),
)
_PREFIX_FLAGS = ("trainpref", "validpref", "testpref", "target_pieces", "corpus")
_LOG_SUFFIXES = (".log", ".out", ".txt")  # after a prefix, these are not languages
_SIBLING_PATTERN = "dict.*.txt"


def list_inputs(flag_values: Mapping[str, Any]) -> Iterator[tuple[str, Path]]:
    """Yield each file or directory that the command may read, after the flag that names it."""
    yield "standard input", Path("/dev/stdin")
    for name, value in flag_values.items():
        if name not in _OUTPUT_FLAGS:
            yield from (
                (format_flag(name), path) for item in _flatten_values(value) for path in _list_paths(name, item)
            )


def _list_paths(name: str, value: object) -> list[Path]:
    paths = [value] if isinstance(value, Path) else []
    if name in _PATH_FLAGS:
        paths += [Path(part) for part in (str(value), *str(value).split(os.pathsep)) if part]
    if name in ("path", "system"):
        paths += [sibling for path in paths for sibling in path.parent.glob(_SIBLING_PATTERN)]
    if name in _PREFIX_FLAGS:
        prefixes = (glob.escape(prefix.strip()) for prefix in str(value).split(","))
        matches = (Path(match) for prefix in prefixes for match in glob.glob(f"{prefix}.*"))
        paths += [path for path in matches if path.suffix not in _LOG_SUFFIXES]
    return paths


def _flatten_values(value: object) -> list[object]:
    return [item for part in value for item in _flatten_values(part)] if isinstance(value, list | tuple) else [value]
