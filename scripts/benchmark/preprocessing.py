"""Preprocessing a million sentence pairs, which are copies of the validation set."""

import shutil
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import sentencepiece

from scripts.benchmark.commands import Toolkit
from scripts.benchmark.comparisons import Comparison, Measurement, measure_best
from scripts.benchmark.workspace import Workspace


def compare_preprocessing(workspace: Workspace) -> list[Comparison]:
    """The reported memory is the peak of the largest process."""
    line_count = 1000 * (workspace.arguments.sentences or 1000)
    _write_inputs(workspace.directory, line_count)
    flags = "-s de -t en --trainpref pieces"
    runs = {"tokenized": partial(_measure_preprocess, workspace.toolkit, flags)}
    if workspace.upstream:
        runs["upstream"] = partial(_measure_preprocess, workspace.upstream, f"{flags} --workers {workspace.core_count}")
    best = measure_best(1, runs)  # upstream takes minutes
    from_raw_text = _measure_preprocess(workspace.toolkit, "--lang-pairs de-en --trainpref raw --vocab-size 4000")
    title = f"Preprocessing {line_count:,} tokenized pairs"
    return [
        Comparison(title, best["tokenized"], "upstream", best.get("upstream"), 5),
        Comparison("The same from raw text, with vocabulary training", from_raw_text),
    ]


def _write_inputs(directory: Path, line_count: int) -> None:
    """Write raw.{de,en}, and the same text split into subwords as pieces.{de,en}."""
    tokenizer = sentencepiece.SentencePieceProcessor(model_file=str(directory / "data-bin/sentencepiece.model"))
    for language in ("de", "en"):
        raw_lines = (directory / f"data-bin/valid.de-en.{language}.txt").read_text(encoding="utf-8").splitlines()
        tokenized_lines = [" ".join(subwords) for subwords in tokenizer.encode(raw_lines, out_type=str)]
        for prefix, lines in (("raw", raw_lines), ("pieces", tokenized_lines)):
            with (directory / f"{prefix}.{language}").open("w", encoding="utf-8") as stream:
                stream.writelines(f"{line}\n" for line in islice(cycle(lines), line_count))


def _measure_preprocess(toolkit: Toolkit, flags: str) -> Measurement:
    run = toolkit.run("preprocess", f"{flags} --destdir large-bin")
    shutil.rmtree(toolkit.work_directory / "large-bin")
    return Measurement(run.seconds, "s", run.gigabytes)
