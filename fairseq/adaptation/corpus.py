"""Cleaning and splitting the corpus with `api.preprocess`."""

import hashlib
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fairseq import api
from fairseq.adaptation.output_directory import compute_checksum
from fairseq.config.adaptation import AdaptConfig
from fairseq.config.lang_pair import LangPair
from fairseq.data.data_bin import TEXT_SUFFIX, read_stored_text
from fairseq.errors import UserError, format_list
from fairseq.results import CorpusSummary, PreprocessResult

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedCorpus:
    data_bin: Path
    rejected_path: Path  # outside `data_bin`
    summary: CorpusSummary
    checksum: str  # of the splits, so it does not depend on the corpus's format or metadata
    test_sources: list[str]
    test_references: list[str]

    @property
    def pair(self) -> LangPair:
        """The direction in the model's language codes."""
        return LangPair(self.summary.source_lang, self.summary.target_lang)

    def require_held_out_sets(self) -> None:
        sizes = self.summary.split_sizes
        if not all(sizes.values()):
            raise UserError(
                f"--corpus has only {sum(sizes.values()):,} usable pairs, which leaves the validation or the test set "
                "empty; add more pairs, or raise --hold-out"
            )


@contextmanager
def prepare_corpus(
    config: AdaptConfig, model: str, scratch_directory: Path, previous_data_bin: Path | None
) -> Iterator[PreparedCorpus]:
    """Yield the corpus in `scratch_directory`, which is deleted on exit.

    The held-out sentences of `previous_data_bin` stay held out, even if a large corpus was reordered.
    """
    shutil.rmtree(scratch_directory, ignore_errors=True)  # the files of a killed process
    (data_bin := scratch_directory / "data-bin").mkdir(parents=True)
    try:
        if previous_data_bin:
            _copy_held_out_text(previous_data_bin, data_bin)
        logger.info(f"cleaning {format_list(config.corpus.corpus)}")
        flags = config.corpus.get_non_default_values() | config.languages.get_non_default_values()
        corpus = _read_result(api.preprocess(pretrained=model, destdir=data_bin, **flags), scratch_directory)
        _log_summary(corpus.summary)
        yield corpus
    finally:
        shutil.rmtree(scratch_directory)


def _copy_held_out_text(source: Path, destination: Path) -> None:
    for split in ("valid", "test"):
        for path in source.glob(f"{split}.*{TEXT_SUFFIX}"):
            shutil.copy(path, destination)


def _read_result(result: PreprocessResult, scratch_directory: Path) -> PreparedCorpus:
    summary, digest = result.corpus, hashlib.sha256()
    assert summary
    for name in sorted(result.file_names):
        for suffix in (".bin", ".idx") if name.startswith("train.") else (TEXT_SUFFIX,):
            digest.update(compute_checksum(result.directory / f"{name}{suffix}").encode())
    test_paths = summary.held_out_paths.get("test")
    sources, references = map(read_stored_text, test_paths) if test_paths else ([], [])
    rejected_path = summary.rejected_path.rename(scratch_directory / summary.rejected_path.name)
    return PreparedCorpus(result.directory, rejected_path, summary, digest.hexdigest(), sources, references)


def _log_summary(summary: CorpusSummary) -> None:
    sizes = summary.split_sizes
    rejections = format_list(f"{count:,} {reason}" for reason, count in summary.rejection_counts.items() if count)
    logger.info(
        f"{sizes['train']:,} pairs for training, {sizes['valid']:,} for validation and {sizes['test']:,} for testing; "
        f"dropped: {rejections}"
    )
