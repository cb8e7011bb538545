"""Draws curves, schedules and range tests. Only this module imports matplotlib, an extra."""

from __future__ import annotations

import contextlib
import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from stepwell import storage
from stepwell.jobs._curves import Curve, runs_of
from stepwell.jobs._range_test import Sweep

Array = NDArray[np.float64]
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-4, 6),
    "figure.constrained_layout.h_pad": 0.1,
    "figure.constrained_layout.w_pad": 0.1,
    "grid.color": "0.9",
    "lines.linewidth": 1.4,
    "legend.frameon": False,
    "text.usetex": False,
    "text.parse_math": False,  # a tag may have dollar signs
}
_MOST_POINTS = 500  # in a line; a panel is no wider in pixels
_LARGEST = 1e150  # beyond which matplotlib's own arithmetic overflows
_LINES = ("-", "--", ":", "-.")


def draw_curves(curves: Mapping[str, Mapping[str, Curve]], output: Path) -> None:
    runs = runs_of(curves)
    styles = {run: _style(at) for at, run in enumerate(runs)}
    columns = min(math.ceil(math.sqrt(len(curves))), 4)
    rows = math.ceil(len(curves) / columns)
    width = max(4.2 * columns, 7)
    with _figure(output, width, max(2.9 * rows, 4)) as figure:
        for at, (tag, by_run) in enumerate(curves.items()):
            axes = figure.add_subplot(rows, columns, at + 1)
            axes.set_title(_wrapped(tag, int(10 * width / columns)))
            _draw_panel(axes, [(curve, styles[run]) for run, curve in by_run.items()], tag)
        _add_legend(figure, list(styles.items()))


def draw_schedule(
    title: str, steps: Sequence[int], groups: Sequence[tuple[str, Sequence[float]]], output: Path
) -> None:
    with _figure(output, 7, 4) as figure:
        axes, entries = figure.add_subplot(), []
        for at, (name, rates) in enumerate(groups):
            # Dashes, since groups often share one rate.
            style = _style(at)
            style.update(linestyle=_LINES[at % len(_LINES)], linewidth=1.8)
            axes.plot(steps, rates, marker="o" if len(steps) == 1 else "", **style)
            entries.append((name, style))
        axes.set(title=_wrapped(title, 70), ylabel="learning rate")
        axes.update_datalim([(0, 0)])
        axes.autoscale_view()
        _mark_steps(axes)
        if len(entries) > 1:
            _add_legend(figure, entries)


def draw_sweep(title: str, sweep: Sweep, output: Path) -> None:
    with _figure(output, 7, 4.2) as figure:
        axes = figure.add_subplot()
        losses, smoothed = _drawable(sweep.losses), _drawable(sweep.smoothed)
        axes.plot(sweep.rates, losses, ".", color="C0", alpha=0.35, label="each step")
        axes.plot(sweep.rates, smoothed, color="C0", label="smoothed")
        if sweep.suggestion is not None:
            label = f"suggested: {sweep.suggestion:g}"
            axes.axvline(sweep.suggestion, color="C1", linestyle="--", label=label)
        if sweep.diverged:
            label = f"diverged: {sweep.rates[-1]:.2g}"
            axes.axvline(sweep.rates[-1], color="C3", linestyle=":", label=label)
        axes.set(title=_wrapped(title, 70), xlabel="learning rate", ylabel="loss", xscale="log")
        _mark_logarithms(axes.xaxis)
        if len(finite := losses[np.isfinite(losses)]) > 1:
            # The explosion at the end would flatten the valley, which is what matters.
            low, high = finite.min(), finite[: len(finite) // 2].max()
            if high > low:
                axes.set_ylim(low - 0.08 * (high - low), high + 0.5 * (high - low))
        figure.legend(loc="outside lower center", ncols=4)


@contextlib.contextmanager
def _figure(output: Path, width: float, height: float) -> Iterator[Figure]:
    """A figure that is saved when the block ends. Without pyplot, no display is needed."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((width, height), layout="constrained")
        yield figure
        figure.savefig(image := io.BytesIO(), format=output.suffix[1:].lower(), dpi=120)
    storage.ensure_folder(output.parent)
    storage.replace_file(output, image.getvalue())


def _draw_panel(axes: Axes, curves: list[tuple[Curve, dict[str, Any]]], tag: str) -> None:
    everything = np.concatenate([_drawable(curve.values) for curve, _ in curves])
    finite = everything[np.isfinite(everything)]
    is_wide = len(finite) and finite.min() > 0 and finite.max() > 30 * np.median(finite)
    if is_wide and "learning_rate" not in tag:
        axes.set_yscale("log")
        _mark_logarithms(axes.yaxis)
    row = 0  # of crosses, so that one run's do not hide another's
    for curve, style in curves:
        steps, values = np.array(curve.steps, dtype=float), _drawable(curve.values)
        axes.update_datalim([(steps[0], 1), (steps[-1], 1)], updatey=False)
        if len(faults := steps[np.isnan(values)]):
            faults = faults[:: len(faults) // _MOST_POINTS + 1]
            height, row = 0.98 - 0.045 * (row % 8), row + 1
            edge: Any = dict(transform=axes.get_xaxis_transform(), clip_on=False)
            axes.plot(faults, np.full(len(faults), height), "x", color=style["color"], **edge)
        if len(steps) > _MOST_POINTS:
            steps, low, values, high = _condensed(steps, values)
            axes.fill_between(steps, low, high, color=style["color"], alpha=0.25, linewidth=0.8)
        # A point between two gaps has no line to be seen by.
        gaps = np.isnan(np.pad(values, 1, constant_values=np.nan))
        marked = (gaps[:-2] & gaps[2:]) | (len(steps) <= 30)
        axes.plot(steps, values, marker="o", markersize=3.5, markevery=marked.tolist(), **style)
    _mark_steps(axes)
    if lost := len(everything) - len(finite):
        axes.set_xlabel(f"step    (\N{MULTIPLICATION SIGN}: {lost:,} NaN or infinite)")
    if not len(finite):
        axes.set_yticks([])


def _condensed(steps: Array, values: Array) -> tuple[Array, Array, Array, Array]:
    """The middle, least, mean and greatest of each stretch of points, so that no spike is lost."""
    starts = np.linspace(0, len(steps), _MOST_POINTS, endpoint=False).astype(int)
    counts = np.add.reduceat(np.isfinite(values).astype(float), starts)
    means = np.add.reduceat(np.nan_to_num(values), starts) / np.where(counts, counts, np.nan)
    middles = np.add.reduceat(steps, starts) / np.diff(starts, append=len(steps))
    return middles, np.fmin.reduceat(values, starts), means, np.fmax.reduceat(values, starts)


def _drawable(values: Sequence[float]) -> Array:
    array = np.array(values, dtype=float)
    return np.where(np.isfinite(array), array.clip(-_LARGEST, _LARGEST), np.nan)


def _mark_steps(axes: Axes) -> None:
    axes.set_xlabel("step")
    low, high = axes.get_xlim()
    if high - low < 1:
        axes.set_xlim((low + high) / 2 - 1, (low + high) / 2 + 1)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}" if high < 1e7 else ticker.EngFormatter(sep=""))


def _mark_logarithms(axis: Any) -> None:
    """matplotlib's own labels for these are formulas, which are turned off."""
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(ticker.LogFormatter())


def _add_legend(figure: Figure, entries: list[tuple[str, dict[str, Any]]]) -> None:
    """Below the panels, in a figure that grows to hold it."""
    width, height = figure.get_size_inches()
    labels = [_wrapped(name, 80, lines=1) for name, _ in entries]
    columns = max(1, min(len(labels), int(width / (0.7 + 0.075 * max(map(len, labels))))))
    figure.set_size_inches(width, height + 0.2 * math.ceil(len(labels) / columns))
    handles = [Line2D([], [], **style) for _, style in entries]
    labels = [f" {label}" for label in labels]  # one that begins with "_" would be left out
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def _style(number: int) -> dict[str, Any]:
    return {"color": f"C{number % 10}", "linestyle": _LINES[number // 10 % len(_LINES)]}


def _wrapped(text: str, width: int, lines: int = 3) -> str:
    """Both ends of a long name are kept, as those tell names apart."""
    text = "".join(each if each.isprintable() else "?" for each in text)
    if len(text) > width * lines:
        half = (width * lines - 1) // 2
        text = f"{text[:half]}\N{HORIZONTAL ELLIPSIS}{text[-half:]}"
    # Lines end after a slash or a space where they can.
    pieces = re.findall(rf".{{1,{width}}}$|.{{{width // 2},{width - 1}}}[/ ]|.{{{width}}}", text)
    return "\n".join(pieces)
