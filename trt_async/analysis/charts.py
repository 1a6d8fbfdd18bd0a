"""A profile's charts, as Plotly figures in plain data."""

import html
import math
from collections import Counter
from typing import Any

from trt_async.analysis.measures import OTHERS, Histogram, Point, format_us
from trt_async.analysis.profiling import Activity, Profile

Figure = dict[str, Any]

_COLOURS = (
    *("#3b6fd4", "#1fa38a", "#e39b2d", "#8e63ce", "#d65a7a"),
    *("#5bb4e0", "#86b040", "#b9764a", "#9aa3b2"),
)
_SAMPLED = ("reserved by the pool", "outside the pool")
_BINS = 48


def memory(profile: Profile) -> Figure | None:
    points = profile.memory.points()
    if not points:
        return None
    points.append(points[-1]._replace(time=profile.seconds))
    peaks = {name: max(p.parts.get(name, 0) for p in points) for name in points[-1].parts}
    largest = sorted(peaks, key=lambda name: -peaks[name])[: len(_COLOURS) - 1]
    shown = [name for name in peaks if name in largest and name != OTHERS]
    series = {name: [p.parts.get(name, 0) for p in points] for name in shown}
    if len(shown) < len(peaks):
        series[OTHERS] = [p.total - sum(p.parts.get(name, 0) for name in shown) for p in points]
    unit, scale = _unit(max(point.total for point in points))
    data = [
        _line(name, points, sizes, unit, scale, color=colour, width=0, shape="hv")
        | {"stackgroup": "live", "fillcolor": f"{colour}d9"}
        for (name, sizes), colour in zip(series.items(), _COLOURS, strict=False)
    ]
    return _over_time(profile, data, unit)


def driver(profile: Profile) -> Figure | None:
    """Apart from the ledger's chart, since a CUDA context alone may dwarf a model."""
    points = profile.samples.points()
    data = []
    unit, scale = _unit(max((size for p in points for size in p.parts.values()), default=0))
    for name, colour in zip(_SAMPLED, _COLOURS[::2], strict=False):
        if known := [point for point in points if name in point.parts]:
            sizes = [point.parts[name] for point in known]
            line = _line(name, known, sizes, unit, scale, color=colour, width=1.5)
            data.append(line | {"mode": "lines+markers", "marker": {"size": 4}})
    return _over_time(profile, data, unit) if data else None


def latency(engine: Activity) -> Figure:
    """Both parts over the same bins, which are even on a logarithmic axis."""
    values = [_log(value) for value in [*engine.queued.counts, *engine.running.counts]]
    low, high = min(values), max(values)
    step = max(high - low, 1) / _BINS
    data = []
    parts = {"on a lane": engine.running, "queued": engine.queued}
    for (name, times), colour in zip(parts.items(), _COLOURS[::2], strict=False):
        bins: Counter[int] = Counter()
        for value, count in times.counts.items():
            bins[round((_log(value) - low) / step)] += count
        places = [round(low + index * step, 3) for index in bins]
        data.append(
            _bars(places, list(bins.values()), colour, "%{y:,} requests near %{customdata}")
            | {"name": name, "customdata": [format_us(round(10**x)) for x in places]}
            | {"width": step * 0.92, "opacity": 0.8}
        )
    multiples = (1, 2, 5) if high - low < 2 else (1,)
    ticks = [m * 10**power for power in range(int(low), int(high) + 2) for m in multiples]
    labels = [format_us(tick).replace(".00", "") for tick in ticks]
    axis = {"tickvals": [_log(tick) for tick in ticks], "ticktext": labels}
    return _figure(
        data,
        axis,
        {"title": {"text": "requests", "standoff": 12}},
        barmode="overlay",
        showlegend=True,
    )


def batches(sizes: Histogram) -> Figure:
    bars = _bars(list(sizes.counts), list(sizes.counts.values()), _COLOURS[1], "%{y:,} of %{x}")
    axis = {
        "title": {"text": "requests in one execution"},
        "range": [0, max(sizes.largest, 7) + 1],
        "tickformat": "d",
    }
    return _figure([bars | {"width": 0.8}], axis, {"title": {"text": "executions", "standoff": 12}})


def _log(us: int) -> float:
    return math.log10(max(us, 1))


def _unit(size: int) -> tuple[str, int]:
    power = min(max(size.bit_length() - 2, 0) // 10, 3)
    return ("B", "KiB", "MiB", "GiB")[power], 1024**power


def _line(
    name: str, points: list[Point], sizes: list[int], unit: str, scale: int, **line: object
) -> Figure:
    return {
        "name": html.escape(name, quote=False),  # Plotly reads a subset of HTML in its labels.
        "x": [round(point.time, 5) for point in points],
        "y": [round(size / scale, 3) for size in sizes],
        "mode": "lines",
        "line": line,
        "hovertemplate": f"%{{y:,.1f}} {unit}",
    }


def _bars(x: list[Any], y: list[int], colour: str, hover: str) -> Figure:
    look = {"marker": {"color": colour}, "hovertemplate": f"{hover}<extra></extra>"}
    return {"type": "bar", "x": x, "y": y, **look}


def _over_time(profile: Profile, data: list[Figure], unit: str) -> Figure:
    seconds = {"ticksuffix": " s", "range": [0, max(profile.seconds, 1e-3)]}
    size = {"ticksuffix": f" {unit}", "rangemode": "tozero"}
    return _figure(data, seconds, size, hovermode="x unified", showlegend=True)


def _figure(data: list[Figure], x: Figure, y: Figure, **layout: object) -> Figure:
    axis = {"automargin": True, "gridcolor": "#e8ebf0", "zerolinecolor": "#c9cfda"}
    return {
        "data": data,
        "layout": {
            "xaxis": {**axis, "showgrid": False, "zeroline": False, "ticks": "outside", **x},
            "yaxis": {**axis, "fixedrange": True, "ticklabelstandoff": 6, **y},
            "font": {"family": "Inter, system-ui, sans-serif", "size": 12, "color": "#4a5365"},
            "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
            "margin": {"l": 8, "r": 8, "t": 8, "b": 8},
            "hoverlabel": {"namelength": 60},
            **layout,
        },
    }
