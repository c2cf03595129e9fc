"""The geometry of a chart, which templates/parts.html draws as SVG.

Positions are percentages, so a chart stretches to a phone or a sheet of paper while its text
keeps its size. Users' words stay in the HTML around it, where the browser shapes them.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from matplotlib.ticker import MaxNLocator

Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    """`style` is a CSS class. A point that lacks a value is left out."""

    name: str
    points: Sequence[tuple[float | None, float | None]]
    style: str = "first"
    draw: Literal["line", "dots", "both"] = "line"

    @property
    def defined(self) -> list[Point]:
        return [(x, y) for x, y in self.points if x is not None and y is not None]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[tuple[float, str]]
    log: bool = False

    def at(self, value: float) -> float:
        scale = math.log if self.log else float
        return round(
            100 * (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low)), 2
        )


def _tick(value: float, share: bool) -> str:
    if share:
        return f"{value * 100:.6g}%"
    for size, suffix in ((1e9, "bn"), (1e6, "m"), (1e3, "k")):
        if 10 * size <= abs(value) < 1e13 or (size > 1e3 and size <= abs(value) < 1e13):
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}"


def axis(values: Iterable[float], *, share: bool = False) -> Axis:
    """Round limits around the values. A `share` is shown as a percentage, within 0 and 1."""
    found = list(values) or [0.0, 1.0]
    low, high = min(found), max(found)
    if high - low <= 1e-4 * abs(high):
        margin = 0.05 * abs(high) or 1.0
        low, high = (low - margin if low else 0.0), high + margin
    if share:
        low, high = max(low, 0), min(high, 1)
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high)
    step = float(ticks[1] - ticks[0])
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    kept = [index * step for index in range(first, last + 1)]
    return Axis(kept[0], kept[-1], [(tick, _tick(tick, share)) for tick in kept])


def log_axis(values: Iterable[float]) -> Axis:
    found = list(values)
    low, high = min(found) / 1.4, max(found) * 1.4
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    steps = (1, 2, 5) if high / low < 200 else (1,)
    ticks = [t for power in powers for step in steps if low <= (t := step * 10.0**power) <= high]
    ticks = ticks[:: math.ceil(len(ticks) / 7)] if len(ticks) > 1 else sorted(set(found))[:1]
    return Axis(low, high, [(tick, _tick(tick, False)) for tick in ticks], log=True)


def rate_axis(least: float) -> Axis:
    """Shares on a log scale up to 100%, from the power of ten at or under `least`."""
    lowest = min(max(math.floor(math.log10(least) + 1e-9), -4), -1)
    ticks = [10.0**power for power in range(lowest, 1)]
    return Axis(ticks[0], 1, [(tick, _tick(tick, True)) for tick in ticks], log=True)


@dataclass(frozen=True)
class Mark:
    """A numbered point with its interval. Without `x`, it is a level across the chart."""

    label: str
    x: float | None
    y: float
    interval: Sequence[float] = ()


@dataclass(frozen=True)
class Chart:
    title: str
    x_name: str
    x: Axis
    y: Axis
    series: Sequence[Series] = ()
    marks: Sequence[Mark] = ()

    def placed(self, series: Series) -> list[Point]:
        return [(self.x.at(x), round(100 - self.y.at(y), 2)) for x, y in series.defined]


def curves(
    title: str,
    x_name: str,
    series: Sequence[Series],
    *,
    share: bool = False,
    include: Iterable[float] = (),
) -> Chart:
    """Lines from x = 0. The other axis has room for `include`."""
    drawn = [each for each in series if each.defined]
    points = [point for each in drawn for point in each.defined]
    end = max((x for x, _ in points), default=1.0)
    x = Axis(0, end, [tick for tick in axis([0, end]).ticks if tick[0] <= end * 1.02])
    y = axis([*(y for _, y in points), *include], share=share)
    return Chart(title, x_name, x, y, drawn)


def against_ideal(title: str, x_name: str, found: Series, *, share: bool = False) -> Chart:
    """Points that would lie on the diagonal if the model were right."""
    values = [value for point in found.defined for value in point]
    both = axis([0, *values] if share else values, share=share)
    ideal = Series("Ideal", [(both.low, both.low), (both.high, both.high)], "guide")
    return Chart(title, x_name, both, both, [ideal, found])
