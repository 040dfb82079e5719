"""The few kinds of chart that all reports are drawn with, in colour-blind-safe colours."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import cycle

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000")  # Okabe and Ito
MARKERS = "osD^vPX*"
WIDTH = 6.2
_PHONE_WIDTH = 3.8
STYLE = {
    "text.parse_math": False,  # users' names stay text
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "svg.hashsalt": "fedrobust",
}
Series = Mapping[str, tuple[Sequence[float], Sequence[float] | None]]  # by name: values, half-widths


def styled() -> AbstractContextManager[object]:
    """Charts must be both made and rendered inside this."""
    return matplotlib.rc_context(STYLE)  # type: ignore[arg-type]


def render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=130, metadata={"Date": None} if kind == "svg" else None)
    return buffer.getvalue()


def wrapped(label: str, width: int = 28) -> str:
    return textwrap.fill(label, width)


def canvas(title: str, height: float = 3.6, width: float = WIDTH) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(wrapped(title, int(10 * width)), fontsize=11)
    return figure, figure.subplots()


def legend_below(figure: Figure, axes: Axes) -> None:
    labels = axes.get_legend_handles_labels()[1]
    columns = max(1, min(len(labels), 62 // (max(map(len, labels)) + 6)))
    figure.set_figheight(figure.get_figheight() + 0.22 * -(-len(labels) // columns))
    figure.legend(loc="outside lower center", ncols=columns, fontsize=9)


def narrowed(figure: Figure) -> bool:
    """Lays a chart out for a phone, unless it is a grid of cells or images, which needs its width."""
    if len(figure.axes) != 1:
        return False
    (axes,) = figure.axes
    title = wrapped(figure.get_suptitle(), 40)
    figure.suptitle(title, fontsize=10)
    axes.set_xlabel(wrapped(axes.get_xlabel(), 30))
    rows = [label.get_text() for label in axes.get_yticklabels()]
    if max(map(len, rows), default=0) > 18:
        axes.set_yticks(axes.get_yticks(), [wrapped(row, 18) for row in rows], fontsize=8)
    handles, labels = axes.get_legend_handles_labels() if figure.legends else ([], [])
    figure.legends.clear()
    if labels:
        figure.legend(handles, [wrapped(label, 42) for label in labels], loc="outside lower center", fontsize=9)
    figure.set_size_inches(_PHONE_WIDTH, 1.1 * figure.get_figheight() + 0.15 * len(labels))
    return True


def within_unit(limits: tuple[float, float]) -> tuple[float, float]:
    """Scores run from 0 to 1, though an interval over few seeds may not."""
    margin = 0.03 * (min(limits[1], 1) - max(limits[0], 0))
    return max(limits[0], -margin), min(limits[1], 1 + margin)


def draw_dots(axes: Axes, rows: Sequence[str], series: Series, label: str) -> None:
    offsets = np.linspace(-0.2, 0.2, len(series)) if len(series) > 1 else [0.0]
    for (name, (values, spread)), offset, colour, marker in zip(
        series.items(), offsets, cycle(COLOURS), cycle(MARKERS)
    ):
        axes.errorbar(
            values, np.arange(len(rows)) + offset, xerr=spread, fmt=marker, color=colour, ms=5, lw=1, label=name
        )
    axes.set_yticks(range(len(rows)), [wrapped(row) for row in rows], fontsize=9)
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=label)
    axes.set_xlim(within_unit(axes.get_xlim()))
    axes.locator_params("x", nbins=5)
    axes.grid()


def dots(title: str, rows: Sequence[str], series: Series, label: str, percent: bool = False) -> Figure:
    """A row for each label, with a marker and an interval for each series."""
    lines = max(wrapped(row).count("\n") + 1 for row in rows)
    figure, axes = canvas(title, 1.3 + (0.2 + 0.13 * lines) * len(rows))
    draw_dots(axes, rows, series, label)
    if percent:
        axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
        axes.set_xlim(-0.02, min(1.02, max(0.1, axes.get_xlim()[1])))
    if len(series) > 1:
        legend_below(figure, axes)
    return figure


def heat_table(
    title: str, rows: Sequence[str], columns: Sequence[str], values: np.ndarray, label: str, are_rates: bool = False
) -> Figure:
    """Darker is worse: a lower score, or a higher rate of mistakes. NaN is shown as n/a."""
    width = max(WIDTH, 3.2 + 0.52 * len(columns))
    figure, axes = canvas(title, 1.6 + 0.045 * min(48, max(map(len, columns))) + 0.3 * len(rows), width)
    # A narrower scale would make differences of no consequence look large.
    low = np.nanmin(values) if are_rates else min(np.nanmin(values), np.nanmax(values) - 0.2)
    high = max(np.nanmax(values), low + 0.2)
    image = axes.imshow(values, cmap="cividis_r" if are_rates else "cividis", aspect="auto", vmin=low, vmax=high)
    for (row, column), value in np.ndenumerate(values):
        dark = value >= (low + high) / 2 if are_rates else value <= (low + high) / 2
        text = "n/a" if np.isnan(value) else format(value, ".0%" if are_rates else ".2f")
        axes.text(column, row, text, ha="center", va="center", fontsize=9, color="white" if dark else "black")
    axes.set_xticks(
        range(len(columns)),
        [wrapped(c, 48) for c in columns],
        rotation=40,
        ha="right",
        rotation_mode="anchor",
        fontsize=9,
    )
    axes.set_yticks(range(len(rows)), [textwrap.shorten(row, 60) for row in rows], fontsize=9)
    axes.spines[:].set_visible(False)
    figure.colorbar(
        image,
        ax=axes,
        label=label,
        pad=0.02,
        aspect=max(10, 2 * len(rows)),
        format=PercentFormatter(1, 0) if are_rates else None,
    )
    return figure


def curves(title: str, lines: Mapping[str, tuple[Sequence[float], Sequence[float]]], x: str, y: str) -> Figure:
    figure, axes = canvas(title)
    for (name, points), colour, dashes in zip(lines.items(), cycle(COLOURS), cycle(("-", "--", "-.", ":"))):
        axes.plot(*points, color=colour, linestyle=dashes, marker="o" if len(points[0]) < 10 else "", label=name)
    axes.set(xlabel=x, ylabel=y, ylim=(-0.02, 1.02))
    axes.grid()
    legend_below(figure, axes)
    return figure
