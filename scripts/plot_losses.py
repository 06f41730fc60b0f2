"""Draw training and validation losses from TensorBoard logs: plot_losses.py OUT.png DIRECTORY..."""

import sys
from pathlib import Path

from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def read_loss_curves(directory: Path) -> dict[str, tuple[list[int], list[float]]]:
    """Map every language pair to its update numbers and negative log-likelihoods."""
    accumulator = EventAccumulator(str(directory)).Reload()
    curves = {}
    for tag in accumulator.Tags()["scalars"]:
        if tag.endswith("/nll_loss"):
            events = accumulator.Scalars(tag)
            pair = tag.partition("/")[0]
            curves[pair] = [event.step for event in events], [event.value for event in events]
    return curves


def main(output_path: Path, *directories: Path) -> None:
    pairs = list(read_loss_curves(directories[0] / "valid"))
    figure = Figure(figsize=(5 * len(pairs), 3.6), layout="constrained")
    for axes, pair in zip(figure.subplots(1, len(pairs), squeeze=False)[0], pairs, strict=True):
        for index, directory in enumerate(directories):
            style = {"color": f"C{index}", "linewidth": 1.2}
            training_curve = read_loss_curves(directory / "train_inner")[pair]
            validation_curve = read_loss_curves(directory / "valid")[pair]
            axes.plot(*training_curve, **style, alpha=0.35, label=f"{directory.name}, training")
            axes.plot(*validation_curve, **style, marker="o", markersize=4, label=f"{directory.name}, validation")
        axes.set(title=pair, xlabel="update", ylabel="negative log-likelihood, bits per token")
        axes.grid(alpha=0.2)
    axes.legend(fontsize="small")
    figure.savefig(output_path, dpi=90)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
