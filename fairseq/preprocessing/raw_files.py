"""Finding and validating the input files of fairseq-preprocess."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fairseq.config.flags import parse_names
from fairseq.config.lang_pair import LangPair
from fairseq.config.preprocessing import CorpusFilesConfig
from fairseq.errors import UserError
from fairseq.utils.text_files import COMPRESSED_SUFFIXES, read_lines, require_aligned

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextFile:
    path: Path
    split: str  # train, valid, valid1, test...
    pair: LangPair
    language: str

    @property
    def name(self) -> str:
        """The filename prefix in the data-bin."""
        return f"{self.split}.{self.pair}.{self.language}"


def get_split_prefixes(config: CorpusFilesConfig) -> dict[str, str]:
    prefixes = {"train": config.trainpref} if config.trainpref else {}
    for kind, value in (("valid", config.validpref), ("test", config.testpref)):
        prefixes |= {f"{kind}{index or ''}": prefix for index, prefix in enumerate(parse_names(value or ""))}
    if not prefixes:
        raise UserError("specify the text files with --corpus, --trainpref, --validpref or --testpref")
    return prefixes


def list_single_pair_files(config: CorpusFilesConfig, pair: LangPair) -> list[TextFile]:
    return [
        TextFile(Path(f"{prefix}.{language}"), split, pair, language)
        for split, prefix in get_split_prefixes(config).items()
        for language in pair.languages[: 1 if config.only_source else 2]
    ]


def find_multilingual_files(config: CorpusFilesConfig, pairs: tuple[LangPair, ...]) -> list[TextFile]:
    """Find the files of `pairs`. A bilingual pair with training data must have every split.

    A zero-shot pair, or a monolingual one such as de-de, needs only one split.
    """
    prefixes, files = get_split_prefixes(config), []
    for pair in pairs:
        files_by_split = {
            split: find_pair_files(prefix, split, pair, config.only_source) for split, prefix in prefixes.items()
        }
        requires_all_splits = files_by_split.get("train") and pair.source != pair.target
        for split, prefix in prefixes.items():
            if not files_by_split[split] and (requires_all_splits or not any(files_by_split.values())):
                raise UserError(describe_missing_files(prefix, pair))
            files += files_by_split[split]
        if files_by_split.get("train") == []:
            logger.warning(f"{pair} has no training files, so it can only be validated or tested")
    for split, prefix in prefixes.items():
        if all(file.split != split for file in files):
            raise UserError(describe_missing_files(prefix, pairs[0]))
    return files


def find_pair_files(prefix: str, split: str, pair: LangPair, only_source: bool) -> list[TextFile]:
    languages = pair.languages[: 1 if only_source else 2]
    # If the stem contains the pair, one existing file selects it, and `validate_files` reports a missing one.
    for stem, is_sufficient in zip(_list_stems(prefix, pair), (any, any, all), strict=True):
        files = [TextFile(Path(f"{stem}.{language}"), split, pair, language) for language in languages]
        if is_sufficient(file.path.exists() for file in files):
            return files
    return []


def describe_missing_files(prefix: str, pair: LangPair) -> str:
    source, target = pair.languages
    return (
        f"no files for {pair}: there is neither {prefix}.{pair}.{source} with {prefix}.{pair}.{target}, "
        f"nor {prefix}.{source} with {prefix}.{target}"
    ) + _describe_compressed_copy(Path(f"{stem}.{source}") for stem in _list_stems(prefix, pair))


def _list_stems(prefix: str, pair: LangPair) -> list[str]:
    return [f"{prefix}.{pair}", f"{prefix}.{pair.reversed}", prefix]


def _describe_compressed_copy(missing_paths: Iterable[Path]) -> str:
    """Return an error message's suffix if one of `missing_paths` exists in compressed form, else an empty string."""
    candidates = (f"{path}{suffix}" for path in missing_paths for suffix in COMPRESSED_SUFFIXES)
    return next((f"; {path} is compressed: decompress it first" for path in candidates if Path(path).exists()), "")


def validate_files(files: list[TextFile]) -> None:
    """Read all `files` before the slow steps, so that a malformed line or a line count mismatch fails early."""
    line_counts: dict[Path, int] = {}
    first_paths: dict[tuple[str, LangPair], Path] = {}
    for file in files:
        if file.path not in line_counts:
            if not file.path.exists() and (hint := _describe_compressed_copy([file.path])):
                raise UserError(f"{file.path} does not exist{hint}")
            if file.path.exists() and not file.path.is_file():
                raise UserError(f"{file.path} is not a regular file; it is read more than once")
            line_counts[file.path] = sum(1 for _ in read_lines(file.path))
        if not line_counts[file.path]:
            raise UserError(f"{file.path} is empty")
        first_path = first_paths.setdefault((file.split, file.pair), file.path)
        require_aligned(first_path, line_counts[first_path], file.path, line_counts[file.path])
