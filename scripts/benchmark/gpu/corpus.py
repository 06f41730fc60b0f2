"""The benchmark's text: {train,test}.{de,en} as words in one directory, and as subwords in another."""

import random
from itertools import accumulate, islice, product
from pathlib import Path
from string import ascii_lowercase

WORDS, SUBWORDS = "words", "subwords"  # the directories
FILE_NAMES = ("train.de", "train.en", "test.de", "test.en")
BPE_CODES = "bpe10k.codes"
IWSLT14_FILES = (*(name.replace(".", ".de-en.") for name in FILE_NAMES), BPE_CODES)

_SYNTHETIC_LINE_COUNTS = {"train": 55_000, "test": 6_750}
_SYNTHETIC_WORD_COUNT = 5_000  # in each language
# The log-normal distribution of sentence lengths, with a mean of about 23 tokens as in IWSLT14.
_LOG_LENGTH_MEAN, _LOG_LENGTH_DEVIATION, _MAX_LENGTH = 2.95, 0.65, 175


def read_lines(path: Path, max_line_count: int | None = None) -> list[str]:
    with path.open(encoding="utf-8", newline="\n") as stream:
        return [line.rstrip("\n") for line in islice(stream, max_line_count)]


def write_lines(path: Path, lines: list[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def write_iwslt14(source_directory: Path, output_directory: Path, max_line_count: int | None) -> None:
    """With `max_line_count`, the test set repeats the training lines, whose small dictionary covers no other text."""
    from subword_nmt.apply_bpe import BPE

    with (source_directory / BPE_CODES).open(encoding="utf-8") as codes:
        bpe = BPE(codes)
    for name, source_name in zip(FILE_NAMES, IWSLT14_FILES, strict=False):
        path = source_directory / (source_name.replace("test", "train") if max_line_count else source_name)
        lines = read_lines(path, max_line_count)
        write_lines(output_directory / WORDS / name, lines)
        write_lines(output_directory / SUBWORDS / name, list(map(bpe.segment, lines)))


def write_synthetic(output_directory: Path, max_line_count: int | None) -> None:
    """Words have Zipf's distribution, and each is one subword. The translation is word for word, so it is learnable."""
    generator, word_indices = random.Random(1), range(_SYNTHETIC_WORD_COUNT)
    spellings = list(map("".join, product(ascii_lowercase, repeat=3)))
    vocabularies = {"de": spellings, "en": spellings[::-1]}
    cumulative_weights = list(accumulate(1 / (index + 1) for index in word_indices))

    def sample_sentence() -> list[int]:
        length = min(1 + int(generator.lognormvariate(_LOG_LENGTH_MEAN, _LOG_LENGTH_DEVIATION)), _MAX_LENGTH)
        return generator.choices(word_indices, cum_weights=cumulative_weights, k=length)

    for split, line_count in _SYNTHETIC_LINE_COUNTS.items():
        sentences = [sample_sentence() for _ in range(line_count)[:max_line_count]]
        for language, vocabulary in vocabularies.items():
            lines = [" ".join(vocabulary[index] for index in sentence) for sentence in sentences]
            for directory in (WORDS, SUBWORDS):
                write_lines(output_directory / directory / f"{split}.{language}", lines)
