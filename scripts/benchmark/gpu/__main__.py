"""Measure the GPU targets, each beside its peer: `python -m scripts.benchmark.gpu --iwslt14 DIRECTORY`.

Rows are printed as they are measured, and the whole table again at the end. The exit status is 1 if a measurement
failed; a missed target or a peer that is not installed does not change it.
"""

import argparse
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

from scripts.benchmark.commands import CommandError
from scripts.benchmark.gpu import corpus
from scripts.benchmark.gpu.baseline import BASELINE_COMMIT
from scripts.benchmark.gpu.context import Context
from scripts.benchmark.gpu.iwslt import IwsltBenchmark
from scripts.benchmark.gpu.nllb import NllbBenchmark
from scripts.benchmark.gpu.table import measure_rows

ROW_NAMES = (*IwsltBenchmark.ROW_NAMES, *NllbBenchmark.ROW_NAMES)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--iwslt14", type=Path, help=f"has {', '.join(corpus.IWSLT14_FILES)} (default: synthetic text)")
    parser.add_argument("--baseline", type=Path, help=f"an earlier checkout (default: commit {BASELINE_COMMIT})")
    parser.add_argument("--rows", nargs="+", choices=ROW_NAMES, default=ROW_NAMES, help="default: all")
    parser.add_argument("--no-peers", action="store_true", help="measure only this checkout")
    parser.add_argument("--work", type=Path, help="a new directory that keeps the data, the models and output.log")
    parser.add_argument("--timeout", type=float, default=180, help="seconds for each process (default: %(default)s)")
    parser.add_argument("--smoke-test", action="store_true", help="tiny models and few updates; needs no GPU")
    arguments = parser.parse_args()
    required_files = [arguments.iwslt14 / name for name in corpus.IWSLT14_FILES] if arguments.iwslt14 else []
    required_files += [arguments.baseline / "fairseq/__init__.py"] if arguments.baseline else []
    if missing_files := [str(path) for path in required_files if not path.is_file()]:
        parser.error(f"missing files: {', '.join(missing_files)}")
    if arguments.work and arguments.work.exists():
        parser.error(f"--work {arguments.work} already exists")
    return arguments


def main() -> int:
    arguments, start = parse_arguments(), time.perf_counter()
    with ExitStack() as stack:
        work_directory = arguments.work or Path(stack.enter_context(TemporaryDirectory(prefix="gpu-benchmark-")))
        work_directory.mkdir(parents=True, exist_ok=True)
        context = stack.enter_context(closing(Context(arguments, work_directory.resolve())))
        if not (context.has_gpu or arguments.smoke_test):
            sys.exit("torch finds no CUDA device; --smoke-test runs the benchmark on a CPU at a tiny size")
        # Constructing these starts their preprocessing, in the background.
        benchmarks = [
            benchmark(context)
            for benchmark in (IwsltBenchmark, NllbBenchmark)
            if set(benchmark.ROW_NAMES) & set(arguments.rows)
        ]
        rows = {name: row for benchmark in benchmarks for name, row in benchmark.build_rows().items()}
        print(heading := context.describe_setup(), flush=True)
        table, has_failures = measure_rows([rows[name] for name in ROW_NAMES if name in arguments.rows])
    print(f"\n{heading}\n\n{table}\nThe benchmark took {time.perf_counter() - start:.0f} s.")
    return int(has_failures)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except CommandError as error:
        sys.exit(str(error))
