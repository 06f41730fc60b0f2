"""Twelve directions in one call, compared with the same lines in one direction. Every translation has 15 tokens."""

import shutil
from functools import partial
from itertools import permutations

from scripts.benchmark import jobs
from scripts.benchmark.comparisons import Comparison, measure_best
from scripts.benchmark.decoding import measure_translation
from scripts.benchmark.workspace import Workspace

_LANGUAGES = ("de", "en", "fr", "it")  # all use the German text, so that both runs have the same workload
_PAIRS = [f"{source}-{target}" for source, target in permutations(_LANGUAGES, 2)]
_MODEL = "mixed/adapted/checkpoint_last.pt"


def compare_mixed_batches(workspace: Workspace) -> list[Comparison]:
    if not (workspace.directory / _MODEL).exists():
        _train_model(workspace)
    path = str(workspace.get_text_path("test.de"))
    settings = {"model": _MODEL, "data": ".", "source_path": path, "reference_path": path, "length": 15}
    measure_api = partial(measure_translation, workspace, jobs.translate_with_api, **settings)
    comparisons = []
    for line_count, repeat_count in ((24, 10), (120, 3), (1000, 1)):
        for label, options in {"float32": {}, "`--int8`": {"int8": True}}.items():
            measure = partial(measure_api, options=options, line_count=line_count, repeat_count=repeat_count)
            runs = {"mixed": partial(measure, pairs=_PAIRS), "single": measure}
            best = measure_best(workspace.arguments.rounds, runs)
            title = f"{line_count:,} lines, {label}"
            comparisons.append(Comparison(title, best["mixed"], "one direction", best["single"], 0.8))
    return comparisons


def _train_model(workspace: Workspace) -> None:
    (workspace.directory / "mixed").mkdir(exist_ok=True)
    for language in _LANGUAGES:
        shutil.copyfile(workspace.get_text_path("train.de-en.de"), workspace.directory / f"mixed/train.{language}")
    pair_flags = f"--lang-pairs {','.join(_PAIRS)}"
    workspace.toolkit.run("preprocess", f"{pair_flags} --trainpref mixed/train --destdir mixed/data-bin")
    flags = (
        f"mixed/data-bin {workspace.training_flags} {pair_flags} --share-encoders --decoder-langtok "
        "--max-tokens 100 --max-update 1 --no-save-optimizer-state"
    )
    workspace.toolkit.run("train", f"{flags} --save-dir mixed/parent")
    finetune_flags = "--finetune --finetune-from-model mixed/parent/checkpoint_last.pt"
    workspace.toolkit.run("train", f"{flags} {finetune_flags} --save-dir mixed/adapted")
