"""fairseq-serve's throughput and latency, with one sentence in each request, from this process over loopback."""

import asyncio
import json
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from scripts.benchmark import jobs
from scripts.benchmark.commands import format_table
from scripts.benchmark.comparisons import (
    Comparison,
    Measurement,
    format_comparisons,
    measure_best,
    select_fastest_by_prefix,
)
from scripts.benchmark.decoding import measure_translation
from scripts.benchmark.load_client import measure_rate
from scripts.benchmark.serving_setup import (
    CLIENT_COUNT,
    ServedModel,
    create_variants,
    list_models,
    prepare_adapter,
    read_source_lines,
    start_server,
)
from scripts.benchmark.workspace import Workspace

_MODES = ("int8", "fast")
_ADAPTER_COUNT = 100
_ADAPTER_NOISE = 1e-4  # makes the weights differ, but hardly the translations
_WARMUP_COUNT, _LATENCY_LINE_COUNT = 8, 50
_TARGET_OVERHEAD_MS = 10


def _measure_clients(port: int, model: ServedModel, lines: Sequence[str], adapters: Sequence[str]) -> Measurement:
    """The lines are assigned to `adapters` round-robin, and the warm-up uses each of them."""
    requests = list(map(model.format_request, lines, cycle(adapters)))
    warmup_count = max(_WARMUP_COUNT, len(adapters))
    return Measurement(asyncio.run(measure_rate(port, requests, CLIENT_COUNT, warmup_count)), "sentences/s")


def _measure_api(
    workspace: Workspace, model: ServedModel, adapter_path: Path, mode: str, **workload: Any
) -> Measurement:
    text_path = str(workspace.get_text_path(f"test.{model.source}"))
    options = model.api_options | {mode: True, "adapters": [str(adapter_path)]}
    settings = {"model": model.path, "data": ".", "source_path": text_path, "reference_path": text_path}
    measurement = measure_translation(workspace, jobs.translate_with_api, options=options, **settings, **workload)
    return Measurement(measurement.value, measurement.unit)


def _list_peer_runs(workspace: Workspace, model: ServedModel, lines: list[str]) -> dict[str, Callable[[], Measurement]]:
    converted_model = f"{model.name}/ctranslate2" if model.is_pretrained else "ctranslate2"
    if not (workspace.directory / converted_model).exists():
        run_job = partial(workspace.toolkit.run_job, model=model.path, output_directory=converted_model)
        if model.is_pretrained:
            run_job(jobs.convert_pretrained_model)
        else:
            run_job(jobs.convert_to_ctranslate2, data="data-bin")

    def measure_peer(worker_count: int, max_sentences: int, batch_size: int) -> Measurement:
        settings = {
            "converted_model": converted_model,
            "t5_model": model.path if model.is_pretrained else None,
            "beam": model.beam,
            "worker_count": worker_count,
            "thread_count": workspace.core_count // worker_count,
            "max_sentences": max_sentences,
            "batch_size": batch_size,
        }
        with workspace.toolkit.run_server("scripts.benchmark.peer_server", json.dumps(settings)) as port:
            note = f"{worker_count} workers, batches of {batch_size}"
            return _measure_clients(port, model, lines, [""])._replace(note=note)

    core_count, share = workspace.core_count, max(CLIENT_COUNT // workspace.core_count, 2)
    settings = [(core_count, 1, 1), (1, 1, 1), (core_count, share, share), (core_count, share, share // 2)]
    settings.append((1, CLIENT_COUNT, CLIENT_COUNT // 2))
    return {
        f"{'single' if setting[1] == 1 else 'batched'} {setting}": partial(measure_peer, *setting)
        for setting in settings
    }


def _compare_model_throughput(workspace: Workspace, model: ServedModel) -> list[Comparison]:
    lines, adapter_path = read_source_lines(workspace, model), prepare_adapter(workspace, model, model.adapter_size)

    def measure_server(mode: str) -> Measurement:
        with start_server(workspace, model, adapter_path.parent, f"--{mode}") as port:
            return _measure_clients(port, model, lines, [adapter_path.stem])

    runs = _list_peer_runs(workspace, model, lines) if workspace.has_ctranslate2 else {}
    for mode in _MODES:
        runs[mode] = partial(measure_server, mode)
        runs[f"offline {mode}"] = partial(_measure_api, workspace, model, adapter_path, mode, line_count=len(lines))
    best, comparisons = measure_best(workspace.arguments.rounds, runs), []
    for mode in _MODES:
        compare = partial(Comparison, f"{model.name}, `--{mode}`, {CLIENT_COUNT} clients", best[mode])
        if workspace.has_ctranslate2:
            single, batched = (select_fastest_by_prefix(best, prefix) for prefix in ("single", "batched"))
            comparisons.append(compare("CTranslate2 int8, a call for each request", single, 3))
            comparisons.append(compare("CTranslate2 int8 with dynamic batching", batched))
        comparisons.append(compare("offline", best[f"offline {mode}"], 0.8))
    return comparisons


def compare_throughput(workspace: Workspace) -> str:
    """fairseq-serve runs with an adapter, which CTranslate2 does not support."""
    return format_comparisons(
        [comparison for model in list_models(workspace) for comparison in _compare_model_throughput(workspace, model)]
    )


def compare_adapter_counts(workspace: Workspace) -> str:
    """All the adapters fit the cache."""
    comparisons = []
    for model in list_models(workspace):
        lines, adapter_path = read_source_lines(workspace, model), prepare_adapter(workspace, model, model.adapter_size)
        names = list(map(str, range(min(_ADAPTER_COUNT, len(lines)))))
        with (
            create_variants(workspace, adapter_path, len(names), _ADAPTER_NOISE) as directory,
            start_server(workspace, model, directory, "--int8 --adapter-cache-mb 4096") as port,
        ):
            measure = partial(_measure_clients, port, model, lines)
            runs = {"one": partial(measure, names[:1]), "many": partial(measure, names)}
            best = measure_best(workspace.arguments.rounds, runs)
        title = f"{model.name}, `--int8`, {CLIENT_COUNT} clients, {len(names)} adapters"
        comparisons.append(Comparison(title, best["many"], "one adapter", best["one"], 0.85))
    return format_comparisons(comparisons)


def _measure_latency(workspace: Workspace, model: ServedModel, adapter_path: Path, lines: list[str]) -> Measurement:
    requests = [model.format_request(line, adapter_path.stem) for line in lines]
    with start_server(workspace, model, adapter_path.parent, "--int8") as port:
        return Measurement(1000 / asyncio.run(measure_rate(port, requests, 1, _WARMUP_COUNT)), "ms")


def compare_latency(workspace: Workspace) -> str:
    rows = []
    for model in list_models(workspace):
        lines = read_source_lines(workspace, model)[:_LATENCY_LINE_COUNT]
        adapter_path = prepare_adapter(workspace, model, model.adapter_size)
        workload = {"one_at_a_time": True, "line_count": len(lines)}
        runs: dict[str, Callable[[], Measurement]] = {
            "server": partial(_measure_latency, workspace, model, adapter_path, lines),
            "api": partial(_measure_api, workspace, model, adapter_path, "int8", **workload),
        }
        server, api = measure_best(workspace.arguments.rounds, runs).values()
        difference = f"{server.value - api.value:+.1f} ms"
        rows.append([f"{model.name}, `--int8`, one client", server, api, difference, f"{_TARGET_OVERHEAD_MS} ms"])
    return format_table(["Work", "fairseq-serve", "Python API", "Difference", "Target"], rows)
