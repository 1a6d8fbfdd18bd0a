import gc
from typing import Annotated

import typer

from trt_async.analysis import explainer
from trt_async.analysis.explanation import Explanation, SlowGroup, SlowRequest
from trt_async.analysis.measures import clip, format_context, format_seconds
from trt_async.cli.stages import print_pipeline, print_pipelines
from trt_async.cli.terminal import console, plain
from trt_async.cli.verdicts import print_advice, print_table, say, table

_MOST_SHOWN = 10


def explain(
    logs: Annotated[
        list[str], typer.Argument(help="Logs, plain or gzipped; - for standard input.")
    ],
    request: Annotated[
        int | None, typer.Option(metavar="ID", help="Explain this request, however it ended.")
    ] = None,
    run: Annotated[str | None, typer.Option(metavar="ID", help="Keep to this run.")] = None,
    last: Annotated[bool, typer.Option("--last", help="Keep to the latest run.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the explanation as JSON.")] = False,
) -> None:
    """Say why the slowest 1% of requests, or one request, took so long."""
    gc.disable()  # Events form no cycles, and looking for them would take a fifth of the time.
    try:
        explanation = explainer.explain(*logs, request=request, run=run, last=last)
    finally:
        gc.enable()
    if as_json:
        typer.echo(explanation.to_json().encode())  # UTF-8, whatever the locale.
        return
    if request is None:
        _print_run(explanation)
    else:
        for match in explanation.matches[:_MOST_SHOWN]:
            print_pipeline(match)
        _print_matches(explanation.slowest)
    _print_list("Audits in the run:", explanation.audits, style="")
    _print_list("Crashes in the run:", explanation.crashes)
    _print_list("What cannot be told:", explanation.unknown)


def print_group(group: SlowGroup, engine: str = "") -> None:
    say(f"{engine}: {group.summary}" if engine else group.summary, "bold")
    _print_causes(group)
    if group.example and group.evidence:
        say(f"The evidence is from {_title(group.example)}:")
    print_advice(group.evidence, group.remedy)


def _print_list(title: str, lines: list[str], style: str = "yellow") -> None:
    if lines:
        console.print(title, style="bold")
    for line in lines[:_MOST_SHOWN]:
        say(line, style, indent=2)
    if len(lines) > _MOST_SHOWN:
        say(f"--json has all {len(lines):,} of these.", indent=2)


def _print_run(explanation: Explanation) -> None:
    for group in explanation.pipelines.values():
        print_pipelines(group, runs=len(explanation.runs) > 1)
    if explanation.pipelines and explanation.count:
        say("What follows is about the engines, for which each stage is a request.")
    if explanation.count or not explanation.pipelines:
        _print_slowest(explanation)
    say(f"Requests: {explanation.requests}.")
    if explanation.unanswered:
        examples = ", ".join(f"{n} ({reason})" for reason, n in explanation.unanswered.items())
        say(f"Only answered requests are ranked. For others, try --request with {examples}.")


def _print_slowest(explanation: Explanation) -> None:
    """The summary comes before any text of the user's, so that the main cause is named first."""
    print_group(explanation)
    several = len(explanation.runs) > 1
    slowest = table("Request", *["Run"] * several, "Engine", "Cause", "Context", numbers=["Time"])
    for it in explanation.slowest:
        cells = [it.id or "-", *[clip(it.run)] * several, it.engine, it.cause or "unknown"]
        slowest.add_row(
            *map(plain, [*cells, format_context(it.context)]), format_seconds(it.seconds)
        )
    print_table(slowest)
    if len(explanation.engines) > 1:
        for engine, group in explanation.engines.items():
            if group.slowest == explanation.slowest and group.causes == explanation.causes:
                say(f"{engine}: {group.summary}", "bold")
                console.print()
            else:
                print_group(group, engine)


def _print_matches(matches: list[SlowRequest]) -> None:
    for match in matches[:_MOST_SHOWN]:
        say(match.summary, "bold")
        facts = {"Engine": match.engine, "run": clip(match.run), "event": match.event}
        facts |= {"rows": match.rows, "priority": match.priority}
        known = [f"{name} {value}" for name, value in facts.items() if value is not None]
        say(", ".join(filter(None, [*known, format_context(match.context)])))
        _print_causes(match)
        print_advice(match.evidence, match.remedy)


def _print_causes(blamed: SlowGroup | SlowRequest) -> None:
    console.print()
    times = dict(blamed.causes)
    if blamed.undivided:
        times["on a lane, undivided"] = blamed.undivided
    whole = sum(filter(None, times.values()))
    causes = table("Cause", numbers=["Time", "Share"])
    for cause, time in sorted(times.items(), key=lambda it: -(it[1] or 0)) if whole else ():
        causes.add_row(cause, format_seconds(time), "" if time is None else f"{time / whole:.0%}")
    print_table(causes)


def _title(request: SlowRequest) -> str:
    return f"request {request.id} to {request.engine}, which took {format_seconds(request.seconds)}"
