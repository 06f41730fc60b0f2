"""The rows for a model of NLLB-600M's size. Its weights are random, so every translation has a fixed length."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from scripts.benchmark import jobs
from scripts.benchmark.commands import ROOT, ProcessResult, Toolkit
from scripts.benchmark.comparisons import Measurement
from scripts.benchmark.gpu.context import Context
from scripts.benchmark.gpu.corpus import WORDS, read_lines, write_lines
from scripts.benchmark.gpu.measurements import SMOKE_TEST_WINDOW, TrainingWindow, measure_training, measure_translation
from scripts.benchmark.gpu.table import Peer, Row
from scripts.benchmark.peer_published import SOURCE, TARGET

_MODEL, _DATA, _CTRANSLATE2_MODEL, _BATCHES = "nllb/model", "nllb/data-bin", "nllb/ctranslate2", "nllb/batches.json"
_LORA_RANK = 16
_TRAINING_FLAGS = f"""{_DATA} --finetune --finetune-from-model {_MODEL} --lora-rank {_LORA_RANK} --max-tokens 4096
    --disable-validation --log-format json --distributed-world-size 1 --no-save --save-dir nllb/unused"""
# An epoch of this many lines has about 80 updates, so the warm-up meets every batch shape at least twice.
_TRAINING_LINE_COUNT, _WINDOW = 10_000, TrainingWindow(200, 80, 20)
_SENTENCE_COUNT, _OUTPUT_LENGTH, _CTRANSLATE2_BATCH_SIZES = 1024, 24, [256, 512, 1024]
_SMOKE_TEST_CONFIG = {"vocab_size": 8000, "d_model": 128} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "ffn_dim": 128, "attention_heads": 2}.items()
}


class NllbBenchmark:
    ROW_NAMES = ("lora", "nllb-beam")

    def __init__(self, context: Context) -> None:
        """Start the preparation that the selected rows need, in the background."""
        self._context, preparation, rows = context, context.preparation, context.arguments.rows
        self._window = SMOKE_TEST_WINDOW if context.arguments.smoke_test else _WINDOW
        # peft gets our timed batches, after a warm-up of one log interval.
        self._peft_window = self._window._replace(warmup_updates=self._window.log_interval)
        self._peft_skip_reason = context.get_skip_reason("peft")
        self._ctranslate2_skip_reason = context.get_skip_reason("ctranslate2")
        self._model = context.executor.submit(self._write_model)
        if "lora" in rows:
            flags = (
                f"--pretrained {_MODEL} -s {SOURCE} -t {TARGET} --trainpref nllb/train --destdir {_DATA} --workers 2"
            )
            self._data = self._submit_after(self._model, partial(preparation.run, "preprocess", flags))
        if "lora" in rows and not self._peft_skip_reason:
            self._peft = context.create_preloading_toolkit(
                ROOT, ["peft", "transformers.models.m2m_100.modeling_m2m_100"]
            )
            self._batches = self._submit_after(self._data, self._write_batches)
        if "nllb-beam" in rows and not self._ctranslate2_skip_reason:
            settings = {"model": _MODEL, "output_directory": _CTRANSLATE2_MODEL, "quantization": "float16"}
            self._conversion = self._submit_after(
                self._model, partial(preparation.run_job, jobs.convert_pretrained_model, **settings)
            )

    def build_rows(self) -> dict[str, Row]:
        peft = Peer("peft bfloat16", self._measure_peft, self._peft_skip_reason)
        ctranslate2 = Peer("CTranslate2 float16", self._measure_ctranslate2, self._ctranslate2_skip_reason)
        rows = [
            Row("NLLB-600M's size: LoRA training, 4096", self._measure_lora, peft, 4),
            Row(f"NLLB-600M's size: beam 5, float16, {_OUTPUT_LENGTH} tokens", self._measure_api, ctranslate2, 2),
        ]
        return dict(zip(self.ROW_NAMES, rows, strict=True))

    def _submit_after(
        self, prerequisite: Future[ProcessResult], step: Callable[[], ProcessResult]
    ) -> Future[ProcessResult]:
        def run_step() -> ProcessResult:
            prerequisite.result()
            return step()

        return self._context.executor.submit(run_step)

    def _write_model(self) -> ProcessResult:
        directory, paths = self._context.work_directory, {"de": f"nllb/train.{SOURCE}", "en": f"nllb/train.{TARGET}"}
        for language, path in paths.items():
            write_lines(directory / path, read_lines(directory / WORDS / f"train.{language}", _TRAINING_LINE_COUNT))
        config = _SMOKE_TEST_CONFIG if self._context.arguments.smoke_test else {}
        return self._context.preparation.run_job(
            jobs.write_nllb_model, model=_MODEL, text_paths=list(paths.values()), **config
        )

    def _write_batches(self) -> ProcessResult:
        updates = self._window.total_updates
        skipped_updates = updates - self._peft_window.total_updates
        return self._context.preparation.run_job(
            jobs.write_batches, flags=_TRAINING_FLAGS, updates=updates, skipped_updates=skipped_updates, path=_BATCHES
        )

    def _measure_lora(self) -> Measurement:
        self._data.result()
        return measure_training(self._context.toolkit, _TRAINING_FLAGS, self._window)

    def _measure_peft(self) -> Measurement:
        self._batches.result()
        settings = {
            "model": _MODEL,
            "batches": _BATCHES,
            "rank": _LORA_RANK,
            "log_interval": self._window.log_interval,
        }
        return self._peft_window.read_rate(self._peft.run_job(jobs.train_peft, **settings))

    def _measure_translation(self, toolkit: Toolkit, job: str, **settings: Any) -> Measurement:
        workload = {"source_path": f"{WORDS}/test.de", "sample_size": _SENTENCE_COUNT}
        return measure_translation(toolkit, job, has_gpu=self._context.has_gpu, **workload, **settings)

    def _measure_api(self) -> Measurement:
        self._model.result()
        options = {"source_lang": SOURCE, "target_lang": TARGET, "no_split_sentences": True}
        options |= {"min_len": _OUTPUT_LENGTH, "max_len_b": _OUTPUT_LENGTH}
        return self._measure_translation(self._context.toolkit, "translate_with_api", model=_MODEL, options=options)

    def _measure_ctranslate2(self) -> Measurement:
        self._conversion.result()
        return self._measure_translation(
            self._context.ctranslate2,
            "translate_ctranslate2",
            model=_CTRANSLATE2_MODEL,
            nllb_directory=_MODEL,
            batch_sizes=_CTRANSLATE2_BATCH_SIZES,
            length=_OUTPUT_LENGTH,
        )
