"""Beam search and LoRA training with real T5 models, against CTranslate2 and peft."""

from collections.abc import Callable
from functools import partial

from scripts.benchmark import jobs
from scripts.benchmark.comparisons import Comparison, Measurement, measure_best, select_fastest_by_prefix
from scripts.benchmark.decoding import measure_translation
from scripts.benchmark.rates import read_training_rate
from scripts.benchmark.workspace import Workspace, quote_path

# Each model's number of sentences and of timed updates.
_WORKLOADS = {"google-t5/t5-small": (200, 4), "google-t5/t5-base": (64, 2)}
_BEAM, _LORA_RANK, _WARMUP_UPDATES = 4, 16, 1
_PEER_BATCH_SIZES = 16, 32


def compare_t5(workspace: Workspace) -> list[Comparison]:
    comparisons = []
    for model, (line_count, update_count) in _WORKLOADS.items():
        name = model.partition("/")[2]
        (workspace.directory / name).mkdir(exist_ok=True)
        comparisons += _compare_decoding(workspace, model, name, workspace.arguments.sentences or line_count)
        comparisons += _compare_training(workspace, model, name, workspace.arguments.updates or update_count)
    return comparisons


def _compare_decoding(workspace: Workspace, model: str, name: str, line_count: int) -> list[Comparison]:
    prefix, converted_model = workspace.arguments.t5_text.resolve(), f"{name}/ctranslate2"
    if not (workspace.directory / converted_model).exists():
        workspace.toolkit.run_job(jobs.convert_pretrained_model, model=model, output_directory=converted_model)
    measure = partial(
        measure_translation,
        workspace,
        model=model,
        source_path=f"{prefix}.en",
        reference_path=f"{prefix}.de",
        line_count=line_count,
        warmup_line_count=2,
    )
    options = {"source_lang": "en", "target_lang": "de", "beam": _BEAM, "no_split_sentences": True}
    runs: dict[str, Callable[[], Measurement]] = {
        flag: partial(measure, jobs.translate_with_api, data=".", options=options | {flag: True})
        for flag in ("int8", "fast")
    }
    peer_settings = {"converted_model": converted_model, "worker_count": workspace.core_count, "beam": _BEAM}
    for batch_size in _PEER_BATCH_SIZES:
        job = jobs.translate_t5_with_ctranslate2
        runs[f"peer {batch_size}"] = partial(measure, job, batch_size=batch_size, **peer_settings)
    best = measure_best(workspace.arguments.rounds, runs)
    peer = select_fastest_by_prefix(best, "peer")
    return [
        Comparison(f"{name}, `--{flag}`", best[flag], "CTranslate2 int8", peer, target)
        for flag, target in (("int8", 1.5), ("fast", 2))
    ]


def _compare_training(workspace: Workspace, model: str, name: str, update_count: int) -> list[Comparison]:
    toolkit, updates, batches = workspace.toolkit, _WARMUP_UPDATES + update_count, f"{name}/batches.json"
    if not (workspace.directory / name / "data-bin").exists():
        prefix = quote_path(workspace.arguments.t5_text)
        toolkit.run("preprocess", f"--pretrained {model} -s en -t de --trainpref {prefix} --destdir {name}/data-bin")
    flags = f"""{name}/data-bin --finetune --finetune-from-model {model} --lora-rank {_LORA_RANK} --dropout 0
        --max-tokens 1000 --max-update {updates} --disable-validation --no-save --save-dir unused
        --log-format json --log-interval 1 --distributed-world-size 1"""
    toolkit.run_job(jobs.write_batches, flags=flags, updates=updates, path=batches)
    run_peer = partial(toolkit.run_job, jobs.train_peft, model=model, batches=batches, rank=_LORA_RANK)
    runs = {
        "default": lambda: read_training_rate(toolkit.run("train", flags), _WARMUP_UPDATES),
        "int8": lambda: read_training_rate(toolkit.run("train", f"{flags} --int8"), _WARMUP_UPDATES),
        "peer": lambda: read_training_rate(run_peer(), _WARMUP_UPDATES),
    }
    best = measure_best(workspace.arguments.rounds, runs)
    return [
        Comparison(f"{name}, LoRA training", best["default"], "peft", best["peer"], 2.5),
        Comparison(f"{name}, LoRA training with `--int8`", best["int8"], "peft", best["peer"], 2.5),
    ]
