"""The rows for transformer_iwslt_de_en. The timed training runs also produce the models that decode."""

from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any, NamedTuple

from scripts.benchmark.commands import ProcessResult, Toolkit
from scripts.benchmark.comparisons import Measurement
from scripts.benchmark.gpu.baseline import find_baseline
from scripts.benchmark.gpu.context import Context
from scripts.benchmark.gpu.corpus import SUBWORDS, WORDS
from scripts.benchmark.gpu.measurements import (
    SMOKE_TEST_WINDOW,
    TrainingWindow,
    measure_training,
    measure_translation,
    run_job,
)
from scripts.benchmark.gpu.table import Peer, Row
from scripts.benchmark.rates import read_generation_rate
from scripts.benchmark.recipe import TRAINING_FLAGS

_DATA, _CTRANSLATE2_MODEL = "data-bin", "ctranslate2"
_MODEL_FLAGS = "-s de -t en --arch transformer_iwslt_de_en --share-all-embeddings"
_SMOKE_TEST_MODEL_FLAGS = " ".join(
    f"--{side}-layers 1 --{side}-embed-dim 128 --{side}-ffn-embed-dim 128 --{side}-attention-heads 2"
    for side in ("encoder", "decoder")
)


class Windows(NamedTuple):
    parent: TrainingWindow
    large_batch: TrainingWindow
    finetune: TrainingWindow


# An epoch has 394 updates at 4096 tokens, and 62 at 32768. Our warm-up lasts at least two epochs, so that every
# batch shape has its CUDA graph. The baseline has no state for each shape, and is ten times slower.
_OUR_WINDOWS = Windows(TrainingWindow(800, 3200, 50), TrainingWindow(150, 150, 50), TrainingWindow(800, 800, 50))
_BASELINE_WINDOWS = Windows(TrainingWindow(20, 100, 20), TrainingWindow(20, 60, 20), TrainingWindow(20, 100, 20))
_MAX_LENGTH, _SINGLE_SENTENCE_COUNT, _CTRANSLATE2_BATCH_SIZES = 200, 100, [512, 2048, 4096, 8192]


class TrainingRuns:
    """One checkout's runs. Each runs at most once: a future keeps its result or error for the rows that need it."""

    def __init__(self, context: Context, toolkit: Toolkit, name: str, flags: str, windows: Windows) -> None:
        self._executor, self._toolkit, self._name = context.executor, toolkit, name
        self._flags, self._windows = f"{_DATA} {TRAINING_FLAGS} {_MODEL_FLAGS} {flags}", windows
        if context.arguments.smoke_test:
            self._flags, self._windows = f"{self._flags} {_SMOKE_TEST_MODEL_FLAGS}", Windows(*[SMOKE_TEST_WINDOW] * 3)
        self.parent_path, self.adapted_path = (f"{name}/{run}/checkpoint_last.pt" for run in ("parent", "adapted"))

    def measure_parent(self) -> Measurement:
        return self._parent.result()

    def measure_large_batch(self) -> Measurement:
        return self._submit("large-batch", "--max-tokens 32768 --no-save", self._windows.large_batch).result()

    def measure_finetune(self) -> Measurement:
        return self._finetune.result()

    @cached_property
    def _parent(self) -> Future[Measurement]:
        return self._submit("parent", "--max-tokens 4096", self._windows.parent)

    @cached_property
    def _finetune(self) -> Future[Measurement]:
        self._parent.result()
        flags = f"--max-tokens 4096 --finetune --finetune-from-model {self.parent_path}"
        return self._submit("adapted", flags, self._windows.finetune)

    def _submit(self, run_name: str, flags: str, window: TrainingWindow) -> Future[Measurement]:
        flags = f"{self._flags} {flags} --save-dir {self._name}/{run_name}"
        return self._executor.submit(measure_training, self._toolkit, flags, window)


class IwsltBenchmark:
    ROW_NAMES = ("parent", "large-batch", "finetune", "beam", "sentence", "generate")

    def __init__(self, context: Context) -> None:
        self._context, arguments = context, context.arguments
        self._baseline = find_baseline(arguments.baseline, context.work_directory / "baseline-checkout")
        self._our_runs = TrainingRuns(context, context.toolkit, "ours", "", _OUR_WINDOWS)
        toolkit = context.create_preloading_toolkit(self._baseline.checkout, ["fairseq.models.transformer"])
        self._baseline_runs = TrainingRuns(context, toolkit, "baseline", self._baseline.flags, _BASELINE_WINDOWS)
        self._max_length = 10 if arguments.smoke_test else _MAX_LENGTH
        self._ctranslate2_skip_reason = context.get_skip_reason("ctranslate2")
        self._needs_conversion = not self._ctranslate2_skip_reason and bool({"beam", "sentence"} & set(arguments.rows))
        self._conversion: Future[ProcessResult] | None = None
        splits = f"--trainpref {SUBWORDS}/train --testpref {SUBWORDS}/test"
        context.preparation.run("preprocess", f"-s de -t en --joined-dictionary {splits} --destdir {_DATA}")

    def build_rows(self) -> dict[str, Row]:
        baseline_runs = self._baseline_runs
        baseline = partial(Peer, self._baseline.name, skip_reason=self._context.get_skip_reason())
        ctranslate2 = partial(Peer, "CTranslate2 float16", skip_reason=self._ctranslate2_skip_reason)
        single = {"one_at_a_time": True, "sample_size": _SINGLE_SENTENCE_COUNT}
        rows = [
            Row(
                "Parent training, `--max-tokens 4096`", self._measure_parent, baseline(baseline_runs.measure_parent), 10
            ),
            Row(
                "Parent training, `--max-tokens 32768`",
                self._our_runs.measure_large_batch,
                baseline(baseline_runs.measure_large_batch),
                3,
            ),
            Row("`--finetune`, 4096", self._our_runs.measure_finetune, baseline(baseline_runs.measure_finetune), 12),
            Row(
                "Beam 5, float16, adapters on",
                self._measure_api,
                ctranslate2(partial(self._measure_ctranslate2, batch_sizes=_CTRANSLATE2_BATCH_SIZES)),
                3,
            ),
            Row(
                "One sentence, warm",
                partial(self._measure_api, **single),
                ctranslate2(partial(self._measure_ctranslate2, batch_sizes=[1], **single)),
                2,
            ),
            Row("`fairseq-generate --fp16`, adapters on", self._measure_generate),
        ]
        return dict(zip(self.ROW_NAMES, rows, strict=True))

    def _measure_parent(self) -> Measurement:
        """Also starts the conversion for CTranslate2, which then overlaps with the next rows."""
        figure = self._our_runs.measure_parent()
        if self._needs_conversion and not self._conversion:
            paths = {"checkpoint": self._our_runs.parent_path, "data": _DATA, "output_directory": _CTRANSLATE2_MODEL}
            self._conversion = self._context.executor.submit(
                run_job, self._context.preparation, "convert_parent", **paths
            )
        return figure

    def _measure_translation(self, toolkit: Toolkit, job: str, **settings: Any) -> Measurement:
        paths = {"source_path": f"{SUBWORDS}/test.de", "reference_path": f"{WORDS}/test.en"}
        return measure_translation(toolkit, job, has_gpu=self._context.has_gpu, **paths, **settings)

    def _train_adapted_model(self) -> str:
        """Return the checkpoint's path, after training whatever the earlier rows have not."""
        self._measure_parent()
        self._our_runs.measure_finetune()
        return self._our_runs.adapted_path

    def _measure_api(self, **workload: Any) -> Measurement:
        model, options = self._train_adapted_model(), {"remove_bpe": "subword_nmt", "max_len_b": self._max_length}
        return self._measure_translation(
            self._context.toolkit, "translate_with_api", model=model, options=options, **workload
        )

    def _measure_ctranslate2(self, **settings: Any) -> Measurement:
        self._measure_parent()
        assert self._conversion
        self._conversion.result()
        settings |= {"model": _CTRANSLATE2_MODEL, "length": self._max_length}
        return self._measure_translation(self._context.ctranslate2, "translate_ctranslate2", **settings)

    def _measure_generate(self) -> Measurement:
        flags = f"{_DATA} --path {self._train_adapted_model()} --beam 5 --remove-bpe --max-len-b {self._max_length}"
        run = self._context.toolkit.run("generate", f"{flags} --fp16" if self._context.has_gpu else flags)
        return read_generation_rate(run)._replace(gigabytes=None, note="cold, as the command reports it")
