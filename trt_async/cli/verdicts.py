"""A report, for the terminal."""

from collections.abc import Sequence

from rich import box
from rich.table import Column, Table
from rich.text import Text

from trt_async.analysis.findings import grouped
from trt_async.analysis.measures import clip
from trt_async.analysis.verdicts import setting
from trt_async.cli.terminal import console, plain
from trt_async.gates import Report, RunReport, Verdict
from trt_async.gates.requests import format_counts, format_refusals
from trt_async.gates.results import format_bytes

_STYLES = {
    Verdict.PASSED: "green",
    Verdict.FAILED: "bold red",
    Verdict.INCONCLUSIVE: "yellow",
    Verdict.NOT_APPLICABLE: "dim",
}
_FULL_RUNS = 3  # With more runs than this, one that passed with no warning gets a single line.
_MOST_IN_FULL = 10  # And so do all but this many of the others, the worst and latest.
_LONGEST = 2000


def badge(verdict: Verdict) -> Text:
    return Text(verdict, _STYLES[verdict])


def table(*headers: str, numbers: Sequence[str] = ()) -> Table:
    columns = [Column(header, overflow="fold") for header in headers]
    columns += [Column(header, justify="right", no_wrap=True) for header in numbers]
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def print_table(rows: Table) -> None:
    if rows.row_count:
        console.print(rows)
        console.print()


def say(text: str, style: str = "", indent: int = 0) -> None:
    console.print(plain(" " * indent + text, style), soft_wrap=True)


def print_advice(evidence: Sequence[str], remedy: str) -> None:
    for sentence in evidence:
        say(sentence, indent=2)
    if remedy:
        say(f"Remedy: {remedy}")
    if evidence or remedy:
        console.print()


def print_report(report: Report, *, overview: bool = False) -> None:
    several, few = len(report.runs) > 1, len(report.runs) <= _FULL_RUNS
    notable = [
        run for run in report.runs if few or run.findings or run.verdict is not Verdict.PASSED
    ]
    notable.sort(key=lambda run: -list(Verdict).index(run.verdict))
    in_full = {run.run for run in notable[-_MOST_IN_FULL:]}
    for run in report.runs:
        title = _short(f"Run {run.run or '?'}, {setting(run)}:", "bold")
        counts = [f"({format_counts(run.requests, run.failed_loads)})"] if several else []
        console.print(title, badge(run.verdict), *counts, soft_wrap=True)
        if run.run in in_full:
            _print_run(run, overview)
    if len(notable) > _MOST_IN_FULL:
        console.print(f"{_MOST_IN_FULL} runs are shown in full; `check --json` has them all.")
    for damage in report.damage:
        console.print(plain(damage, "yellow"), soft_wrap=True)
    if report.refusals:
        console.print(f"Refusals: {format_refusals(report.refusals)}", soft_wrap=True)
    total = format_counts(report.requests, report.failed_loads)
    console.print(f"Requests: {total}", soft_wrap=True)
    proof = "with runtime proof" if report.runtime_proof else "with no runtime proof"
    console.print(Text.assemble("Verdict: ", badge(report.verdict), f", {proof}"))


def _short(value: object, style: str = "") -> Text:
    return plain(clip(str(value), _LONGEST), style)


def _print_run(run: RunReport, overview: bool) -> None:
    peak = format_bytes(run.peak_bytes)
    console.print(f"{run.events:,} events, {run.inferences:,} inferences, peak memory {peak}")
    for line in (*run.blockers, *run.notes):
        console.print(_short(line, "yellow" if line in run.blockers else "dim"))

    gates = table("Gate", "Verdict", "Notes")
    for name, result in run.gates.items():
        proof = ["runtime proof"] if result.runtime_proof else []
        gates.add_row(name, badge(result.verdict), _short("; ".join([*proof, *result.notes])))
    console.print()
    print_table(gates)

    if overview:
        interfaces = table("Interface", "Shown", "Callbacks", "Blocked by")
        for interface, usage in run.interfaces.items():
            blockers = _short("; ".join(usage.blockers[:2]))
            style = "dim" if usage.shown == "unused" else ""
            interfaces.add_row(
                interface, usage.shown, f"{usage.callbacks:,}", blockers, style=style
            )
        print_table(interfaces)

    for group in grouped(run.findings):
        finding = group.first
        label = Text("warning", "yellow") if finding.verdict == "passed" else badge(finding.verdict)
        console.print(label, _short(f"{finding} {group.rest}".rstrip()), soft_wrap=True)
