"""What all rows share: the work directory, the device, the text, and the toolkits that start processes."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from scripts.benchmark.commands import ROOT, Toolkit
from scripts.benchmark.gpu import corpus
from scripts.benchmark.gpu.cublas import link_cublas
from scripts.benchmark.gpu.measurements import run_job
from scripts.benchmark.gpu.preloading import PreloadingToolkit

_SMOKE_TEST_LINE_COUNT = 100
# Preparation overlaps with measurements, so it stays off the GPU and leaves most cores idle.
_PREPARATION_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "2"}


class Context:
    def __init__(self, arguments: argparse.Namespace, work_directory: Path) -> None:
        self.arguments, self.work_directory = arguments, work_directory
        self._cleanup = ExitStack()
        self._toolkit_options: dict[str, Any] = {
            "timeout": arguments.timeout,
            "log_path": work_directory / "output.log",
        }
        self.executor = self._cleanup.enter_context(ThreadPoolExecutor(8))
        self.toolkit = self.create_preloading_toolkit(ROOT, ["fairseq.models.transformer"])
        self.preparation = Toolkit(work_directory, environment=_PREPARATION_ENVIRONMENT, **self._toolkit_options)
        cublas_environment = link_cublas(work_directory / "cublas")
        self.ctranslate2 = Toolkit(work_directory, environment=cublas_environment, **self._toolkit_options)
        device = self.executor.submit(run_job, Toolkit(work_directory, **self._toolkit_options), "describe_device")
        max_line_count = _SMOKE_TEST_LINE_COUNT if arguments.smoke_test else None
        if arguments.iwslt14:
            corpus.write_iwslt14(arguments.iwslt14, work_directory, max_line_count)
        else:
            corpus.write_synthetic(work_directory, max_line_count)
        self._device = device.result().parse_report()
        self.has_gpu: bool = self._device["has_gpu"]

    def close(self) -> None:
        self._cleanup.close()

    def create_preloading_toolkit(self, checkout: Path, modules: list[str]) -> Toolkit:
        toolkit = PreloadingToolkit(self.work_directory, checkout=checkout, modules=modules, **self._toolkit_options)
        return self._cleanup.enter_context(closing(toolkit))

    def get_skip_reason(self, *packages: str) -> str:
        """Why a peer that needs `packages` is not measured, or an empty string."""
        if self.arguments.no_peers:
            return "skipped (--no-peers)"
        return next((f"skipped ({name} is not installed)" for name in packages if not find_spec(name)), "")

    def describe_setup(self) -> str:
        data = "IWSLT14 de-en" if self.arguments.iwslt14 else "SYNTHETIC text with sentence lengths like IWSLT14's"
        warning = " This is a smoke test at a tiny size: its figures mean nothing." if self.arguments.smoke_test else ""
        return f"{self._device['description']}. The data is {data}.{warning}"
