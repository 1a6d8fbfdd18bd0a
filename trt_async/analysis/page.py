"""One HTML page that holds everything it needs. This module needs the ``report`` extra."""

from datetime import UTC, datetime

import jinja2
from msgspec.structs import asdict
from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

from trt_async.analysis import charts
from trt_async.analysis.findings import grouped
from trt_async.analysis.measures import clip, counted, format_context, format_seconds, format_us
from trt_async.analysis.profile import Profile
from trt_async.analysis.verdicts import setting, shown_verdict
from trt_async.gates import Report, Verdict
from trt_async.gates.names import MOST_LISTED
from trt_async.gates.requests import format_counts, format_refusals
from trt_async.gates.results import format_bytes


def _shorten(value: object) -> object:
    """No line of a log can make the page large. What is already markup is our own, or is an
    error that was shortened when it was kept, and ends with its cause."""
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
    "seconds": format_seconds,
    "counted": counted,
    "context": format_context,
    "number": "{:,}".format,
    "percent": "{:.0%}".format,
    "setting": setting,
    "shown_verdict": shown_verdict,
    "outcomes": asdict,
    "refusals": format_refusals,
    "counts": lambda run: format_counts(run.requests, run.failed_loads),
    "date": lambda time: f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC",
}


def _headline(report: Report) -> tuple[str, Verdict]:
    """The page's title and its colour, which is never green for requests that got no answer."""
    if report.verdict is Verdict.PASSED:
        if not report.requests.answered:
            return "Passed, but nothing was answered", Verdict.INCONCLUSIVE
        if count := sum(
            1 for run in report.runs if run.requests.total and not run.requests.answered
        ):
            return f"Passed, but {counted(count, 'run')} answered nothing", Verdict.INCONCLUSIVE
        for count, what in ((report.requests.failed, "request"), (report.failed_loads, "load")):
            if count:
                return f"Passed, but {counted(count, what)} failed", Verdict.INCONCLUSIVE
    return report.verdict.capitalize(), report.verdict


def render(report: Report, profiles: dict[str, Profile]) -> str:
    rank, newest_first = list(Verdict).index, report.runs[::-1]
    detailed = [run for run in newest_first if run.run in profiles]
    findings = [finding for run in newest_first for finding in run.findings]
    headline, tone = _headline(report)
    return _templates.get_template("page.html").render(
        report=report,
        headline=headline,
        tone=tone,
        runs=sorted(newest_first, key=lambda run: rank(shown_verdict(run))),
        findings=grouped(findings),
        failures=[(run, it) for run in detailed for it in profiles[run.run].incidents.failures],
        detailed=detailed,
        profiles=profiles,
        # Links go by number, so that no text from a log becomes part of an address.
        anchors={run.run: f"run-{number}" for number, run in enumerate(detailed, 1)},
        charts=charts,
        most_models=MOST_LISTED,
        plotly=get_plotlyjs(),
    )
