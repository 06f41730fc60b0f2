"""fairseq-evaluate, compared with fairseq-translate and the sacrebleu command."""

import json
import re
import sys
from statistics import median

import pytest
import sacrebleu
from helpers import FILE_VARIANTS, MULTILINGUAL, get_error_message, read_lines, run_command, run_process, write_lines

SEARCH_FLAGS = "--beam 2 --max-len-b 20"


@pytest.fixture(scope="session")
def report_directory(data, parent, adapted, cache_directory):
    """The --results-path of an evaluation of three systems. The file `stdout` holds the command's output."""

    def write_report(directory):
        pair_directory = directory / "by-pair"
        train_flags = f"--finetune --adapter-kind pair --max-update 4 --finetune-from-model {parent}"
        run_command("train", data, MULTILINGUAL, train_flags, "--save-dir", pair_directory)
        run_command("adapters", "export", adapted, "-o", directory / "all.safetensors")
        flags = f"""--system parent {parent} --system adapted {parent} {directory}/all.safetensors
            --system bilingual {pair_directory}/checkpoint_last.pt --pivot en --baselines parent parent-via-en"""
        result = run_command("evaluate", data, SEARCH_FLAGS, flags, "--results-path", directory)
        (directory / "stdout").write_text(result.stdout, encoding="utf-8")
        assert "bilingual has no result for de-fa: de-fa needs an adapter for pair:de-fa" in result.stderr

    return cache_directory("evaluated", write_report)


def load_results(directory):
    return json.loads((directory / "results.json").read_bytes())


def load_metrics(directory, pair, system):
    return load_results(directory)["directions"][pair]["systems"][system]


def parse_table_rows(markdown, padding=" "):
    """Return the cells of every line of `markdown`, stripped of the characters in `padding`."""
    return [[cell.strip(padding) for cell in line.split("|")[1:-1]] for line in markdown.splitlines()]


def run_translate(checkpoint_path, pair, input_path):
    result = run_command(
        "translate", SEARCH_FLAGS, f"--lang-pairs {pair} --path {checkpoint_path} --input {input_path}"
    )
    return result.stdout.splitlines()


def test_results_list_directions_and_systems(report_directory):
    directions = load_results(report_directory)["directions"]
    assert {pair: direction["kind"] for pair, direction in directions.items()} == {
        "de-en": "trained",
        "en-de": "trained",
        "en-fa": "trained",
        "fa-en": "trained",
        "de-fa": "unseen",
        "fa-de": "unseen",
    }
    assert list(directions["de-en"]["systems"]) == ["parent", "adapted", "bilingual"]


def test_translations_and_metrics_match_translate_and_sacrebleu(raw, parent, adapted, report_directory, tmp_path):
    pivot_path = write_lines(tmp_path / "en", run_translate(parent, "de-en", raw / "test.de"))
    expected_translations = {
        "adapted": run_translate(adapted, "de-fa", raw / "test.de"),
        "parent-via-en": run_translate(parent, "en-fa", pivot_path),
    }
    references = [read_lines(raw / "test.fa")]
    for system, translations in expected_translations.items():
        assert read_lines(report_directory / system / "de-fa.txt") == translations
        metrics = load_metrics(report_directory, "de-fa", system)
        bleu = sacrebleu.corpus_bleu(translations, references)
        assert metrics["bleu"] == pytest.approx(bleu.score)
        assert metrics["brevity_penalty"] == pytest.approx(bleu.bp)
        assert metrics["chrf"] == pytest.approx(sacrebleu.corpus_chrf(translations, references).score)


def test_summary_reports_median_bleu_gain_over_baseline(report_directory):
    results = load_results(report_directory)
    gains = [
        direction["systems"]["adapted"]["bleu"] - direction["systems"]["parent"]["bleu"]
        for direction in results["directions"].values()
        if direction["kind"] == "trained"
    ]
    assert results["summary"]["trained"]["adapted"]["against"]["parent"]["median_bleu_gain"] == median(gains)


def test_adapter_parameter_count_is_the_difference_from_parent(report_directory):
    systems = load_results(report_directory)["systems"]
    added_parameter_count = systems["adapted"]["parameters"] - systems["parent"]["parameters"]
    assert systems["adapted"]["adapter_parameters"] == added_parameter_count > 0


def test_p_values_match_sacrebleu_paired_bootstrap(raw, report_directory):
    output_paths = [report_directory / system / "de-fa.txt" for system in ("parent-via-en", "adapted")]
    sacrebleu_flags = "-m bleu chrf --paired-bs -f text".split()
    result = run_process([sys.executable, "-m", "sacrebleu", raw / "test.fa", "-i", *output_paths, *sacrebleu_flags])
    expected = re.findall(r"\(p = ([\d.]+)\)", result.stdout)
    p_values = load_metrics(report_directory, "de-fa", "adapted")["p_values"]["parent-via-en"]
    assert [f"{p_values[metric]:.4f}" for metric in ("bleu", "chrf")] == expected


def test_tables_match_stdout_and_results_json(report_directory):
    stdout = (report_directory / "stdout").read_bytes()
    assert (report_directory / "tables.md").read_bytes() == stdout
    rows = parse_table_rows(stdout.decode(), padding=" *")
    assert rows[0] == ["BLEU", "parent", "parent-via-en", "adapted", "bilingual"]
    scores = [
        load_metrics(report_directory, "de-fa", system)["bleu"] for system in ("parent", "parent-via-en", "adapted")
    ]
    assert ["de-fa", *(f"{score:.2f}" for score in scores), "-"] in rows


def test_heat_map_is_a_png_file(report_directory):
    assert (report_directory / "heat-map.png").read_bytes().startswith(b"\x89PNG")


def test_missing_lingua_omits_only_the_wrong_language_metric(data, parent, report_directory, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lingua", None)
    flags = f"--lang-pairs de-en --system parent {parent} --results-path {tmp_path}"
    result = run_command("evaluate", data, SEARCH_FLAGS, flags)
    assert result.stderr.count("Lingua is not installed") == 1
    assert "| chrF" in result.stdout
    assert "wrong language" not in result.stdout
    actual = load_metrics(tmp_path, "de-en", "parent")
    expected = load_metrics(report_directory, "de-en", "parent")
    assert actual["wrong_language"] is None
    assert actual["bleu"] == expected["bleu"]
    assert actual["chrf"] == expected["chrf"]


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_identical_systems_tie_on_every_file_variant(raw, parent, report_directory, tmp_path, variant):
    for language in ("de", "fa"):
        content = (raw / f"test.{language}").read_bytes()
        (tmp_path / f"test.{language}").write_bytes(FILE_VARIANTS[variant](content))
    flags = f"--testpref {tmp_path}/test -s de --path {parent} --system copy {parent}"
    result = run_command("evaluate", SEARCH_FLAGS, flags)
    expected_bleu = load_metrics(report_directory, "de-fa", "parent")["bleu"]
    assert parse_table_rows(result.stdout)[2] == ["de-fa", f"{expected_bleu:.2f}", f"{expected_bleu:.2f}"]
    assert "*" not in result.stdout  # no difference is marked as significant


def test_report_includes_search_settings_and_training_overlap(raw, data, parent, tmp_path):
    for language in ("de", "en"):
        test_lines = read_lines(raw / f"test.{language}")[:5]
        train_lines = read_lines(raw / f"train.de-en.{language}")[:3]
        write_lines(tmp_path / f"test.{language}", [*test_lines, "", *train_lines])
    flags = f"--testpref {tmp_path}/test -s de --beam 2 --no-repeat-ngram-size 3 --results-path {tmp_path}/results"
    result = run_command("evaluate", flags, "--path", parent)
    rows = parse_table_rows(result.stdout)
    assert ["--beam", "2"] in rows
    assert ["--lenpen", "1.0"] in rows
    assert ["--no-repeat-ngram-size", "3"] in rows
    assert ["de-en", "3 of 9"] in rows
    assert "3 of 9 sources of de-en (33.3%) overlap" in result.stderr
    assert "line 7" in result.stderr
    results = load_results(tmp_path / "results")
    assert results["directions"]["de-en"]["overlap"] == {str(data): 3}
    assert results["systems"]["system"]["search"]["no_repeat_ngram_size"] == 3


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("{data}", "name a checkpoint with --path"),
        ("--path {parent}", "name either a data-bin"),
        ("{data} --system {parent}", "needs a name and a checkpoint"),
        ("{data} --system ../a {parent}", "cannot be a name"),
        ("{data} --system a {parent} --system a {parent}", "names must differ"),
        ("{data} --system a {parent} --system b missing.pt", "no checkpoint file missing.pt"),
        ("{data} --path {parent} --baselines b", "there is no system b"),
        ("{data} --path {parent} --lang-pairs de-fa --gen-subset valid", "no valid set for de-fa"),
        ("{data} --path {parent} --domain news", "no system has adapters for the domain news"),
    ],
)
def test_invalid_flags_are_rejected_before_writing_results(data, parent, tmp_path, flags, expected_message):
    message = get_error_message("evaluate", flags.format(data=data, parent=parent), "--results-path", tmp_path / "out")
    assert expected_message in message
    assert not (tmp_path / "out").exists()
