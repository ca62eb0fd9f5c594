"""Plots of a run's metrics."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from nmtcore.system import atomic


def save_figure(figure: Figure, path: Path) -> None:
    with atomic.create_file_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)


def plot_learning_curve(rows: Sequence[Mapping[str, float]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    loss_axes, bleu_axes = figure.subplots(1, 2, sharex=True)
    for axes, key, label, style in (
        (loss_axes, "loss", "training (label-smoothed)", "C0-"),
        (loss_axes, "valid_loss", "validation", "C1o-"),
        (bleu_axes, "valid_bleu", "validation (greedy)", "C1o-"),
    ):
        steps = [row["step"] for row in rows if key in row]
        values = [row[key] for row in rows if key in row]
        axes.plot(steps, values, style, label=label, markersize=4)
    for axes, title in ((loss_axes, "Loss per token"), (bleu_axes, "BLEU")):
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
        axes.legend()
    save_figure(figure, path)
