"""The results of fairseq-adapt for each kind of model, and its errors."""

import re
import shlex

import pytest
import sacrebleu
from adaptation_support import read_record
from helpers import ROOT, get_error_message, read_lines, run_command, write_lines

from fairseq import api
from fairseq.adaptation.adapt import adapt


def test_printed_command_reproduces_the_reported_score(finished_run, tmp_path):
    log, record = (finished_run / "log").read_text(encoding="utf-8"), read_record(finished_run / "client")
    arguments = re.search(r"fairseq-translate (.*) < input.txt", log)[1]
    write_lines(tmp_path / "input", record["sources"])
    translations = run_command("translate", arguments, "--input", tmp_path / "input").stdout.splitlines()
    chrf = sacrebleu.corpus_chrf(translations, [record["references"]]).score
    assert f"and {chrf:.1f} with it" in log
    assert "The adapter is better" in log
    assert str(finished_run / "client/adapter.safetensors") in shlex.split(arguments)


def test_log_has_progress_and_cleaning_counts(finished_run):
    log = (finished_run / "log").read_text(encoding="utf-8")
    assert re.search(r"update 10, epoch 0\.\d: validation loss [\d.]+; about \d+ s of training left", log)
    assert "1 untranslated, 1 duplicate" in log
    assert len(read_lines(finished_run / "client/rejected.tsv")) == 3
    assert "{" not in log


def test_adapter_without_gain_is_reported_plainly(adapt_flags, output_directory):
    result = run_command("adapt", adapt_flags, "--lr 1e-9 --max-epoch 50")
    assert "the validation loss has stopped improving" in result.stdout
    assert "The adapter is no better than the model alone." in result.stderr
    assert "to use it" not in result.stdout
    assert "The adapter is no better" in (output_directory / "report.html").read_text(encoding="utf-8")
    assert read_record(output_directory)["valid_losses"][-1][0] == 26  # of the 900 that --max-epoch allows


def test_python_call_adapts_a_pretrained_directory(raw, get_pretrained_directory, output_directory, capsys):
    model = get_pretrained_directory("nllb")
    corpus = [raw / "train.de-en.de", raw / "train.de-en.en"]
    result = adapt(
        model=model, corpus=corpus, source_lang="de", target_lang="en", output=output_directory, stop_time_hours=1e-9
    )
    assert capsys.readouterr().out == ""
    sources = read_record(output_directory)["sources"]
    translations = api.translate(sources, path=model, adapters=[result.adapter])
    assert [translation.text for translation in translations] == result.after.translations
    assert api.info(result.adapter).trained_directions == ("deu_Latn-eng_Latn",)


def test_adapters_of_the_parent_stay_frozen(adapt_flags, adapted, output_directory):
    run_command("adapt", adapt_flags, "--max-epoch 1 --model", adapted)
    record = read_record(output_directory)
    assert record["systems"]["after"]["chrf"] > record["systems"]["before"]["chrf"]
    adapters = api.info(output_directory / "adapter.safetensors").adapters
    assert [(adapter.name, adapter.base_adapters) for adapter in adapters if adapter.kind == "domain"] == [
        ("adapted", ("en", "fa"))
    ]


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        ("--model {run}/missing.pt", "there is no checkpoint file"),
        ("--model {run}/client/adapter.safetensors", "is an adapter file"),
        ("--corpus {run}/missing.tmx", "missing.tmx"),
        ("--hold-out 1e-9", "raise --hold-out"),
        ("--output {run}/client.tsv", "is not a directory"),
        ("--output {run}/client --corpus {run}/client/rejected.tsv", "this command reads it"),
        ("--model ''", "required: --model"),
    ],
)
def test_bad_input_leaves_no_output(adapt_flags, finished_run, output_directory, flags, expected_error):
    if "--corpus" in flags:
        adapt_flags = re.sub(r"--corpus \S+", "", adapt_flags)
    assert expected_error in get_error_message("adapt", adapt_flags, flags.format(run=finished_run))
    assert not output_directory.exists()


def test_tutorial_commands_succeed(raw, get_pretrained_directory, tmp_path, monkeypatch):
    """The commands run as documented, except for the model, the corpus's format and an epoch limit."""
    monkeypatch.chdir(tmp_path)
    sources, targets = (read_lines(raw / f"train.de-en.{language}")[:150] for language in ("en", "de"))
    write_lines(tmp_path / "client.tsv", map("\t".join, zip(sources, targets, strict=True)))
    write_lines(tmp_path / "input.txt", sources[:3])
    page = (ROOT / "docs/first-model.md").read_text(encoding="utf-8")
    for documented_text, replacement in {
        "google-t5/t5-small": str(get_pretrained_directory("nllb")),
        "client.tmx": "client.tsv --max-epoch 1",
        " < ": " --input ",
        " > ": " --output ",
    }.items():
        page = page.replace(documented_text, replacement)
    for command, arguments in re.findall(r"^    fairseq-(\w+) (.*)", page, re.MULTILINE):
        run_command(command, arguments)
    assert len(read_lines(tmp_path / "output.txt")) == 3
    assert (tmp_path / "client-peft/adapter_config.json").exists()
