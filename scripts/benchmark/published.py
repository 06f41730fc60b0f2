"""LoRA training and beam search at NLLB-600M's size. The weights are random, so every translation has 20 tokens."""

import shutil
from collections.abc import Callable
from functools import partial

from scripts.benchmark import jobs
from scripts.benchmark.comparisons import Comparison, Measurement, measure_best, select_fastest
from scripts.benchmark.decoding import measure_translation
from scripts.benchmark.peer_published import SOURCE, TARGET
from scripts.benchmark.rates import read_training_rate
from scripts.benchmark.workspace import Workspace

_MODEL, _DATA, _ADAPTED_MODEL = "published/model", "published/data-bin", "published/adapted/checkpoint_last.pt"
_CTRANSLATE2_MODEL, _BATCHES = "published/ctranslate2", "published/batches.json"
_LORA_RANK, _OUTPUT_LENGTH, _WARMUP_UPDATES = 16, 20, 1
_TRAINING_FLAGS = f"""{_DATA} --finetune --finetune-from-model {_MODEL} --lora-rank {_LORA_RANK} --disable-validation
    --log-format json --log-interval 1 --distributed-world-size 1"""


def compare_nllb(workspace: Workspace) -> list[Comparison]:
    if not (workspace.directory / _ADAPTED_MODEL).exists():
        _prepare_models(workspace)
    return [*_compare_training(workspace), *_compare_decoding(workspace)]


def _prepare_models(workspace: Workspace) -> None:
    toolkit = workspace.toolkit
    (workspace.directory / "published").mkdir(exist_ok=True)
    text_paths = {"de": f"published/train.{SOURCE}", "en": f"published/train.{TARGET}"}
    for language, path in text_paths.items():
        shutil.copyfile(workspace.get_text_path(f"train.de-en.{language}"), workspace.directory / path)
    toolkit.run_job(jobs.write_nllb_model, model=_MODEL, text_paths=list(text_paths.values()))
    flags = f"--pretrained {_MODEL} -s {SOURCE} -t {TARGET} --trainpref published/train --destdir {_DATA}"
    toolkit.run("preprocess", flags)
    if workspace.has_ctranslate2:
        toolkit.run_job(jobs.convert_pretrained_model, model=_MODEL, output_directory=_CTRANSLATE2_MODEL)
    toolkit.run("train", f"{_TRAINING_FLAGS} --max-tokens 100 --max-update 2 --save-dir published/adapted")


def _compare_training(workspace: Workspace) -> list[Comparison]:
    toolkit = workspace.toolkit
    updates = _WARMUP_UPDATES + (workspace.arguments.updates or 2)
    flags = f"{_TRAINING_FLAGS} --max-update {updates} --no-save --save-dir unused"
    toolkit.run_job(jobs.write_batches, flags=flags, updates=updates, path=_BATCHES)
    run_peer = partial(toolkit.run_job, jobs.train_peft, model=_MODEL, batches=_BATCHES, rank=_LORA_RANK)
    runs = {
        "lora": lambda: read_training_rate(toolkit.run("train", flags), _WARMUP_UPDATES),
        "peer": lambda: read_training_rate(run_peer(), _WARMUP_UPDATES),
    }
    best = measure_best(workspace.arguments.rounds, runs)
    checkpointed = read_training_rate(toolkit.run("train", f"{flags} --checkpoint-activations"), _WARMUP_UPDATES)
    return [
        Comparison("LoRA training", best["lora"], "peft, bfloat16", best["peer"], 2),
        Comparison("With `--checkpoint-activations`", checkpointed, "peft, bfloat16", best["peer"]),
    ]


def _compare_decoding(workspace: Workspace) -> list[Comparison]:
    path = str(workspace.get_text_path("test.de"))
    measure = partial(
        measure_translation,
        workspace,
        source_path=path,
        reference_path=path,
        line_count=workspace.arguments.sentences or 32,
        length=_OUTPUT_LENGTH,
        warmup_line_count=2,
    )

    def measure_api(**options: object) -> Measurement:
        options |= {"source_lang": SOURCE, "target_lang": TARGET}
        return measure(jobs.translate_with_api, model=_ADAPTED_MODEL, data=".", options=options)

    measure_transformers = partial(measure, jobs.translate_nllb_with_transformers, model=_MODEL, precision="bfloat16")
    runs: dict[str, Callable[[], Measurement]] = {
        "float32": measure_api,
        "int8": partial(measure_api, int8=True),
        "shortlist": partial(measure_api, int8=True, target_pieces="published/train"),
        "transformers": partial(measure_transformers, batch_size=32),
    }
    if workspace.has_ctranslate2:
        runs["ctranslate2"] = partial(
            measure,
            jobs.translate_nllb_with_ctranslate2,
            model=_MODEL,
            converted_model=_CTRANSLATE2_MODEL,
            worker_count=workspace.core_count,
            batch_size=16,
        )
    best = measure_best(workspace.arguments.rounds, runs)
    peer_name = "transformers, bfloat16"
    best_peer = select_fastest([best["transformers"], measure_transformers(batch_size=8)])
    return [
        Comparison("Beam search, float32", best["float32"], peer_name, best_peer),
        Comparison("`--int8`", best["int8"], peer_name, best_peer, 4),
        Comparison("`--int8` with `--target-pieces`", best["shortlist"], peer_name, best_peer),
        Comparison("`--int8`", best["int8"], "CTranslate2 int8", best.get("ctranslate2")),
    ]
