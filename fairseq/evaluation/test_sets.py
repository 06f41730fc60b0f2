"""The sources and references of each direction, from a data-bin or from text files."""

from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

from fairseq.config.data import DirectionConfig
from fairseq.config.evaluation import EvaluationDataConfig
from fairseq.config.lang_pair import LangPair
from fairseq.data.data_bin import DataBin, read_stored_text
from fairseq.errors import UserError
from fairseq.preprocessing.raw_files import describe_missing_files, find_pair_files, validate_files
from fairseq.utils.text_files import read_lines, require_aligned


@dataclass(frozen=True)
class TestSet:
    name: str  # the path of the source file, for messages
    sources: list[str]
    references: list[str]


def read_test_sets(
    config: EvaluationDataConfig, directions: DirectionConfig, data_path: str, languages: list[str]
) -> dict[LangPair, TestSet]:
    """Return the test sets of --lang-pairs, or else all that exist between `languages`, filtered by -s and -t."""
    if bool(data_path) == bool(config.testpref):
        raise UserError("name either a data-bin, as the first argument, or text files, with --testpref")
    data_bin, test_sets = DataBin.open(Path(data_path)) if data_path else None, {}
    for pair in directions.lang_pairs or [LangPair(*codes) for codes in permutations(languages, 2)]:
        if directions.source_lang not in (None, pair.source) or directions.target_lang not in (None, pair.target):
            continue
        test_set = (
            _read_from_data_bin(data_bin, config.gen_subset, pair)
            if data_bin
            else _read_from_files(str(config.testpref), pair)
        )
        if test_set:
            test_sets[pair] = test_set
        elif directions.lang_pairs:
            raise UserError(
                f"{data_path} has no {config.gen_subset} set for {pair}"
                if data_path
                else describe_missing_files(str(config.testpref), pair)
            )
    if not test_sets:
        raise UserError(
            f"{data_path or config.testpref} has no {config.gen_subset} set for any of the systems' directions"
        )
    return test_sets


def _read_from_files(prefix: str, pair: LangPair) -> TestSet | None:
    validate_files(files := find_pair_files(prefix, "test", pair, only_source=False))
    return TestSet(str(files[0].path), *(list(read_lines(file.path)) for file in files)) if files else None


def _read_from_data_bin(data_bin: DataBin, split: str, pair: LangPair) -> TestSet | None:
    """Read the stored text and not the token ids, because each system may have its own vocabulary."""
    source, target = (data_bin.find_prefix(split, pair, language) for language in pair.languages)
    if not (source and target):
        return None
    paths = [data_bin.get_raw_text_path(prefix) for prefix in (source, target)]
    sources, references = map(read_stored_text, paths)
    require_aligned(paths[0], len(sources), paths[1], len(references))
    return TestSet(str(paths[0]), sources, references)
