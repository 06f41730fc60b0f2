"""fairseq-serve at twice its capacity while adapters are replaced: its memory, its errors, and whose replies it gives.

Each adapter file is a copy of one of a few variants, whose translations differ and are computed in another process.
"""

import asyncio
import json
import random
import re
import shutil
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from scripts.benchmark import serving_jobs
from scripts.benchmark.commands import format_table
from scripts.benchmark.load_client import ConnectionPool, format_request, measure_rate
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

_VARIANT_COUNT, _LINE_COUNT = 40, 8
# By model: a small adapter size, so that a thousand files fit on a disk, and noise that changes most translations.
_SIZE_AND_NOISE = {"t5-small": (2, 0.2), "recipe": (16, 0.07)}
_MAX_LENGTH = 40  # a noisy adapter may never generate </s>
_REPLACEMENT_INTERVAL = 0.2
_MAX_STALE_SECONDS = 5  # for which the server may use a replaced file
_MAX_MEMORY_GROWTH = 1.1  # of the last quarter's peak over the first half's


class SoakTest:
    """`translations[variant][line_index]` is the expected reply. Adapter N is the file N.safetensors of `directory`."""

    def __init__(
        self, model: ServedModel, lines: list[str], translations: list[list[str]], variants: Path, directory: Path
    ) -> None:
        self._model, self._lines, self._translations = model, lines, translations
        self._variants, self._directory, self._random = variants, directory, random.Random(0)
        self._histories: list[list[tuple[float, int]]] = []  # for each adapter, its (time of writing, variant)
        self.outcomes, self.memory_samples = Counter[str](), list[float]()

    def write_adapters(self, count: int) -> None:
        self._histories = [[] for _ in range(count)]
        for adapter in range(count):
            self._write_adapter(adapter)

    async def measure_capacity(self, port: int, request_count: int) -> float:
        requests = [self._format_request(*self._draw_request()) for _ in range(request_count)]
        return await measure_rate(port, requests, CLIENT_COUNT, CLIENT_COUNT)

    async def apply_load(self, port: int, rate: float, seconds: int) -> None:
        """Send requests at `rate` per second, whether or not the earlier ones have their replies."""
        pool, start_time = ConnectionPool(port), time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._replace_adapters(start_time + seconds))
            tasks.create_task(self._sample_memory(pool, start_time + seconds))
            for index in range(int(rate * seconds)):
                await asyncio.sleep(start_time + index / rate - time.monotonic())
                tasks.create_task(self._check_request(pool, *self._draw_request()))
        pool.close()

    def _draw_request(self) -> tuple[int, int]:
        return self._random.randrange(len(self._histories)), self._random.randrange(len(self._lines))

    def _format_request(self, adapter: int, line_index: int) -> bytes:
        return self._model.format_request(self._lines[line_index], str(adapter))

    def _write_adapter(self, adapter: int) -> None:
        variant, temporary_path = self._random.randrange(len(self._translations)), self._directory / ".partial"
        shutil.copyfile(self._variants / f"{variant}.safetensors", temporary_path)
        self._histories[adapter].append((time.monotonic(), variant))
        temporary_path.replace(self._directory / f"{adapter}.safetensors")

    async def _replace_adapters(self, deadline: float) -> None:
        while time.monotonic() < deadline:
            self._write_adapter(self._random.randrange(len(self._histories)))
            self.outcomes["replaced files"] += 1
            await asyncio.sleep(_REPLACEMENT_INTERVAL)

    async def _sample_memory(self, pool: ConnectionPool, deadline: float) -> None:
        while time.monotonic() < deadline:
            metrics = (await pool.send_request(format_request("/metrics"))).body.decode()
            self.memory_samples.append(float(re.findall(r"\nprocess_resident_memory_bytes (.+)", metrics)[0]) / 1e9)
            await asyncio.sleep(1)

    async def _check_request(self, pool: ConnectionPool, adapter: int, line_index: int) -> None:
        oldest_time = time.monotonic() - _MAX_STALE_SECONDS
        try:
            reply = await pool.send_request(self._format_request(adapter, line_index))
        except (OSError, EOFError):
            self.outcomes["failed"] += 1
            return
        if reply.status != 200:
            self.outcomes["429" if reply.status == 429 else "failed"] += 1
            return
        history, text = self._histories[adapter], json.loads(reply.body)["translatedText"]
        first_index = max((index for index, item in enumerate(history) if item[0] <= oldest_time), default=0)
        expected = [translations[line_index] for translations in self._translations]
        if any(text == expected[variant] for _, variant in history[first_index:]):
            self.outcomes["correct"] += 1
        else:
            self.outcomes["wrong adapter" if text in expected else "unrecognized"] += 1


def _compute_detection_rate(translations: list[list[str]]) -> float:
    """Return the probability that two different variants translate a line differently."""
    equal_count = sum(n * (n - 1) for texts in zip(*translations, strict=True) for n in Counter(texts).values())
    return 1 - equal_count / (len(translations[0]) * len(translations) * (len(translations) - 1))


def _run_model(workspace: Workspace, model: ServedModel) -> dict[str, object]:
    arguments, lines = workspace.arguments, read_source_lines(workspace, model)
    size, noise = _SIZE_AND_NOISE[model.name]
    variant_count = max(min(_VARIANT_COUNT, arguments.soak_adapters // 4), 2)
    with (
        create_variants(workspace, prepare_adapter(workspace, model, size), variant_count, noise) as variants,
        TemporaryDirectory(dir=workspace.directory) as directory,
    ):
        options = model.api_options | {"adapter_dir": str(variants), "int8": True, "max_len_b": _MAX_LENGTH}
        job, probes = serving_jobs.translate_with_each_adapter, lines[:_LINE_COUNT]
        run = workspace.toolkit.run_job(job, model=model.path, count=variant_count, lines=probes, options=options)
        translations = run.parse_report()["translations"]
        test = SoakTest(model, probes, translations, variants, Path(directory))
        test.write_adapters(arguments.soak_adapters)
        flags = f"--int8 --max-len-b {_MAX_LENGTH} --adapter-cache-count {max(arguments.soak_adapters // 4, 1)}"
        with start_server(workspace, model, Path(directory), flags) as port:
            capacity = asyncio.run(test.measure_capacity(port, len(lines)))
            asyncio.run(test.apply_load(port, 2 * capacity, arguments.soak_seconds))
    samples, outcomes = test.memory_samples, test.outcomes
    early_peak, late_peak = max(samples[: len(samples) // 2 + 1]), max(samples[len(samples) * 3 // 4 :])
    has_passed = late_peak <= _MAX_MEMORY_GROWTH * early_peak and not (outcomes["failed"] or outcomes["wrong adapter"])
    return {
        "Capacity, sentences/s": f"{capacity:.0f}",
        "Files replaced": outcomes["replaced files"],
        "Correct replies": outcomes["correct"],
        "Replies from a wrong adapter": outcomes["wrong adapter"],
        "Probability of detecting one": f"{_compute_detection_rate(translations):.0%}",
        "Replies that match no adapter's": outcomes["unrecognized"],
        "Status 429": outcomes["429"],
        "Other statuses, and lost connections": outcomes["failed"],
        "Peak memory of the first half, GB": f"{early_peak:.2f}",
        "Peak memory of the last quarter, GB": f"{late_peak:.2f}",
        "Result": "passed" if has_passed else "FAILED",
    }


def run_soak_test(workspace: Workspace) -> str:
    """A quarter of the adapters fit the cache."""
    arguments = workspace.arguments
    reports = [_run_model(workspace, model) for model in list_models(workspace)]
    title = f"{arguments.soak_adapters:,} adapters, {arguments.soak_seconds} s at twice the capacity"
    rows = [[name, *(report[name] for report in reports)] for name in reports[0]]
    return format_table([title, *arguments.served_models], rows)
