"""The earlier version of this project that training is compared with."""

import io
import subprocess
import tarfile
from pathlib import Path
from typing import NamedTuple

from scripts.benchmark.commands import ROOT

BASELINE_COMMIT = "94ebcde"  # the last one without a CUDA back end


class Baseline(NamedTuple):
    name: str
    checkout: Path
    flags: str = ""  # for fairseq-train


def find_baseline(checkout: Path | None, output_directory: Path) -> Baseline:
    """`checkout` if given, else BASELINE_COMMIT extracted into `output_directory`, else our reference back end."""
    if checkout:
        return Baseline(f"checkout {checkout.resolve().name}", checkout.resolve())
    try:
        command = ["git", "archive", BASELINE_COMMIT, "fairseq"]
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return Baseline(f"`--backend reference` (git cannot extract {BASELINE_COMMIT})", ROOT, "--backend reference")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(output_directory, filter="data")
    return Baseline(f"commit {BASELINE_COMMIT}", output_directory)
