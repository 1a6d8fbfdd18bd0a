"""One HTML page that holds everything it needs. This module needs the ``report`` extra."""

from datetime import UTC, datetime

import jinja2
from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

from trt_async.analysis import charts
from trt_async.analysis.checking import setting
from trt_async.analysis.measures import clip, format_us
from trt_async.analysis.profiling import Profile
from trt_async.gates import Report, Verdict
from trt_async.gates.requests import format_counts
from trt_async.gates.results import format_bytes


def _shorten(value: object) -> object:
    """No line of a log can make the page large. What is already markup is our own."""
    return value if hasattr(value, "__html__") else clip(str(value), 600)


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("trt_async.analysis", "templates"),
    autoescape=True,
    finalize=_shorten,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
_templates.filters |= {
    "bytes": format_bytes,
    "us": format_us,
    "number": "{:,}".format,
    "percent": "{:.0%}".format,
    "setting": setting,
    "counts": lambda run: format_counts(run.requests, run.failed_loads),
    "date": lambda time: f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC",
}


def render(report: Report, profiles: dict[str, Profile]) -> str:
    rank, newest_first = list(Verdict).index, report.runs[::-1]
    return _templates.get_template("page.html").render(
        report=report,
        runs=sorted(newest_first, key=lambda run: rank(run.verdict)),
        findings=sorted(report.findings, key=lambda finding: rank(finding.verdict)),
        profiles=[(run, profiles[run.run]) for run in newest_first if run.run in profiles],
        charts=charts,
        plotly=get_plotlyjs(),
    )
