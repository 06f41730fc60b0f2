"""Translating the de-en test set with beam 5. fairseq-adapters runs with adapters, which the peers do not support."""

import re
from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

from scripts.benchmark import jobs
from scripts.benchmark.commands import ProcessResult, Toolkit
from scripts.benchmark.comparisons import (
    Comparison,
    Measurement,
    measure_best,
    select_fastest,
    select_fastest_by_prefix,
)
from scripts.benchmark.rates import read_generation_rate
from scripts.benchmark.workspace import ADAPTED_PATH, PARENT_PATH, TASK_FLAGS, Workspace

_SOURCE_PATH, _REFERENCE_PATH = "data-bin/test.de-en.de.txt", "data-bin/test.de-en.en.txt"
_LATENCY_LINE_COUNT = 100  # sentences that are translated one at a time


def _run_generate(toolkit: Toolkit, flags: str) -> ProcessResult:
    return toolkit.run("generate", f"data-bin {TASK_FLAGS} -s de -t en --beam 5 --remove-bpe sentencepiece {flags}")


def _measure_generate(toolkit: Toolkit, flags: str) -> Measurement:
    return read_generation_rate(_run_generate(toolkit, flags))


def _parse_hypotheses(run: ProcessResult) -> set[str]:
    """The H- lines without their scores."""
    return {re.sub(r"\t.*\t", " ", line) for _, line in run.lines if line.startswith("H-")}


def compare_generate_command(workspace: Workspace) -> list[Comparison]:
    """Compare fairseq-generate with upstream's."""
    toolkit, upstream = workspace.toolkit, workspace.upstream
    modes = ["--fp32", "--int8", "--fast"]
    for mode in modes:
        _run_generate(toolkit, f"--path {ADAPTED_PATH} {mode} --num-shards 50")  # compiles the kernels
    runs = {mode: partial(_measure_generate, toolkit, f"--path {ADAPTED_PATH} {mode}") for mode in modes}
    if upstream:
        runs["upstream"] = partial(_measure_generate, upstream, f"--path {PARENT_PATH} --batch-size 128")
    best = measure_best(workspace.arguments.rounds, runs)
    if upstream:
        small_batch_run = _run_generate(upstream, f"--path {PARENT_PATH} --batch-size 32")
        best["upstream"] = select_fastest([best["upstream"], read_generation_rate(small_batch_run)])
        expected = _parse_hypotheses(small_batch_run)
        actual = _parse_hypotheses(_run_generate(toolkit, f"--path {PARENT_PATH}"))
        agreement = f"the parent gives {len(actual & expected)} of upstream's {len(expected)} hypotheses"
        best["--fp32"] = best["--fp32"]._replace(note=f"{best['--fp32'].note}; {agreement}")
    return [
        Comparison("`fairseq-generate`", best["--fp32"], "upstream", best.get("upstream"), 3),
        Comparison("`fairseq-generate --int8`", best["--int8"], "upstream", best.get("upstream")),
        Comparison("`fairseq-generate --fast`", best["--fast"], "upstream", best.get("upstream")),
    ]


def measure_translation(workspace: Workspace, job: Callable[..., jobs.Report], **settings: Any) -> Measurement:
    """Run a translation job, which times text-to-text translation after loading and warm-up."""
    defaults = {
        "source_path": _SOURCE_PATH,
        "reference_path": _REFERENCE_PATH,
        "line_count": workspace.arguments.sentences,
    }
    run = workspace.toolkit.run_job(job, **defaults | settings)
    report = run.parse_report()
    return Measurement(report["value"], report["unit"], run.gigabytes, report["note"])


def compare_python_api(workspace: Workspace) -> list[Comparison]:
    """Compare the Python API with the peer libraries that are installed."""
    measure_api = partial(measure_translation, workspace, jobs.translate_with_api, model=ADAPTED_PATH)
    latency_line_count = min(_LATENCY_LINE_COUNT, workspace.arguments.sentences or _LATENCY_LINE_COUNT)
    latency_workload = {"one_at_a_time": True, "line_count": latency_line_count}
    comparisons = []
    if workspace.has_transformers:
        comparisons.append(_compare_with_transformers(workspace, measure_api))
    if workspace.has_ctranslate2:
        comparisons += _compare_with_ctranslate2(workspace, measure_api, latency_workload)
    else:
        comparisons.append(Comparison("`--fast`", measure_api(options={"fast": True})))
        comparisons.append(Comparison("One sentence", measure_api(**latency_workload)))
    return comparisons


def _compare_with_transformers(workspace: Workspace, measure_api: Callable[..., Measurement]) -> Comparison:
    measure_peer = partial(measure_translation, workspace, jobs.translate_with_transformers, model=PARENT_PATH)
    runs = {"float32": partial(measure_api, options={"fp32": True})}
    for batch_size in (128, 512):
        runs[f"peer {batch_size}"] = partial(measure_peer, batch_size=batch_size)
    best = measure_best(workspace.arguments.rounds, runs)
    return Comparison("`--fp32`", best["float32"], "transformers", select_fastest_by_prefix(best, "peer"))


def _compare_with_ctranslate2(
    workspace: Workspace, measure_api: Callable[..., Measurement], latency_workload: dict[str, Any]
) -> list[Comparison]:
    model = "ctranslate2"
    workspace.toolkit.run_job(jobs.convert_to_ctranslate2, model=PARENT_PATH, data="data-bin", output_directory=model)
    measure_peer = partial(
        measure_translation, workspace, jobs.translate_with_ctranslate2, model=model, worker_count=workspace.core_count
    )
    runs: dict[str, Callable[[], Measurement]] = {
        "float32": measure_api,
        "int8": partial(measure_api, options={"int8": True}),
        "fast": partial(measure_api, options={"fast": True}),
    }
    for batch_size in (24, 48, 96):
        runs[f"batch {batch_size}"] = partial(measure_peer, batch_size=batch_size)
    for batch_size in (8, 24, 48):
        runs[f"shortlist {batch_size}"] = partial(measure_peer, batch_size=batch_size, use_shortlist=True)
    runs["latency"] = partial(measure_api, options={"int8": True}, **latency_workload)
    for thread_count in {1, workspace.core_count}:
        runs[f"threads {thread_count}"] = partial(
            measure_peer, worker_count=1, thread_count=thread_count, **latency_workload
        )
    best = measure_best(workspace.arguments.rounds, runs)
    peer_name, peer_throughput = "CTranslate2 int8", select_fastest_by_prefix(best, "batch")
    return [
        Comparison("float32", best["float32"], peer_name, peer_throughput),
        Comparison("`--int8`", best["int8"], peer_name, peer_throughput, 1.2),
        Comparison("`--fast`", best["fast"], peer_name, peer_throughput, 2),
        Comparison(
            "`--fast`", best["fast"], f"{peer_name} with a shortlist", select_fastest_by_prefix(best, "shortlist")
        ),
        Comparison("One sentence, `--int8`", best["latency"], peer_name, select_fastest_by_prefix(best, "threads"), 1),
    ]


def _measure_first_translation(toolkit: Toolkit, model: str, **environment: str) -> Measurement:
    tokenizer_flags = "--bpe sentencepiece --sentencepiece-model data-bin/sentencepiece.model"
    flags = f"data-bin {TASK_FLAGS} -s de -t en --input one.de {tokenizer_flags} --path {model}"
    run = toolkit.run("interactive", flags, **environment)
    return Measurement(next(seconds for seconds, line in run.lines if line.startswith("D-")), "s", run.gigabytes)


def _measure_help(toolkit: Toolkit) -> Measurement:
    run = toolkit.run("generate", "--help")
    return Measurement(run.seconds, "s", run.gigabytes)


def compare_startup(workspace: Workspace) -> list[Comparison]:
    """Time from process start to the first translated line, with the files in the page cache."""
    first_line = (workspace.directory / _SOURCE_PATH).read_text(encoding="utf-8").splitlines()[0]
    (workspace.directory / "one.de").write_text(first_line + "\n", encoding="utf-8")
    runs = {
        "translation": partial(_measure_first_translation, workspace.toolkit, ADAPTED_PATH),
        "help": partial(_measure_help, workspace.toolkit),
    }
    if workspace.upstream:
        runs["upstream"] = partial(_measure_first_translation, workspace.upstream, PARENT_PATH)
        runs["upstream help"] = partial(_measure_help, workspace.upstream)
    best = measure_best(workspace.arguments.rounds + 1, runs)
    with TemporaryDirectory() as empty_cache:
        cold_start = _measure_first_translation(workspace.toolkit, ADAPTED_PATH, NUMBA_CACHE_DIR=empty_cache)
    return [
        Comparison("Command to first translation", best["translation"], "upstream", best.get("upstream"), 1),
        Comparison("The same once after installing, compiling kernels", cold_start, "upstream", best.get("upstream")),
        Comparison("`--help`", best["help"], "upstream", best.get("upstream help")),
    ]
