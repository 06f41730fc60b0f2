"""AB-Net on the CPU, compared with a plain float32 implementation on transformers' BERT."""

import shlex
from collections.abc import Callable
from functools import partial

from scripts.benchmark import jobs
from scripts.benchmark.comparisons import Comparison, Measurement, measure_best, select_fastest_by_prefix
from scripts.benchmark.decoding import measure_translation
from scripts.benchmark.rates import read_training_rate
from scripts.benchmark.workspace import Workspace, quote_path

_PEER_NAME = "plain transformers"
_WARMUP_UPDATES = 2
_COMMON_FLAGS = "--cpu --disable-validation --log-format json --log-interval 1"
# A decoder of BERT's size. Its weights are random, so the output length is fixed at the mean reference length.
_AUTOREGRESSIVE_FLAGS = """--arch bert_encoder_transformer --adapter-dimension 512 --decoder-layers 12
    --decoder-embed-dim 768 --decoder-ffn-embed-dim 3072 --decoder-attention-heads 12
    --share-decoder-input-output-embed"""
_OUTPUT_LENGTH = 14


def compare_abnet(workspace: Workspace) -> list[Comparison]:
    return [_compare_training(workspace), *_compare_decoding(workspace)]


def _compare_training(workspace: Workspace) -> Comparison:
    """Uses the paper's batch size of 2,000 tokens."""
    directory, toolkit = workspace.arguments.abnet, workspace.toolkit
    updates = _WARMUP_UPDATES + (workspace.arguments.updates or 3)
    data, model = quote_path(directory / "data-bin"), quote_path(directory / "abnet/checkpoint_last.pt")
    flags = (
        f"{data} --finetune-from-model {model} {_COMMON_FLAGS} "
        f"--label-smoothing 0.1 --lr 1e-6 --max-tokens 2000 --max-update {updates} --no-save --save-dir unused"
    )
    run_peer = partial(toolkit.run_job, jobs.train_plain_abnet, flags=flags, updates=updates)
    runs = {
        "abnet": lambda: read_training_rate(toolkit.run("train", flags), _WARMUP_UPDATES),
        "peer": lambda: read_training_rate(run_peer(), _WARMUP_UPDATES),
    }
    best = measure_best(workspace.arguments.rounds, runs)
    return Comparison("AB-Net training", best["abnet"], _PEER_NAME, best["peer"], 3)


def _train_autoregressive_model(workspace: Workspace, abnet_model: str) -> str:
    """Train for one update with the source BERT of `abnet_model`, and return the checkpoint's path."""
    bert_name = workspace.toolkit.run_job(jobs.read_source_bert_name, model=abnet_model).parse_report()["name"]
    flags = (
        f"{quote_path(workspace.arguments.abnet / 'data-bin')} --bert-model-name {shlex.quote(bert_name)} "
        f"{_AUTOREGRESSIVE_FLAGS} {_COMMON_FLAGS} "
        "--max-tokens 100 --max-update 1 --no-save-optimizer-state --save-dir left-to-right"
    )
    workspace.toolkit.run("train", flags)
    return "left-to-right/checkpoint_last.pt"


def _compare_decoding(workspace: Workspace) -> list[Comparison]:
    directory = workspace.arguments.abnet.resolve()
    line_count = workspace.arguments.sentences or 100
    model = f"{directory}/abnet/checkpoint_last.pt"
    autoregressive_model = _train_autoregressive_model(workspace, model)
    measure = partial(
        measure_translation,
        workspace,
        model=model,
        source_path=f"{directory}/data-bin/test.de-en.de.txt",
        reference_path=f"{directory}/data-bin/test.de-en.en.txt",
        line_count=line_count,
        lowercase=True,
    )
    measure_api = partial(measure, jobs.translate_with_api, data=".")
    int8_options = {"cpu": True, "int8": True}
    measure_latency = partial(measure_api, options=int8_options, one_at_a_time=True, line_count=min(line_count, 40))
    runs: dict[str, Callable[[], Measurement]] = {
        "float32": partial(measure_api, options={"cpu": True}),
        "int8": partial(measure_api, options=int8_options),
        "10 passes": measure_latency,
        "4 passes": partial(measure_latency, options=int8_options | {"mask_pred_iter": 4}),
        "beam": partial(measure_latency, model=autoregressive_model, length=_OUTPUT_LENGTH),
    }
    for batch_size in (10, 34):
        runs[f"peer {batch_size}"] = partial(measure, jobs.translate_with_plain_abnet, batch_size=batch_size)
    best = measure_best(workspace.arguments.rounds, runs)
    best_peer = select_fastest_by_prefix(best, "peer")
    return [
        Comparison("Mask-predict, float32", best["float32"], _PEER_NAME, best_peer),
        Comparison("Mask-predict, `--int8`", best["int8"], _PEER_NAME, best_peer, 4),
        Comparison("One sentence, `--int8`, 10 passes", best["10 passes"], "beam search", best["beam"]),
        Comparison("One sentence, `--int8`, 4 passes", best["4 passes"], "beam search", best["beam"]),
    ]
