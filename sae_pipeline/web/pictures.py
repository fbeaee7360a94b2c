"""Charts, drawn without pyplot so that no display or global state is involved."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

BLUE = "#3b5bdb"
ORANGE = "#e8590c"
GREY = "#868e96"
SPLITS = {"val": "Held-out", "train": "Training"}
CURVES = {
    "loss": "Loss",
    "fvu": "FVU",
    "l0": "L0",
    "dead_fraction": "Share idle in training",
    "lr": "Learning rate",
    "rows_per_second": "Rows per second",
}

_CURVE_MARGINS = {"left": 0.06, "right": 0.975, "bottom": 0.1, "top": 0.93, "wspace": 0.27, "hspace": 0.55}


def panels(
    rows: int, columns: int, width: float = 3.2, height: float = 2.2, margins: dict[str, float] | None = None
) -> tuple[Figure, list[Any]]:
    """Without `margins` they are fitted, which takes longer than the drawing."""
    figure = Figure((width * columns, height * rows), dpi=90, layout=None if margins else "constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, gridspec_kw=margins).flat)
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
        each.tick_params(labelsize=8)
        each.grid(alpha=0.2)
        each.set_axisbelow(True)
    return figure, axes


def separate_panels(count: int) -> list[Any]:
    """Each in a figure of its own, so that a narrow page can put one below the other."""
    return [panels(1, 1, 3.9, 3.0)[1][0] for _ in range(count)]


def _curve(axes: Any, history: list[dict[str, float]], key: str) -> None:
    marker = "o" if len(history) < 3 else ""
    axes.plot([point["step"] for point in history], [point[key] for point in history], color=BLUE, marker=marker)
    axes.set_title(CURVES[key], loc="left", fontsize=10, y=1)  # a place of its own saves measuring the ticks
    axes.set_xlabel("step", fontsize=8)
    axes.set_ylim(0, 1.08 * max(point[key] for point in history) or 1)


def draw_curves(history: list[dict[str, float]], path: Path) -> None:
    figure, axes = panels(2, 3, margins=_CURVE_MARGINS)
    for each, key in zip(axes, CURVES, strict=True):
        _curve(each, history, key)
        each.locator_params(nbins=4)
    figure.savefig(path)


def baseline(metrics: dict[str, Any]) -> tuple[str, str]:
    """The key and the name of what an FVU is set beside."""
    if "linear_fvu" in metrics:
        return ("linear_fvu", "Linear map")
    return ("pca_fvu", "PCA")


def draw_preview(history: list[dict[str, float]], metrics: dict[str, Any], path: Path) -> None:
    figure, (*curve, against, density) = panels(1, 2 + bool(history))
    for each in curve:
        _curve(each, history, "fvu")
    key, title = baseline(metrics)
    against.bar_label(
        against.bar(["Dictionary", title], [metrics["fvu"], metrics[key]], color=[BLUE, GREY]), fmt="%.3f"
    )
    against.margins(y=0.15)
    against.set_title(f"{SPLITS[metrics['split']]} FVU at L0 {metrics['l0']:.0f}", loc="left", fontsize=10)
    histogram = metrics["density_histogram"]
    density.stairs(histogram["counts"], np.array(histogram["log10_edges"]), fill=True, color=ORANGE)
    density.set_title("Latents by density", loc="left", fontsize=10)
    density.set_xlabel("log10 share of rows", fontsize=8)
    figure.savefig(path)


def as_svg(axes: list[Any]) -> str:
    """An element for each of the `separate_panels`."""
    elements = []
    for each in axes:
        stream = io.StringIO()
        each.figure.savefig(stream, format="svg", metadata={"Date": None})
        elements.append(stream.getvalue()[stream.getvalue().index("<svg") :])
    return "".join(elements)
