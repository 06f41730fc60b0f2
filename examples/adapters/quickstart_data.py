"""Split a directory of parallel text for quickstart.sh, and print the training pairs and the test pairs.

Files are `NAME.de-en.de` with `NAME.de-en.en`, or `NAME.de`, `NAME.en` and so on, all aligned. NAME is train, valid (or
val, dev) or test; any other counts as training text. Sets that are missing are held out from the training text.
"""

import re
import sys
from collections import Counter, defaultdict
from itertools import combinations
from pathlib import Path

from fairseq.config.lang_pair import LangPair
from fairseq.errors import UserError, get_user_message
from fairseq.preprocessing.holdout import hash_sentence
from fairseq.utils.text_files import read_lines, require_aligned

HELD_OUT_LINE_COUNT = 200  # per validation or test set
MAX_TRAINING_LINE_COUNT = 100_000  # more than the quickstart's updates consume

Rows = list[tuple[str, str]]
Splits = dict[str, Rows]


def group_files(directory: Path) -> dict[str, dict[str, Path]]:
    """Map every file stem to its files by language code."""
    groups: dict[str, dict[str, Path]] = defaultdict(dict)
    for path in sorted(directory.iterdir()):
        if re.fullmatch(r"\.[a-z]{2,3}([-_]\w+)?", path.suffix) and path.suffix not in (".txt", ".md", ".gz", ".zip"):
            groups[path.stem][path.suffix[1:]] = path
    for stem, files in groups.items():
        # If there are two-letter codes, a three-letter suffix such as .ids is not a language.
        filtered_files = {code: path for code, path in files.items() if len(code) != 3}
        if len(filtered_files) > 1:
            groups[stem] = filtered_files
    return groups


def get_split_name(stem: str) -> str:
    if stem.startswith("test"):
        return "test"
    return "valid" if stem.startswith(("val", "dev")) else "train"


def read_corpora(directory: Path) -> dict[LangPair, Splits]:
    corpora: dict[LangPair, Splits] = defaultdict(lambda: defaultdict(list))
    for stem, files in group_files(directory).items():
        split = get_split_name(stem)
        pivot = "en" if "en" in files else next(iter(files))
        for source, target in combinations(sorted(files), 2):
            # In a multi-way corpus, only the pairs with the pivot are trained, and the others are tested zero-shot.
            if split == "test" or pivot in (source, target):
                source_lines, target_lines = list(read_lines(files[source])), list(read_lines(files[target]))
                require_aligned(files[source], len(source_lines), files[target], len(target_lines))
                corpora[LangPair(source, target)][split] += zip(source_lines, target_lines, strict=True)
    return corpora


def write_splits(output_directory: Path, pair: LangPair, splits: Splits) -> None:
    for name, rows in splits.items():
        if not rows:
            continue
        max_line_count = MAX_TRAINING_LINE_COUNT if name == "train" else HELD_OUT_LINE_COUNT
        for side, language in enumerate(pair.languages):
            text = "".join(f"{row[side]}\n" for row in rows[:max_line_count])
            (output_directory / f"{name}.{pair}.{language}").write_text(text, encoding="utf-8")


def format_directions(pairs: list[LangPair]) -> str:
    """Both directions of `pairs` without duplicates, in the format of --lang-pairs."""
    directions = dict.fromkeys(direction for pair in pairs for direction in (pair, pair.reversed))
    return ",".join(f"{direction.source}:{direction.target}" for direction in directions)


def main(input_directory: Path, output_directory: Path) -> None:
    corpora = read_corpora(input_directory)
    training_corpora = {pair: splits for pair, splits in corpora.items() if splits["train"]}
    if not training_corpora:
        raise UserError(f"{input_directory} has no parallel training files, such as train.de and train.en")
    trained_languages = {language for pair in training_corpora for language in pair.languages}
    test_corpora = {
        pair: splits
        for pair, splits in corpora.items()
        if pair in training_corpora or (splits["test"] and trained_languages.issuperset(pair.languages))
    }
    for pair, splits in training_corpora.items():
        hold_out_missing_splits(pair, splits)
    copy_corpora = build_copy_corpora(training_corpora) if len(trained_languages) > 2 else {}
    output_directory.mkdir(parents=True, exist_ok=True)
    for pair, splits in (test_corpora | copy_corpora).items():
        write_splits(output_directory, pair, splits)
    print(format_directions([*training_corpora, *copy_corpora]))
    print(format_directions(list(test_corpora)))


def hold_out_missing_splits(pair: LangPair, splits: Splits) -> None:
    """Both directions are tested, so a held-out row shares neither side with the training rows."""
    rows, splits["train"] = splits["train"], []
    missing_splits = [name for name in ("valid", "test") if not splits[name]]
    key_side = int(pair.target == "en")  # the same lines for every pair of a multi-way corpus
    hashes = [hash_sentence(row[key_side], pair.languages[key_side]) for row in rows]
    distinct_hashes = sorted(set(hashes))
    split_size = min(HELD_OUT_LINE_COUNT, len(distinct_hashes) // 10)
    split_by_hash = {}
    for index, name in enumerate(missing_splits):
        for key in distinct_hashes[index * split_size : (index + 1) * split_size]:
            split_by_hash[key] = name
    for row, key in zip(rows, hashes, strict=True):
        splits[split_by_hash.get(key, "train")].append(row)
    training_sentences = {row[1 - key_side] for row in splits["train"]}
    for name in missing_splits:
        splits[name] = [row for row in splits[name] if row[1 - key_side] not in training_sentences]
        if not splits[name]:
            raise UserError(f"{pair} has too few distinct lines to hold out a {name} set; add text, or {name} files")


def build_copy_corpora(corpora: dict[LangPair, Splits]) -> dict[LangPair, Splits]:
    """Build a copy task, such as de-de, from the existing text of every language that occurs in only one pair.

    Otherwise a small model infers the target language from the source, ignores the language token and fails zero-shot.
    """
    pair_counts = Counter(language for pair in corpora for language in pair.languages)
    copy_corpora = {}
    for pair, splits in corpora.items():
        for side, language in enumerate(pair.languages):
            if pair_counts[language] == 1:
                copied_splits = {name: [(row[side], row[side]) for row in rows] for name, rows in splits.items()}
                copy_corpora[LangPair(language, language)] = copied_splits
    return copy_corpora


if __name__ == "__main__":
    try:
        main(*map(Path, sys.argv[1:]))
    except (UserError, OSError) as error:
        sys.exit(f"quickstart: {get_user_message(error)}")
