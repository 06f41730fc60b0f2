"""One round of the training and decoding comparisons on workloads that were not used for tuning."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

from scripts.benchmark import jobs
from scripts.benchmark.commands import format_table
from scripts.benchmark.comparisons import Measurement, select_fastest
from scripts.benchmark.decoding import measure_translation
from scripts.benchmark.training import measure_training
from scripts.benchmark.workspace import ADAPTED_PATH, PARENT_PATH, Workspace, quote_path

_TOKENIZER_FLAGS = "--sentencepiece-model data-bin/sentencepiece.model"
_MODEL_SIZES = {"Base size": (512, 2048, 8), "Big size": (1024, 4096, 16)}  # embed_dim, ffn_dim, head_count


def measure_variations(workspace: Workspace) -> str:
    rows = [_measure_long_sentences(workspace, prefix) for prefix in workspace.arguments.long_text]
    rows.append(_measure_large_vocabulary(workspace))
    rows += [_measure_model_size(workspace, title, *sizes) for title, sizes in _MODEL_SIZES.items()]
    rows.append(["Ten times the input", "", *_measure_decoding(workspace, ADAPTED_PATH, PARENT_PATH, copy_count=10)])
    _remove_outputs(workspace)
    header = ["Work", "Training, target tokens/s", "CTranslate2 int8, sentences/s", "`--int8`", "`--fast`"]
    return format_table(header, rows)


def _format_cell(measurement: Measurement, peer_measurement: Measurement | None = None) -> str:
    speedup = f"{measurement.speed / peer_measurement.speed:.1f} times; " if peer_measurement else ""
    return f"{measurement.value:,.0f} ({speedup}{measurement.gigabytes:.1f} GB)"


def _measure_training(workspace: Workspace, data: str, extra_flags: str = "") -> str:
    measure = partial(measure_training, workspace, data=data, updates=2, extra_flags=extra_flags, warmup_updates=2)
    if not workspace.upstream:
        return _format_cell(measure(workspace.toolkit))
    upstream = measure(workspace.upstream)
    return f"{_format_cell(measure(workspace.toolkit), upstream)}; upstream {_format_cell(upstream)}"


def _measure_decoding(
    workspace: Workspace,
    adapted_model: str,
    parent_model: str,
    data: str = "data-bin",
    include_fast: bool = True,
    **workload: Any,
) -> list[str]:
    """Return the cells for CTranslate2, --int8 and --fast."""
    measure = partial(measure_translation, workspace, **workload)
    best_peer = None
    if workspace.has_ctranslate2:
        model = "varied/ctranslate2"
        workspace.toolkit.run_job(jobs.convert_to_ctranslate2, model=parent_model, data=data, output_directory=model)
        measure_peer = partial(measure, jobs.translate_with_ctranslate2, model=model, worker_count=workspace.core_count)
        batch_sizes = [48] if "copy_count" in workload else [16, 48]
        best_peer = select_fastest(measure_peer(batch_size=batch_size) for batch_size in batch_sizes)
    measure_api = partial(measure, jobs.translate_with_api, model=adapted_model, data=data)
    return [
        _format_cell(best_peer) if best_peer else "",
        _format_cell(measure_api(options={"int8": True}), best_peer),
        _format_cell(measure_api(options={"fast": True}), best_peer) if include_fast else "",
    ]


def _remove_outputs(workspace: Workspace) -> None:
    shutil.rmtree(workspace.directory / "varied", ignore_errors=True)


def _measure_long_sentences(workspace: Workspace, prefix: Path) -> list[str]:
    """The model was trained only on captions, so the output length is fixed at 40 tokens."""
    _remove_outputs(workspace)
    # Upstream requires a validation set even if validation is disabled.
    splits = f"--trainpref {quote_path(prefix)} --validpref {quote_path(prefix)}"
    workspace.toolkit.run("preprocess", f"--lang-pairs de-en {splits} {_TOKENIZER_FLAGS} --destdir varied")
    training_cell = _measure_training(workspace, "varied", "--lang-pairs de-en")
    decoding_cells = _measure_decoding(
        workspace, ADAPTED_PATH, PARENT_PATH, source_path=f"{prefix.resolve()}.de", line_count=300, length=40
    )
    return [f"Long sentences: {prefix.parent.name}", training_cell, *decoding_cells]


def _measure_large_vocabulary(workspace: Workspace) -> list[str]:
    """Pads the trained model's embeddings with zero rows, which cost as much as trained rows."""
    _remove_outputs(workspace)
    directory, toolkit = workspace.directory, workspace.toolkit
    # The data-bin has no raw training text, and the test set is large enough.
    for pair, language in (("de-en", "de"), ("fr-en", "fr"), ("de-en", "en")):
        shutil.copyfile(directory / f"data-bin/test.{pair}.{language}.txt", directory / f"sample.{language}")
    flags = f"--lang-pairs de-en,fr-en --trainpref sample --validpref sample {_TOKENIZER_FLAGS} --padding-factor 32000"
    toolkit.run("preprocess", f"{flags} --destdir varied")
    for model, name in ((PARENT_PATH, "parent"), (ADAPTED_PATH, "adapted")):
        toolkit.run_job(jobs.pad_embeddings, model=model, vocabulary_size=32000, output_path=f"varied/{name}.pt")
    decoding_cells = _measure_decoding(workspace, "varied/adapted.pt", "varied/parent.pt", "varied")
    return ["32,000 subwords", _measure_training(workspace, "varied"), *decoding_cells]


def _measure_model_size(workspace: Workspace, title: str, embed_dim: int, ffn_dim: int, head_count: int) -> list[str]:
    """The weights are random, so the output length is fixed at 15 tokens and the pruning of --fast is not measured."""
    _remove_outputs(workspace)
    model_flags = " ".join(
        f"--{side}-embed-dim {embed_dim} --{side}-ffn-embed-dim {ffn_dim} --{side}-attention-heads {head_count}"
        for side in ("encoder", "decoder")
    )
    model_flags += " --lang-pairs de-en"
    flags = (
        f"data-bin {workspace.training_flags} {model_flags} --max-tokens 200 --max-update 1 --no-save-optimizer-state"
    )
    parent, adapted = f"varied/{PARENT_PATH}", f"varied/{ADAPTED_PATH}"
    workspace.toolkit.run("train", f"{flags} --save-dir varied/parent")
    workspace.toolkit.run("train", f"{flags} --finetune --finetune-from-model {parent} --save-dir varied/adapted")
    decoding_cells = _measure_decoding(workspace, adapted, parent, include_fast=False, line_count=300, length=15)
    return [title, _measure_training(workspace, "data-bin", model_flags), *decoding_cells]
