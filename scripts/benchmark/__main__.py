"""Measure speed and memory on the CPU, and compare them with the installed peers. Run it on an idle machine.

    python scripts/benchmark --multi30k DIRECTORY --upstream DIRECTORY

The peers are upstream fairseq (or without it, transformers) and CTranslate2. The benchmark prints Markdown tables, and
writes its data, models and speed.png to --work. scripts.benchmark.gpu is the benchmark for a GPU.
"""

import argparse
import os
import sys
from pathlib import Path

sys.path[:1] = [str(Path(__file__).resolve().parents[2])]  # the checkout, so that it need not be installed

from scripts.benchmark import (
    abnet,
    decoding,
    mixed,
    precision,
    preprocessing,
    published,
    scale,
    serving,
    serving_soak,
    t5,
    training,
    variations,
)
from scripts.benchmark.commands import CommandError
from scripts.benchmark.comparisons import Comparison, draw_chart, format_comparisons
from scripts.benchmark.serving_setup import MODELS
from scripts.benchmark.workspace import Workspace

# These parts share one table and the chart.
SUMMARY_PARTS = {
    "training": training.compare_training,
    "generation": decoding.compare_generate_command,
    "decoding": decoding.compare_python_api,
    "preprocessing": preprocessing.compare_preprocessing,
    "start": decoding.compare_startup,
}
# These parts return a formatted table.
TABLE_PARTS = {
    "variations": variations.measure_variations,
    "precision": precision.measure_losses,
    "scale": scale.measure_startup,
    "serving-throughput": serving.compare_throughput,
    "serving-adapters": serving.compare_adapter_counts,
    "serving-latency": serving.compare_latency,
    "serving-soak": serving_soak.run_soak_test,
}
# These parts use separate models, and print separate tables.
STANDALONE_PARTS = {
    "mixed": mixed.compare_mixed_batches,
    "published": published.compare_nllb,
    "t5": t5.compare_t5,
    "abnet": abnet.compare_abnet,
}
PARTS = (*SUMMARY_PARTS, *TABLE_PARTS, *STANDALONE_PARTS)
REQUIRED_FLAGS = {"abnet": "abnet", "t5": "t5_text"}  # by part


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--multi30k", type=Path, help="the output of prepare_multi30k.sh (default: synthetic text)")
    parser.add_argument("--upstream", type=Path, help="the output of scripts/install_upstream.sh")
    parser.add_argument(
        "--long-text", type=Path, nargs="*", default=[], help="variations: prefixes of PREFIX.{de,en} files"
    )
    parser.add_argument("--abnet", type=Path, help="the output of abnet_multi30k.sh, which the part abnet needs")
    parser.add_argument("--t5-text", type=Path, help="the prefix of PREFIX.{en,de}, which the part t5 needs")
    parser.add_argument("--served-models", nargs="+", choices=MODELS, default=list(MODELS), help="of the serving parts")
    parser.add_argument("--soak-seconds", type=int, default=600, help="serving-soak: the duration for each model")
    parser.add_argument("--soak-adapters", type=int, default=1000, help="serving-soak: the number of adapter files")
    parser.add_argument("--work", type=Path, default=Path("benchmark-run"))
    parser.add_argument("--parts", nargs="*", choices=PARTS, help="default: all whose inputs are given")
    parser.add_argument("--updates", type=int, help="updates to time (default: 2 to 4, by model)")
    parser.add_argument("--rounds", type=int, default=2, help="interleaved rounds; the fastest result is reported")
    parser.add_argument("--model-updates", type=int, default=1000, help="updates to train the model that decodes")
    parser.add_argument("--train-flags", default="", help="extra flags for every training run, such as other sizes")
    parser.add_argument("--sentences", type=int, help="limit the line count, for a smoke test")
    arguments = parser.parse_args()
    missing_flags = {part: flag for part, flag in REQUIRED_FLAGS.items() if not getattr(arguments, flag)}
    if not arguments.parts:
        arguments.parts = [part for part in PARTS if part not in missing_flags]
    for part in missing_flags.keys() & arguments.parts:
        parser.error(f"--parts {part} requires --{missing_flags[part].replace('_', '-')}")
    return arguments


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    arguments = parse_arguments()
    workspace = Workspace(arguments)
    print(workspace.machine_description, f"The data is {workspace.corpus_name}.", end="\n\n")
    if set(arguments.parts) - {"scale", *STANDALONE_PARTS}:
        workspace.prepare_models()
    summary: list[Comparison] = []
    for part, compare in SUMMARY_PARTS.items():
        if part in arguments.parts:
            summary += compare(workspace)
            print(format_comparisons(summary), file=sys.stderr)
    if summary:
        print(format_comparisons(summary), flush=True)
        draw_chart(summary, workspace.directory / "speed.png")
    for part, measure in TABLE_PARTS.items():
        if part in arguments.parts:
            print(measure(workspace), flush=True)
    for part, compare in STANDALONE_PARTS.items():
        if part in arguments.parts:
            print(format_comparisons(compare(workspace)), flush=True)


if __name__ == "__main__":
    try:
        main()
    except CommandError as error:
        sys.exit(str(error))
