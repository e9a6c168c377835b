"""The geometry of the pages' charts. The templates draw it as SVG, so a page needs no script library."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bvblend.records import Floats

WIDTH, HEIGHT = 400, 180  # of the plotted area
_MOST_POINTS = 200
_MOST_COLUMNS = 80
_MOST_ROWS = 40
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#555555"]

Curve = tuple[Sequence[float], Sequence[float | None]]  # steps, and a value for each


def colour(number: int) -> str:
    """Colours that stay apart for colour-blind readers, and then hues by the golden angle."""
    return (
        _COLOURS[number] if number < len(_COLOURS) else f"hsl({number * 137.5 % 360:.0f} 60% {35 + number % 3 * 12}%)"
    )


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    size: float
    ticks: list[tuple[float, str]]  # where, and the label

    @classmethod
    def over(cls, low: float, high: float, size: float, least_step: float = 0) -> "Axis":
        rough = max((high - low) / 5, least_step) or 0.2
        step = next(x for unit in (1, 2, 5, 10) if (x := unit * 10 ** math.floor(math.log10(rough))) >= rough)
        first = math.floor(low / step)
        last = max(math.ceil(high / step - 1e-9), first + 1)
        ticks = [((at - first) / (last - first) * size, f"{at * step:,.6g}") for at in range(first, last + 1)]
        return cls(first * step, last * step, size, ticks)

    def place(self, values: Floats) -> Floats:
        return (values - self.low) / (self.high - self.low) * self.size


@dataclass(frozen=True)
class Line:
    name: str
    colour: str
    dashed: bool
    points: list[list[float]]


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    x: Axis
    y: Axis
    lines: list[Line]
    unit: str


def chart(title: str, note: str, curves: Sequence[tuple[str, str, bool, Curve]], unit: str = "step") -> Chart | None:
    """Each curve has a name, a colour and whether it is dashed. None if no curve has a value."""
    thinned = [(name, colour, dashed, _thinned(curve)) for name, colour, dashed, curve in curves]
    steps, values = np.hstack([points for *_, points in thinned])
    if not len(steps):
        return None
    x = Axis.over(0, steps.max(), WIDTH, least_step=1)
    y = Axis.over(min(0, values.min()), max(0, values.max()), HEIGHT)
    lines = [
        Line(name, colour, dashed, np.stack([x.place(steps), HEIGHT - y.place(values)], axis=1).round(1).tolist())
        for name, colour, dashed, (steps, values) in thinned
        if len(steps)
    ]
    return Chart(title, note, x, y, lines, unit)


def _thinned(curve: Curve) -> Floats:
    """`[step or value, points]`: the known values, as means of neighbours if there are many."""
    points = np.array(curve, dtype=np.float64).reshape(2, -1)
    points = points[:, ~np.isnan(points[1])]
    if points.shape[1] <= _MOST_POINTS:
        return points
    return np.stack([part.mean(1) for part in np.array_split(points, _MOST_POINTS, axis=1)], axis=1)


@dataclass(frozen=True)
class HeatMap:
    title: str
    columns: int
    steps_per_column: int
    last_step: int
    low: float
    high: float
    rows: list[tuple[int, list[tuple[int, float, str]]]]  # a cluster, and each cell's column, value and colour
    hidden_rows: int


def heat_map(title: str, history: Mapping[int, Mapping[str, Sequence[float]]], name: str) -> HeatMap | None:
    """One figure of the most visited clusters, by step. None if the run has no such figure."""
    visited = sorted((x for x in history if name in history[x]), key=lambda cluster: -len(history[cluster]["step"]))
    if not visited:
        return None
    last = int(max(history[cluster]["step"][-1] for cluster in visited))
    width = math.ceil(last / _MOST_COLUMNS)
    means: dict[int, dict[int, float]] = {}
    for cluster in sorted(visited[:_MOST_ROWS]):
        columns = (np.array(history[cluster]["step"]) - 1) // width
        counts, sums = np.bincount(columns), np.bincount(columns, history[cluster][name])
        means[cluster] = {int(at): float(sums[at] / counts[at]) for at in np.flatnonzero(counts)}
    values = [value for row in means.values() for value in row.values()]
    low, high = min(0, *values), max(values) if max(values) > min(0, *values) else 1
    rows = [
        (cluster, [(at, value, shade((value - low) / (high - low))) for at, value in row.items()])
        for cluster, row in means.items()
    ]
    return HeatMap(title, math.ceil(last / width), width, last, low, high, rows, len(visited) - len(rows))


def shade(share: float) -> str:
    """From pale yellow through teal to dark blue."""
    channels = zip((0xF7, 0xEC, 0xA8), (0x41, 0xB6, 0xC4), (0x14, 0x24, 0x70), strict=True)
    return "#" + "".join(f"{round(np.interp(share, (0, 0.5, 1), stops)):02x}" for stops in channels)
