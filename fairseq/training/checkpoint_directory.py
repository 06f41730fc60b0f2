"""The checkpoint file names in --save-dir, and their retention."""

import logging
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairseq.checkpoints.checkpoint import save_checkpoint
from fairseq.config.checkpoints import SaveConfig
from fairseq.utils.files import PARTIAL_SUFFIX, write_atomically

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckpointDirectory:
    config: SaveConfig

    def get_path(self, label: str) -> Path:
        return self.config.save_dir / f"checkpoint{label}{self.config.checkpoint_suffix}.pt"

    @property
    def last_path(self) -> Path:
        return self.get_path("_last")

    @property
    def best_path(self) -> Path:
        return self.get_path("_best")

    @property
    def score_sign(self) -> int:
        """The factor that makes a better score the greater one."""
        return 1 if self.config.maximizes else -1

    def contains(self, path: Path) -> bool:
        return self.config.save_dir.resolve() in (path.resolve().parent, path.parent.resolve())

    def find_latest(self) -> Path | None:
        """Return the last checkpoint or, without one, the first of `list_checkpoints`."""
        return self.last_path if self.last_path.exists() else next(iter(self.list_checkpoints()), None)

    def list_checkpoints(self) -> list[Path]:
        """Return the files that a run in this directory could overwrite, newest first."""
        if not self.config.save_dir.is_dir():
            return []
        paths = [path for _, path in self._match_labels(r"_last|_best|\d+|_\d+_\d+")]
        return sorted(paths, key=lambda path: path.stat().st_mtime_ns, reverse=True)

    def get_ranked_path(self, score: float, num_updates: int, ranked_names: list[str]) -> Path | None:
        """Return a path for `score` if it is among the --keep-best-checkpoints best of the files `ranked_names`."""
        keep_count = self.config.keep_best_checkpoints
        if keep_count <= 0:
            return None
        if sum(key >= self.score_sign * score for key, _ in self._list_ranked(ranked_names)) >= keep_count:
            return None
        # `num_updates` is appended as further decimals, so that equal scores have different names.
        return self.get_path(f".best_{self.config.best_checkpoint_metric}_{score:.3f}{num_updates:07d}")

    def select_paths(
        self,
        epoch: int,
        num_updates: int,
        best_paths: list[Path],
        *,
        saves_epoch: bool,
        saves_update: bool,
        is_final: bool,
    ) -> list[Path]:
        """Return the paths to save after an update, in the order that `save` requires."""
        paths = []
        if saves_epoch and not self.config.no_epoch_checkpoints:
            paths.append(self.get_path(str(epoch)))
        if saves_update:
            paths.append(self.get_path(f"_{epoch}_{num_updates}"))
        paths += best_paths
        if (paths or saves_epoch or is_final) and not self.config.no_last_checkpoints:
            paths.append(self.last_path)
        return paths

    def save(self, content: dict[str, Any], paths: list[Path], ranked_names: list[str]) -> None:
        """Write each of `paths` atomically.

        `last_path` must come last: after a crash, the run then resumes from the previous one and rewrites the others.
        """
        with write_atomically(paths[0]) as partial_path:
            save_checkpoint(content, partial_path)
        for path in paths[1:]:
            with write_atomically(path) as partial_path:
                # Not a hard link: another tool that overwrites one file in place would modify both.
                shutil.copyfile(paths[0], partial_path)
        logger.info(f"saved {', '.join(map(str, paths))}")
        self._prune_checkpoints(paths, ranked_names)

    def remove_partial_files(self) -> None:
        for path in self.config.save_dir.glob(f".checkpoint*{PARTIAL_SUFFIX}"):
            path.unlink()

    def _prune_checkpoints(self, saved_paths: list[Path], ranked_names: list[str]) -> None:
        config, update_entries = self.config, self._list_with_keys(r"_\d+_(\d+)", int)
        if (exempt_interval := config.keep_interval_updates_pattern) > 0:
            update_entries = [(number, path) for number, path in update_entries if number % exempt_interval]
        for entries, keep_count in (
            (self._list_with_keys(r"(\d+)", int), config.keep_last_epochs),
            (update_entries, config.keep_interval_updates),
            (self._list_ranked(ranked_names), config.keep_best_checkpoints),
        ):
            if keep_count <= 0:
                continue
            for _, path in sorted(entries)[:-keep_count]:
                if path not in saved_paths:  # after a rollback, the newest files do not have the highest numbers
                    path.unlink()

    def _list_ranked(self, ranked_names: list[str]) -> list[tuple[float, Path]]:
        pattern = rf"\.best_{re.escape(self.config.best_checkpoint_metric)}_(-?\d+\.\d+)"
        entries = self._list_with_keys(pattern, lambda score: self.score_sign * float(score))
        return [(key, path) for key, path in entries if path.name in ranked_names]

    def _list_with_keys(self, label_pattern: str, parse_key: Callable[[str], float]) -> list[tuple[float, Path]]:
        """Return each matching file with its sort key, parsed from the first group of `label_pattern`."""
        return [(parse_key(match[1]), path) for match, path in self._match_labels(label_pattern)]

    def _match_labels(self, label_pattern: str) -> list[tuple[re.Match[str], Path]]:
        pattern = re.compile(rf"checkpoint(?:{label_pattern}){re.escape(self.config.checkpoint_suffix)}\.pt")
        return [(match, path) for path in self.config.save_dir.iterdir() if (match := pattern.fullmatch(path.name))]
