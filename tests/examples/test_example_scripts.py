"""The corpus preparation, quickstart and recipe scripts in examples/adapters."""

import gzip
import re
import shutil
import sys
import tarfile

import pytest
from helpers import ROOT, read_lines, run_process, split_arguments, write_lines
from tiny_recipe import TINY_RECIPE_FLAGS

EXAMPLES = ROOT / "examples/adapters"


def run_example(name, *arguments, **options):
    return run_process(["bash", EXAMPLES / name, *arguments], **options)


def parse_score_rows(result):
    """The rows of evaluate.sh's table: direction, kind, and then BLEU, BP and chrF per system."""
    lines = [line for line in result.stdout.splitlines() if re.match(r"\S+ +(trained|zero-shot) +\|", line)]
    return [line.replace("|", "").split() for line in lines]


def test_prepare_iwslt14_extracts_splits_from_the_release_archive(tmp_path):
    for language in ("de", "en"):
        sentences = [f"{language} R&amp;D {line_number}" for line_number in range(2, 26)]
        training_lines = ["<url>x</url>", f"<title>{language} title</title>", *sentences]
        write_lines(tmp_path / f"de-en/train.tags.de-en.{language}", training_lines)
        test_lines = ["<doc>", f'<seg id="1"> {language} test </seg>']
        write_lines(tmp_path / f"de-en/IWSLT14.TED.tst2010.de-en.{language}.xml", test_lines)
    with tarfile.open(tmp_path / "de-en.tgz", "w:gz") as archive:
        archive.add(tmp_path / "de-en", "de-en")
    run_example("prepare_iwslt14.sh", tmp_path / "out", env={"IWSLT14_URL": (tmp_path / "de-en.tgz").as_uri()})
    training_lines = read_lines(tmp_path / "out/train.de-en.en")
    assert len(training_lines) == 24
    assert training_lines[:2] == ["en title", "en R&D 2"]
    assert read_lines(tmp_path / "out/valid.de-en.de") == ["de R&D 23"]
    assert read_lines(tmp_path / "out/test.de-en.de") == ["de test"]


def test_prepare_iwslt14_detokenizes_moses_files(tmp_path):
    write_lines(tmp_path / "in/train.de-en.en", ["it &apos;s &quot; fine &quot; , okay ?"])
    run_example("prepare_iwslt14.sh", tmp_path / "out", tmp_path / "in")
    assert read_lines(tmp_path / "out/train.de-en.en") == ['it\'s "fine", okay?']


def test_prepare_iwslt14_fails_without_output_if_the_input_directory_is_missing(tmp_path):
    result = run_example("prepare_iwslt14.sh", tmp_path / "out", tmp_path / "missing", check=False)
    assert result.status == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("source", ["directory", "url"])
def test_prepare_multi30k_decompresses_and_renames_all_splits(tmp_path, source):
    for split in ("train", "val", "test_2016_flickr"):
        for language in ("en", "de", "fr", "cs"):
            (tmp_path / f"{split}.{language}.gz").write_bytes(gzip.compress(f"{split}.{language}\n".encode()))
    output_directory = tmp_path / "out"
    if source == "directory":
        run_example("prepare_multi30k.sh", output_directory, tmp_path)
    else:
        run_example("prepare_multi30k.sh", output_directory, env={"MULTI30K_URL": tmp_path.as_uri()})
    assert len(list(output_directory.iterdir())) == 12
    assert read_lines(output_directory / "test.cs") == ["test_2016_flickr.cs"]


def test_quickstart_prints_scores_and_samples_for_a_user_corpus(raw, tmp_path):
    corpus_directory = tmp_path / "my corpus"
    corpus_directory.mkdir()
    for language in ("de", "en"):
        shutil.copy(raw / f"train.de-en.{language}", corpus_directory / f"corpus.{language}")
    write_lines(corpus_directory / "corpus.ids", range(400))
    variables = {"PARENT_UPDATES": "150", "ADAPTER_UPDATES": "4"}
    result = run_example("quickstart.sh", corpus_directory, cwd=tmp_path, env=variables)
    rows = parse_score_rows(result)
    assert [row[:2] for row in rows] == [["de-en", "trained"], ["en-de", "trained"]]
    assert [len(row) for row in rows] == [8, 8]
    parent_chrf_scores = [float(row[4]) for row in rows]
    assert min(parent_chrf_scores) > 10
    assert "epoch 001: " in result.stderr
    assert re.search(r"reference +\S.*\n +parent +\S.*\n +adapters +\S", result.stdout)


def test_quickstart_data_trains_english_and_copy_pairs_and_tests_all_directions(raw, tmp_path):
    result = run_process([sys.executable, EXAMPLES / "quickstart_data.py", raw, tmp_path])
    training_pairs, test_pairs = (set(line.split(",")) for line in result.stdout.split())
    assert training_pairs == {"de:en", "en:de", "de:de", "fa:en", "en:fa", "fa:fa", "fr:en", "en:fr", "fr:fr"}
    assert len(test_pairs) == 12
    assert "de:fa" in test_pairs
    assert not list(tmp_path.glob("train.de-fa*"))
    assert set(read_lines(tmp_path / "train.de-de.de")).isdisjoint(read_lines(tmp_path / "test.de-fa.de"))


@pytest.mark.parametrize(
    ("settings", "expected_rows", "expected_column_count"),
    [
        ({"PAIRS": "de-en,en-fa", "TEST_PAIRS": "de-en,de-fa"}, [["de-en", "trained"], ["de-fa", "zero-shot"]], 11),
        ({"PAIRS": "de-en", "CONTROL": "no"}, [["de-en", "trained"]], 8),
    ],
    ids=["zero-shot", "without control"],
)
def test_recipe_prints_one_row_per_direction(raw, tmp_path, settings, expected_rows, expected_column_count):
    variables = settings | {"PARENT_EPOCHS": "3", "TOTAL_EPOCHS": "4", "PREPROCESS_FLAGS": "--vocab-size 600"}
    flags = split_arguments(TINY_RECIPE_FLAGS, "--decoder-langtok")
    rows = parse_score_rows(run_example("recipe.sh", raw, "out", *flags, env=variables, cwd=tmp_path))
    assert [row[:2] for row in rows] == expected_rows
    assert {len(row) for row in rows} == {expected_column_count}
