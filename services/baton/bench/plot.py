"""A run as one picture. Only this module needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from baton.bench.summary import Record, Targets, latencies

_BLUE, _ORANGE, _GREY, _RED = "#0072b2", "#e69f00", "#777777", "#d55e00"  # Told apart with any colour vision.
_CURVE_POINTS = 1000
_TIME_BINS = 40


def draw(path: Path, title: str, records: Sequence[Record], targets: Targets) -> None:
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    (first, between), (timeline, throughput) = figure.subplots(2, 2)
    times = latencies(records)
    _distributions(first, "Time to the first token", {"requests": times.first_token}, targets.first_token_ms)
    curves = {"answer pace": times.answer_pace, "tokens": times.between_tokens, "messages": times.between_messages}
    _distributions(between, "Time between tokens", curves, targets.answer_pace_ms)
    _timeline(timeline, records, targets)
    _throughput(throughput, records)
    timeline.sharex(throughput)
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
    figure.savefig(path, dpi=120)


def _distributions(axes: Axes, title: str, curves: dict[str, NDArray[np.float64]], target: float) -> None:
    ranks = np.linspace(0, 100, _CURVE_POINTS)
    for (label, values), colour in zip(curves.items(), (_BLUE, _ORANGE, _GREY), strict=False):
        if len(values):
            axes.plot(np.percentile(values, ranks), ranks, color=colour, label=label)
    if axes.lines and target <= 2 * axes.get_xlim()[1]:  # A distant target would squash the curves.
        axes.axvline(target, color=_RED, linestyle="--", label=f"target, {target:g} ms")
    axes.set(title=title, xlabel="ms", ylabel="percentile", xlim=(0, None), ylim=(0, 101))


def _timeline(axes: Axes, records: Sequence[Record], targets: Targets) -> None:
    done = [record for record in records if not record.error]
    groups = (
        ("met the targets", _BLUE, "o", [(r.due, r.first_token_ms) for r in done if targets.met_by(r)]),
        ("missed one", _ORANGE, "^", [(r.due, r.first_token_ms) for r in done if not targets.met_by(r)]),
        ("failed, after this long", _RED, "x", [(r.due, 1000 * (r.ended - r.due)) for r in records if r.error]),
    )
    for label, colour, marker, points in groups:
        if points:
            axes.plot(*np.transpose(np.array(points)), marker, color=colour, markersize=4, label=label)
    axes.set(title="Each request's first token", xlabel="due at (s)", ylabel="ms", ylim=(0, None))


def _throughput(axes: Axes, records: Sequence[Record]) -> None:
    times = [moment for record in records for moment in record.times]
    counts = [count for record in records for count in record.counts]
    edges = np.linspace(0, max((record.ended for record in records), default=1), _TIME_BINS + 1)
    axes.stairs(np.histogram(times, edges, weights=counts)[0] / edges[1], edges, color=_BLUE, fill=True, alpha=0.7)
    axes.set(title="Output", xlabel="s", ylabel="tokens/s", ylim=(0, None))
