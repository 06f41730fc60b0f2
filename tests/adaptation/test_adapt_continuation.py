"""Running fairseq-adapt again: after an interruption, after it finished, and with other data or flags."""

import shutil
import signal

import pytest
from adaptation_support import FLAGS, read_record, read_results, write_corpus
from helpers import get_error_message, invoke_command, run_command

from fairseq import api
from fairseq.adaptation.output_directory import OutputDirectory
from fairseq.adaptation.progress import TrainingProgress
from fairseq.adaptation.record import AdaptationRecord
from fairseq.adaptation.training_log import TRAIN


def raise_interrupt(*_, **__):
    raise KeyboardInterrupt


def interrupt_training(monkeypatch, num_updates, interrupt):
    def update_progress(_, point):
        if (point.split, point.num_updates) == (TRAIN, num_updates):
            interrupt()

    monkeypatch.setattr(TrainingProgress, "update", update_progress)


def test_run_interrupted_at_every_stage_gives_the_same_results(adapt_flags, finished_run, output_directory):
    """A raised KeyboardInterrupt saves nothing, as after SIGKILL."""
    expected_record = read_record(finished_run / "client")
    interruptions = [
        lambda patch: patch.setattr(api, "preprocess", raise_interrupt),
        lambda patch: interrupt_training(patch, 2, raise_interrupt),
        lambda patch: interrupt_training(patch, 4, lambda: signal.raise_signal(signal.SIGINT)),
        lambda patch: interrupt_training(patch, 14, raise_interrupt),
        lambda patch: interrupt_training(patch, (expected_record["decay_start"] + 2) // 2 * 2, raise_interrupt),
        lambda patch: patch.setattr(api, "evaluate", raise_interrupt),
        lambda patch: patch.setattr(AdaptationRecord, "save", raise_interrupt),
    ]
    for install_interruption in interruptions:
        with pytest.MonkeyPatch.context() as patch:
            install_interruption(patch)
            result = invoke_command("adapt", adapt_flags)
        assert result.status == 128 + signal.SIGINT
        assert "the same command continues" in result.last_line
    run_command("adapt", adapt_flags)
    assert read_record(output_directory) == expected_record
    assert not (output_directory / "previous").exists()


def test_finished_run_only_rewrites_the_report(adapt_flags, finished_output, monkeypatch):
    expected_record = read_record(finished_output)
    shutil.rmtree(OutputDirectory(finished_output).work_directory)
    (finished_output / "report.html").unlink()
    monkeypatch.delattr(api, "train")
    assert "up to date" in run_command("adapt", adapt_flags).stdout
    assert (finished_output / "report.html").exists()
    assert read_record(finished_output) == expected_record


def test_grown_corpus_replaces_the_adapter_and_archives_the_previous_one(raw, parent, finished_output, tmp_path):
    previous_results, previous_record = read_results(finished_output), read_record(finished_output)
    corpus = write_corpus(tmp_path / "client.tsv", raw, slice(400))
    run_command("adapt", FLAGS, "--model", parent, "--corpus", corpus, "--output", finished_output)
    record = read_record(finished_output)
    assert set(record["sources"]) >= set(previous_record["sources"])
    assert record["pairs"]["train"] > previous_record["pairs"]["train"]
    assert record["adapter_sha256"] != previous_record["adapter_sha256"]
    assert list(map(read_results, (finished_output / "previous").iterdir())) == [previous_results]
    assert [path.name for path in OutputDirectory(finished_output).work_directory.iterdir()] == [record["run_id"]]


def test_other_flags_or_corpus_need_overwrite(adapt_flags, raw, parent, finished_output, tmp_path, monkeypatch):
    previous_results = read_results(finished_output)
    corpus = write_corpus(tmp_path / "other.tsv", raw, slice(250, 400))
    message = get_error_message("adapt", FLAGS, "--model", parent, "--corpus", corpus, "--output", finished_output)
    assert "trained on another corpus (client.tsv" in message
    assert "trained with --max-epoch 2, not 1" in get_error_message("adapt", adapt_flags, "--max-epoch 1")
    with monkeypatch.context() as patch:
        patch.setattr(api, "evaluate", raise_interrupt)
        assert invoke_command("adapt", adapt_flags, "--max-epoch 1 --overwrite").status == 128 + signal.SIGINT
    assert read_results(finished_output) == previous_results
    assert "continuing" in run_command("adapt", adapt_flags, "--max-epoch 1").stdout
    assert read_record(finished_output)["settings"]["max_epoch"] == 1


@pytest.mark.parametrize(("name", "has_finished_run"), [("report.html", False), ("adapter.safetensors", True)])
def test_file_from_elsewhere_is_not_replaced(adapt_flags, output_directory, request, name, has_finished_run):
    if has_finished_run:
        request.getfixturevalue("finished_output")
    output_directory.mkdir(exist_ok=True)
    (output_directory / name).write_text("the user's file")
    assert f"{name} exists" in get_error_message("adapt", adapt_flags)
    assert (output_directory / name).read_text() == "the user's file"
