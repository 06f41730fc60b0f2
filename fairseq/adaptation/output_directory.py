"""The files in --output, and the rules for replacing a finished adapter."""

import hashlib
import logging
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairseq.adaptation.record import AdaptationRecord
from fairseq.config.flags import format_flag
from fairseq.errors import UserError
from fairseq.utils.files import PARTIAL_SUFFIX, write_atomically
from fairseq.utils.overwrite import require_not_input

logger = logging.getLogger(__name__)

_MIN_RETAINED_FRACTION = 0.5  # of the previous test sources, in a new version of the same corpus


@dataclass(frozen=True)
class OutputDirectory:
    path: Path

    @property
    def adapter_path(self) -> Path:
        return self.path / "adapter.safetensors"

    @property
    def report_path(self) -> Path:
        return self.path / "report.html"

    @property
    def rejected_path(self) -> Path:
        return self.path / "rejected.tsv"

    @property
    def record_path(self) -> Path:
        """Written last, so it marks a finished run."""
        return self.path / "adaptation.json"

    @property
    def result_paths(self) -> list[Path]:
        return [self.adapter_path, self.report_path, self.rejected_path, self.record_path]

    @property
    def work_directory(self) -> Path:
        return self.path / "adaptation-work"

    def get_run_directory(self, run_id: str) -> Path:
        """The directory of a run's data-bin and checkpoints. It is created only after `require_replaceable`."""
        return self.work_directory / run_id

    def get_data_bin(self, run_id: str) -> Path:
        return self.get_run_directory(run_id) / "data-bin"

    def require_separate_inputs(self, inputs: Sequence[Path]) -> None:
        for path in self.result_paths:
            require_not_input(path, inputs)
        for path in inputs:
            if path.resolve().is_relative_to(self.work_directory.resolve()):
                raise UserError(f"{path} is in {self.work_directory}, whose files this command deletes; move it")

    def load_record(self) -> AdaptationRecord | None:
        return AdaptationRecord.load(self.record_path) if self.record_path.exists() else None

    def has_adapter_of(self, record: AdaptationRecord) -> bool:
        return self.adapter_path.is_file() and compute_checksum(self.adapter_path) == record.adapter_checksum

    def require_replaceable(
        self, record: AdaptationRecord | None, run_id: str, settings: Mapping[str, Any], test_sources: Sequence[str]
    ) -> None:
        """Without --overwrite, a new run may replace only the results of the same command on an updated corpus."""
        is_recorded_run = record is not None and record.run_id == run_id
        if self.get_run_directory(run_id).exists() and not is_recorded_run:
            return  # an earlier launch of this run passed the check
        if record and self.has_adapter_of(record):
            if not (difference := _describe_difference(record, settings, test_sources)):
                return
            problem = f"{self.adapter_path} was trained {difference}"
        else:
            candidates = [self.adapter_path] if record else self.result_paths
            if not (existing_path := next(filter(Path.exists, candidates), None)):
                return
            problem = f"{existing_path} exists, and is not the result of a run in this directory"
        raise UserError(f"{problem}; choose another --output, or add --overwrite to replace it")

    def install_adapter(self, new_adapter: Path) -> None:
        """Copy `new_adapter` to `adapter_path`, after archiving a different adapter with its report."""
        if self.adapter_path.is_file() and compute_checksum(self.adapter_path) != compute_checksum(new_adapter):
            timestamp = time.strftime("%Y-%m-%d", time.localtime(self.adapter_path.stat().st_mtime))
            archive = self.path / "previous" / f"{timestamp}-{compute_checksum(self.adapter_path)[:8]}"
            for path in filter(Path.is_file, self.result_paths):
                copy_file(path, archive / path.name)
            logger.info(f"the previous adapter and its report are in {archive}")
        copy_file(new_adapter, self.adapter_path)

    def remove_stale_files(self, run_id: str) -> None:
        """Delete the directories of other runs, and the temporary files of killed processes."""
        for path in self.work_directory.glob("*"):
            if path.is_dir() and path.name != run_id:
                shutil.rmtree(path)
        for result_path in self.result_paths:
            for path in self.path.glob(f".{result_path.name}.*{PARTIAL_SUFFIX}"):
                path.unlink()


def compute_checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def copy_file(source: Path, destination: Path) -> None:
    with write_atomically(destination) as temporary_path:
        shutil.copyfile(source, temporary_path)


def _describe_difference(
    record: AdaptationRecord, settings: Mapping[str, Any], test_sources: Sequence[str]
) -> str | None:
    """Return None if only the corpus has changed, and the test set shows that it is a version of the same one."""
    for name, value in settings.items():
        if (previous_value := record.settings.get(name)) == value:
            continue
        if name == "model_fingerprint":
            return f"on other weights than those that {settings['model']} has now"
        if previous_value is None:
            return f"without {format_flag(name)}"
        return f"with {format_flag(name)} {previous_value}" + ("" if value is None else f", not {value}")
    previous_sources = set(record.sources)
    if len(previous_sources.intersection(test_sources)) < _MIN_RETAINED_FRACTION * len(previous_sources):
        return f"on another corpus ({', '.join(record.corpus_names)}, as it was then), or another split of it"
    return None
