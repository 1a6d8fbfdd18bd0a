"""A profile's charts, as Plotly figures in plain data.

Every colour here must show on both a light and a dark page. The page draws the legends itself,
from each figure's ``legend``, because Plotly cuts long names off on a narrow screen.
"""

import html
import math
from collections import Counter
from typing import Any

from trt_async.analysis.latencies import Latencies
from trt_async.analysis.measures import OTHERS, Histogram, Point, format_us
from trt_async.analysis.profile import Profile
from trt_async.events.latency import CAUSES
from trt_async.gates.results import format_bytes

Figure = dict[str, Any]

# Neighbours differ in lightness as well as in hue. Red is kept for leaks.
_COLOURS = ("#2f74d0", "#e69f00", "#00876c", "#e79ac8", "#7a4fc9", "#7fd0f5", "#96602e", "#cfcf3a")
_GREY, _RED = "#9aa3b2", "#d92d43"
_RULE, _SHADE, _CLEAR = (f"rgba(128,138,158,{opacity})" for opacity in (0.25, 0.09, 0))
_TAIL = 1.1  # The state at the end is drawn for a tenth longer, or it would have no width.
_SAMPLED = ("reserved by the pool", "outside the pool")
_BINS = 48

CAUSE_COLOURS = dict(zip(CAUSES, (_COLOURS[n] for n in (1, 4, 3, 5, 0, 2, 6)), strict=True))
CAUSE_COLOURS["undivided"] = _GREY


def memory(profile: Profile, leaked: int, certain: bool) -> Figure | None:
    """A leak is marked at the end, even if it is too small to see or was released late."""
    points = profile.memory.points()
    if not points:
        return None
    points.append(points[-1]._replace(time=_end(profile) * _TAIL))
    peaks = {name: max(p.parts.get(name, 0) for p in points) for name in points[-1].parts}
    largest = sorted(peaks, key=lambda name: -peaks[name])[: len(_COLOURS)]
    shown = [name for name in peaks if name in largest and name != OTHERS]
    series = {name: [p.parts.get(name, 0) for p in points] for name in shown}
    if len(shown) < len(peaks):
        series[OTHERS] = [p.total - sum(p.parts.get(name, 0) for name in shown) for p in points]
    unit, scale = _unit(max(point.total for point in points))
    colours = dict(zip(shown, _COLOURS, strict=False)) | {OTHERS: _GREY}
    data = [
        _line(name, points, sizes, unit, scale, color=colours[name], width=0, shape="hv")
        | {"stackgroup": "live", "fillcolor": colours[name]}
        for name, sizes in series.items()
    ]
    figure = _over_time(profile, data, unit, {name: colours[name] for name in series})
    if (peak := profile.peak) and peak.total:
        marker = {"symbol": "triangle-down", "size": 11, "color": _GREY}
        data.append(_line("peak", [peak], [peak.total], unit, scale))
        data[-1] |= {"mode": "markers", "marker": marker, "cliponaxis": False}
    if leaked:
        x, y = _end(profile), leaked / scale
        line = {"type": "line", "x0": x, "x1": x * _TAIL, "y0": y, "y1": y}
        figure["layout"]["shapes"].append(line | {"line": {"color": _RED, "width": 6}})
        words = f"{format_bytes(leaked)} {'leaked' if certain else 'may have leaked'}"
        place = {"x": x * (1 + _TAIL) / 2, "y": y, "ax": 0, "ay": -30, "xanchor": "right"}
        look = {"bgcolor": _RED, "arrowcolor": _RED, "font": {"color": "#fff"}, "borderpad": 3}
        figure["layout"]["annotations"] = [{"text": words, **place, **look}]
    return figure


def driver(profile: Profile) -> Figure | None:
    """Apart from the ledger's chart, since a CUDA context alone may dwarf a model."""
    points = profile.samples.points()
    data, legend = [], {}
    unit, scale = _unit(max((size for p in points for size in p.parts.values()), default=0))
    for name, colour in zip(_SAMPLED, _COLOURS, strict=False):
        if known := [point for point in points if name in point.parts]:
            sizes = [point.parts[name] for point in known]
            line = _line(name, known, sizes, unit, scale, color=colour, width=1.5, shape="hv")
            data.append(line | {"mode": "lines+markers", "marker": {"size": 4}})
            legend[name] = colour
    return _over_time(profile, data, unit, legend) if data else None


def host(profile: Profile) -> Figure | None:
    """A sample is logged only when the figure changes, so the last one holds to the end."""
    series = {"resident": profile.host.points(), "pinned pool": profile.pinned.points()}
    unit, scale = _unit(max((p.total for points in series.values() for p in points), default=0))
    data, legend = [], {}
    for (name, points), colour in zip(series.items(), _COLOURS[1:], strict=False):
        if points:
            points.append(points[-1]._replace(time=_end(profile) * _TAIL))
            sizes = [point.total for point in points]
            data.append(_line(name, points, sizes, unit, scale, color=colour, width=2, shape="hv"))
            legend[name] = colour
    return _over_time(profile, data, unit, legend) if data else None


def stalls(profile: Profile) -> Figure:
    """Each stall is a bar at the time that it ended."""
    points = profile.stalls.points()
    times, lags = [round(p.time, 5) for p in points], [p.total / 1000 for p in points]
    bars = _bars(times, lags, CAUSE_COLOURS["loop"], "stalled for %{y:,.0f} ms")
    return _over_time(profile, [bars | {"width": _end(profile) / 150}], "ms", {})


def latency(engine: Latencies) -> Figure:
    """The total or, if the log does not split time on a lane, a panel for that and one for the
    queue. Panels share their bins, which are even on a logarithmic axis."""
    parts = {"queued": (engine.queued, "y2"), "on a lane": (engine.running, "y")}
    if engine.split:
        parts = {"total": (engine.total, "y")}
    values = [_log(value) for times, _ in parts.values() for value in times.counts]
    low, high = min(values), max(values)
    step = max(high - low, 1) / _BINS
    data = []
    legend = dict(zip(parts, _COLOURS[len(parts) - 1 :: -1], strict=True))
    for name, (times, panel) in parts.items():
        bins: Counter[int] = Counter()
        for value, count in times.counts.items():
            bins[round((_log(value) - low) / step)] += count
        places = [round(low + index * step, 3) for index in bins]
        data.append(
            _bars(places, list(bins.values()), legend[name], "%{y:,} requests near %{customdata}")
            | {"name": name, "customdata": [format_us(round(10**x)) for x in places]}
            | {"width": step * 0.92, "yaxis": panel}
        )
    multiples = (1, 2, 5) if high - low < 2 else (1,)
    ticks = [m * 10**power for power in range(int(low), int(high) + 2) for m in multiples]
    labels = [format_us(tick).replace(".00", "") for tick in ticks]
    axis = {"tickvals": [_log(tick) for tick in ticks], "ticktext": labels}
    requests = {"title": {"text": "requests", "standoff": 8}}
    if engine.split:
        return _figure(data, axis, requests, {})
    figure = _figure(data, axis, requests | {"domain": [0, 0.45], "nticks": 3}, legend)
    figure["layout"]["yaxis2"] = figure["layout"]["yaxis"] | {"domain": [0.55, 1]}
    return figure


def batches(sizes: Histogram) -> Figure:
    bars = _bars(list(sizes.counts), list(sizes.counts.values()), _COLOURS[2], "%{y:,} of %{x}")
    axis = {
        "title": {"text": "requests in one execution"},
        "range": [0, max(sizes.largest, 7) + 1],
        "tickformat": "d",
    }
    executions = {"title": {"text": "executions", "standoff": 8}}
    return _figure([bars | {"width": 0.8}], axis, executions, {})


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


def _bars(x: list[Any], y: list[Any], colour: str, hover: str) -> Figure:
    look = {"marker": {"color": colour}, "hovertemplate": f"{hover}<extra></extra>"}
    return {"type": "bar", "x": x, "y": y, **look}


def _end(profile: Profile) -> float:
    return max(profile.seconds, 1e-3)


def _over_time(profile: Profile, data: list[Figure], unit: str, legend: dict[str, str]) -> Figure:
    end = _end(profile)
    seconds = {"ticksuffix": " s", "range": [0, end * _TAIL]}
    size = {"ticksuffix": f" {unit}", "rangemode": "tozero"}
    after = {"type": "rect", "x0": end, "x1": end * _TAIL, "y0": 0, "y1": 1, "yref": "paper"}
    shade = after | {"fillcolor": _SHADE, "line": {"width": 0}, "layer": "below"}
    return _figure(data, seconds, size, legend, hovermode="x unified", shapes=[shade])


def _figure(
    data: list[Figure], x: Figure, y: Figure, legend: dict[str, str], **layout: object
) -> Figure:
    axis = {"automargin": True, "gridcolor": _RULE, "zerolinecolor": _GREY, "tickcolor": _GREY}
    return {
        "data": data,
        "legend": legend,
        "layout": {
            "xaxis": {**axis, "showgrid": False, "zeroline": False, "ticks": "outside", **x},
            "yaxis": {**axis, "fixedrange": True, "ticklabelstandoff": 6, **y},
            "font": {"family": "Inter, system-ui, sans-serif", "size": 12},
            "paper_bgcolor": _CLEAR,
            "plot_bgcolor": _CLEAR,
            "showlegend": False,
            "margin": {"l": 8, "r": 8, "t": 8, "b": 8},
            "hoverlabel": {"namelength": 60, "bgcolor": "#161c2b", "font": {"color": "#fff"}},
            **layout,
        },
    }
