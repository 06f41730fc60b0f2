"""Distributing batches over replicas, or splitting them when out of memory, does not change the output."""

import torch
from helpers import assert_same_hypotheses, get_installed_command, run_command, run_process
from process_helpers import TWO_WORKERS

from fairseq.generation.incremental_decoder import IncrementalDecoder


def test_two_replicas_match_one_in_output_and_order(raw, data, adapted):
    flags = f"--path {adapted} -s de -t en --batch-size 3"
    expected = run_command("generate", data, flags)
    actual = run_process(get_installed_command("generate", data, flags, TWO_WORKERS))
    assert_same_hypotheses(actual, expected)
    assert actual.last_line == expected.last_line
    translated = run_process(get_installed_command("translate", flags, TWO_WORKERS, "--input", raw / "test.de"))
    assert translated.stdout.splitlines() == expected.get_texts()


def test_search_splits_its_batch_when_out_of_memory(data, adapted, monkeypatch):
    expected = run_command("generate", data, "-s de -t en --path", adapted)
    compute_logits = IncrementalDecoder.compute_logits

    def compute_with_limit(self, tokens, positions, row_counts):
        if len(row_counts) > 3 and positions.max() > 1:
            raise torch.OutOfMemoryError
        return compute_logits(self, tokens, positions, row_counts)

    monkeypatch.setattr(IncrementalDecoder, "compute_logits", compute_with_limit)
    assert_same_hypotheses(run_command("generate", data, "-s de -t en --path", adapted), expected)
