"""Reading throughput from the output of a training or generation command."""

import re

from scripts.benchmark.commands import ProcessResult
from scripts.benchmark.comparisons import Measurement


def read_training_rate(run: ProcessResult, warmup_updates: int, log_interval: int = 1) -> Measurement:
    """Target tokens per second of wall time, from the end of update `warmup_updates` to the last log record.

    `warmup_updates` is a positive multiple of `log_interval`. A record's "wpb" is the mean over its interval.
    """
    (start, _), *records = run.parse_updates()[warmup_updates // log_interval - 1 :]
    token_count = log_interval * sum(float(record["wpb"]) for _, record in records)
    return Measurement(token_count / (records[-1][0] - start), "target tokens/s", run.gigabytes)


def read_generation_rate(run: ProcessResult) -> Measurement:
    """The rate that fairseq-generate logs. Upstream times only the search; this project times all after loading."""
    rate = float(re.findall(r"([\d.]+) sentences/s", "\n".join(line for _, line in run.lines))[-1])
    return Measurement(rate, "sentences/s", run.gigabytes, f"{run.seconds:.1f} s in total")
