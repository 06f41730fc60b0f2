"""Training throughput with the recipe's flags and model size."""

from functools import partial

from scripts.benchmark import jobs
from scripts.benchmark.commands import Toolkit
from scripts.benchmark.comparisons import Comparison, Measurement, measure_best
from scripts.benchmark.rates import read_training_rate
from scripts.benchmark.workspace import PARENT_PATH, Workspace

_WARMUP_UPDATES = 4  # not timed, because they allocate memory and load kernels


def _build_flags(workspace: Workspace, data: str, total_updates: int, extra_flags: str = "") -> str:
    run_flags = f"--log-interval 1 --no-save --save-dir unused --max-update {total_updates}"
    return f"{data} {workspace.training_flags} {run_flags} {extra_flags}"


def measure_training(
    workspace: Workspace,
    toolkit: Toolkit,
    data: str,
    updates: int,
    extra_flags: str = "",
    warmup_updates: int = _WARMUP_UPDATES,
) -> Measurement:
    """Both toolkits order `data` identically, so parent training gets the same batches."""
    run = toolkit.run("train", _build_flags(workspace, data, warmup_updates + updates, extra_flags))
    return read_training_rate(run, warmup_updates)


def _measure_transformers(workspace: Workspace, updates: int) -> Measurement:
    flags = f"data-bin {workspace.training_flags} --no-save --save-dir unused"
    run = workspace.toolkit.run_job(jobs.train_transformers, flags=flags, updates=_WARMUP_UPDATES + updates)
    return read_training_rate(run, _WARMUP_UPDATES)


def _measure_matmul_fraction(workspace: Workspace, updates: int) -> float:
    flags = _build_flags(workspace, "data-bin", _WARMUP_UPDATES + updates)
    return workspace.toolkit.run_job(jobs.measure_matmul_fraction, flags=flags).parse_report()["fraction"]


def compare_training(workspace: Workspace) -> list[Comparison]:
    updates = workspace.arguments.updates or 4
    measure = partial(measure_training, workspace, workspace.toolkit, "data-bin")
    finetune_flags = f"--finetune --finetune-from-model {PARENT_PATH}"
    runs = {
        "parent": partial(measure, updates),
        # An adapter update has only one of the two pairs, so the update counts are doubled.
        "adapters": partial(measure, 2 * updates, finetune_flags, 2 * _WARMUP_UPDATES),
    }
    peer_name, parent_target, adapter_target = "transformers", None, None
    if workspace.has_transformers:
        runs["peer"] = partial(_measure_transformers, workspace, updates)
    elif workspace.upstream:
        peer_name, parent_target, adapter_target = "upstream", 5, 7
        runs["peer"] = partial(measure_training, workspace, workspace.upstream, "data-bin", updates)
    best = measure_best(workspace.arguments.rounds, runs)
    note = f"{_measure_matmul_fraction(workspace, updates):.0%} of the time in matrix multiplications"
    return [
        Comparison("Parent training", best["parent"]._replace(note=note), peer_name, best.get("peer"), parent_target),
        Comparison(
            "`--finetune`", best["adapters"], f"{peer_name}'s parent training", best.get("peer"), adapter_target
        ),
        Comparison("Parent training, `--fp32`", measure(updates, "--fp32"), peer_name, best.get("peer")),
    ]
