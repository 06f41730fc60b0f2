"""The corpus and the command line that the tests of fairseq-adapt share."""

import json

from helpers import read_lines, write_lines

FLAGS = "-s en -t fa --fp32 --lr 0.01 --max-epoch 2 --batch-size 16 --workers 1"
CLIENT_SUFFIX = " کتاب کتاب"  # ends every translation of the client, and none of the parent's


def write_corpus(path, raw, line_range=slice(300)):
    """Write a TSV corpus with one duplicate and one untranslated pair."""
    sources, targets = (read_lines(raw / f"train.fa-en.{language}")[line_range] for language in ("en", "fa"))
    rows = [f"{source}\t{target}{CLIENT_SUFFIX}" for source, target in zip(sources, targets, strict=True)]
    write_lines(path, ["en\tfa", *rows, rows[0], "Acme\tAcme"])
    return path


def read_record(output_directory):
    return json.loads((output_directory / "adaptation.json").read_bytes())


def read_results(output_directory):
    return {path.name: path.read_bytes() for path in output_directory.iterdir() if path.is_file()}
