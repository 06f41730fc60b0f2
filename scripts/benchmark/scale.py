"""Start-up time and peak memory of training on large corpora. The token ids are random."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fairseq.data.indexed import write_sentences
from fairseq.text.dictionary import EOS, SPECIAL_SYMBOLS, Dictionary
from fairseq.utils.ragged import Ragged
from scripts.benchmark.commands import format_table
from scripts.benchmark.workspace import Workspace

VOCABULARY_SIZE = 8000
CORPUS_SIZES = [(1, 1_000), (1, 1_000_000), (1, 10_000_000), (100, 100_000)]  # (pair_count, sentence_count)
# The model is tiny and an update has one pair, so that data loading dominates the measurement.
FLAGS = """--task multilingual_translation --arch multilingual_transformer --share-encoders --share-decoders
    --share-all-embeddings --encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 128 --encoder-ffn-embed-dim 128
    --max-tokens 4000 --max-update 1 --log-interval 1 --log-format json --disable-validation
    --distributed-world-size 1"""


def measure_startup(workspace: Workspace) -> str:
    toolkit = workspace.toolkit
    directory, rows = workspace.directory / "scale", []
    for pair_count, sentence_count in CORPUS_SIZES:
        shutil.rmtree(directory, ignore_errors=True)
        pairs = ",".join(_write_pair(directory, f"l{index}", sentence_count) for index in range(pair_count))
        flags = f"scale --lang-pairs {pairs} {FLAGS}"
        toolkit.run("train", f"{flags} --sampling-method concat --save-dir scale/parent")
        run = toolkit.run(
            "train", f"{flags} --finetune --finetune-from-model scale/parent/checkpoint_last.pt --no-save"
        )
        startup_seconds, _ = run.parse_updates()[0]
        rows.append([pair_count, f"{pair_count * sentence_count:,}", f"{startup_seconds:.1f}", f"{run.gigabytes:.2f}"])
    shutil.rmtree(directory)
    return format_table(["Language pairs", "Sentence pairs", "Command to first update, s", "Peak GB"], rows)


def _write_pair(directory: Path, source: str, sentence_count: int) -> str:
    directory.mkdir(exist_ok=True)
    dictionary = Dictionary(SPECIAL_SYMBOLS).pad_to_multiple(VOCABULARY_SIZE)
    for language in (source, "en"):
        dictionary.save(directory / f"dict.{language}.txt")
        write_sentences(
            directory / f"train.{source}-en.{language}", _generate_sentences(sentence_count), VOCABULARY_SIZE
        )
    return f"{source}-en"


def _generate_sentences(count: int) -> Iterator[Ragged]:
    generator = np.random.default_rng()
    for offset in range(0, count, 100_000):
        lengths = generator.integers(5, 50, min(100_000, count - offset))
        tokens = generator.integers(len(SPECIAL_SYMBOLS), VOCABULARY_SIZE, lengths.sum())
        yield Ragged(tokens, lengths).replace_last_token(EOS)
