"""Finding the checkpoint in a directory that is named in place of it."""

import os
from pathlib import Path

from fairseq.errors import UserError, format_list

RELEASED_NAME = "model.pt"  # in the archives of upstream's models
_DEFAULT_NAMES = RELEASED_NAME, "checkpoint_best.pt", "checkpoint_last.pt"  # in the order of preference


def locate_checkpoint(location: str) -> str:
    """Return `location`, unless it is a directory of checkpoints. A model in transformers' format stays a directory."""
    directory = Path(location)
    if not location or not directory.is_dir() or (directory / "config.json").is_file():
        return location
    paths = sorted(directory.glob("*.pt"))
    if default_paths := [directory / name for name in _DEFAULT_NAMES if directory / name in paths]:
        return str(default_paths[0])
    if len(paths) > 1:
        raise UserError(
            f"{location} has several checkpoints; name one of {format_list(path.name for path in paths):.300}"
        )
    return str(paths[0]) if paths else location


def locate_checkpoints(locations: str) -> str:
    """`locate_checkpoint` for each member of an ensemble."""
    return os.pathsep.join(map(locate_checkpoint, locations.split(os.pathsep)))


def locate_released_checkpoint(location: str) -> str:
    """For --restore-file. A run's directory does not say whether its best or its last checkpoint is meant."""
    return str(path) if location and (path := Path(location, RELEASED_NAME)).is_file() else location
