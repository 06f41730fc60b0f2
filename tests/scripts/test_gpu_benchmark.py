"""The GPU benchmark's arithmetic and process handling. Its --smoke-test runs the whole flow, which takes minutes."""

import json
from contextlib import closing

import pytest
from helpers import ROOT

from scripts.benchmark.commands import CommandError, ProcessResult, Toolkit
from scripts.benchmark.comparisons import Measurement
from scripts.benchmark.gpu import baseline, corpus, measurements
from scripts.benchmark.gpu.preloading import PreloadingToolkit
from scripts.benchmark.gpu.table import Peer, Row, measure_rows


def test_training_rate_excludes_the_warmup():
    records = [(30.0, 1), (40.0, 1), (41.0, 100), (42.0, 300)]  # (timestamp, tokens per update)
    run = ProcessResult([(seconds, f"train_inner | {json.dumps({'wpb': wpb})}") for seconds, wpb in records], 50, 1)
    assert measurements.TrainingWindow(100, 100, 50).read_rate(run) == Measurement(50 * 400 / 2, "target tokens/s")


def test_failed_measurement_does_not_affect_other_cells(capsys):
    error = CommandError("exit status 1", ProcessResult([(0, "illegal memory access")], 1, 1))

    def raise_error():
        raise error

    peer = Peer("peer", lambda: Measurement(60, "ms"))
    table, has_failures = measure_rows(
        [
            Row("broken", raise_error, peer, 2),
            Row("dependent", raise_error),
            Row("working", lambda: Measurement(20, "ms"), peer, 2),
        ]
    )
    assert has_failures
    assert table.splitlines()[2:] == [
        "| broken | FAILED | peer: 60 ms |  | 2 |",
        "| dependent | FAILED in a prerequisite |  |  |  |",
        "| working | 20 ms | peer: 60 ms | 3.00 | 2 |",
    ]
    assert capsys.readouterr().err.count("illegal memory access") == 1


def test_missing_peer_is_not_a_failure():
    table, has_failures = measure_rows(
        [Row("work", lambda: Measurement(20, "ms"), Peer("peer", None, "not installed"), 2)]
    )
    assert not has_failures
    assert "| work | 20 ms | peer: not installed |  | 2 |" in table


def test_fastest_completed_pass_is_reported_when_a_larger_batch_size_fails(monkeypatch):
    passes = [(0.004, 8), (0.001, 16), (0.002, 32)]
    lines = [(0, json.dumps({"seconds_per_sentence": seconds, "batch_size": size})) for seconds, size in passes]

    def run_job(*arguments, **settings):
        raise CommandError("out of memory", ProcessResult(lines, 1, 1))

    monkeypatch.setattr(measurements, "run_job", run_job)
    measurement = measurements.measure_translation(None, "translate_ctranslate2", batch_sizes=[8, 16, 32, 64])
    assert measurement.value == 1000
    assert measurement.note == "failed after batch size 32, batch size 16"
    with pytest.raises(CommandError):
        measurements.measure_translation(None, "translate_with_api")


def test_preloaded_processes_run_the_given_checkout(tmp_path):
    package = tmp_path / "checkout/fairseq"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "cli.py").write_text(
        "import sys\nprint(sys.argv[1:], 'wave' in sys.modules)\nsys.exit('--fail' in sys.argv)"
    )
    with closing(PreloadingToolkit(tmp_path, checkout=package.parent, modules=["wave"])) as toolkit:
        with pytest.raises(CommandError, match=r"(?s)exit status 1.*\['train', '--fail'\]"):
            toolkit.run("train", "--fail")
        assert [line for _, line in toolkit.run("train", "'a b'").lines] == ["['train', 'a b'] True"]


def test_process_is_killed_after_the_timeout(tmp_path):
    (tmp_path / "hang.py").write_text("import signal\nsignal.pause()")
    with pytest.raises(CommandError, match="timeout after"):
        Toolkit(tmp_path, timeout=0.2).run_module("hang")


def test_without_git_history_the_baseline_is_the_reference_backend(monkeypatch, tmp_path):
    monkeypatch.setenv("GIT_DIR", str(tmp_path))
    fallback = baseline.find_baseline(None, tmp_path / "baseline")
    assert fallback.checkout == ROOT.resolve()
    assert fallback.flags == "--backend reference"


def test_synthetic_text_is_parallel_with_realistic_lengths(tmp_path):
    corpus.write_synthetic(tmp_path, 1000)
    source_lengths, target_lengths = (
        [len(line.split()) for line in corpus.read_lines(tmp_path / corpus.SUBWORDS / f"train.{language}")]
        for language in ("de", "en")
    )
    assert source_lengths == target_lengths
    assert 21 < sum(source_lengths) / 1000 < 26
