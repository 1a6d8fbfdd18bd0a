from typing import Annotated

import typer
from msgspec.structs import asdict
from rich.text import Text

from trt_async.analysis.comparison import Comparison, Limits, compare, describe
from trt_async.analysis.measures import format_us
from trt_async.cli.terminal import EXIT_CODES, console, plain
from trt_async.cli.verdicts import badge, print_table, table
from trt_async.gates.results import format_bytes

_TACTICS_SHOWN = 20


def diff(
    a: Annotated[str, typer.Argument(help="The log to compare with.")],
    b: Annotated[str, typer.Argument(help="The new log.")],
    max_memory: Annotated[
        float | None, typer.Option(help="The percent by which peak memory may rise.")
    ] = None,
    max_latency: Annotated[
        float | None, typer.Option(help="The percent by which median latency may rise.")
    ] = None,
    max_p99: Annotated[
        float | None, typer.Option(help="The percent by which p99 latency may rise.")
    ] = None,
    max_tactics: Annotated[
        int | None, typer.Option(help="How many layers may change their tactic.")
    ] = None,
    max_failures: Annotated[
        float,
        typer.Option(
            help="The percentage points by which the share of failed, expired and "
            "refused requests may rise."
        ),
    ] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the comparison as JSON.")] = False,
) -> None:
    """Compare the latest runs of two logs. Exits 1 if B is worse, 3 if that cannot be told."""
    comparison = compare(a, b, Limits(max_memory, max_latency, max_p99, max_tactics, max_failures))
    if as_json:
        typer.echo(comparison.to_json().encode())
    else:
        _print(comparison)
    raise typer.Exit(EXIT_CODES[comparison.verdict])


def _print(comparison: Comparison) -> None:
    console.print(plain("A is run {}, and B is run {}.".format(*comparison.runs), "bold"), "\n")
    figures = table("Figure", numbers=["A", "B", "Change"])
    for figure in comparison.figures:
        show = format_bytes if figure.measure == "peak_bytes" else format_us
        sides = ("-" if side is None else show(side) for side in (figure.a, figure.b))
        change = "-" if figure.change is None else f"{figure.change:+.1f}%"
        style = "bold red" if figure.exceeded else ""
        figures.add_row(plain(describe(figure)), *sides, change, style=style)
    print_table(figures)

    counts = table("Count", numbers=["A", "B"])
    before, after = map(asdict, comparison.requests)
    for end in before:
        counts.add_row(f"{end} requests", f"{before[end]:,}", f"{after[end]:,}")
    for reason in comparison.refusals[0] | comparison.refusals[1]:
        counts.add_row(f"  {reason}", *(f"{side.get(reason, 0):,}" for side in comparison.refusals))
    counts.add_row("failed loads", *(f"{count:,}" for count in comparison.failed_loads))
    print_table(counts)

    verdicts = table("Gate", "A", "B")
    for gate, pair in comparison.verdicts.items():
        verdicts.add_row(gate, *map(badge, pair))
    print_table(verdicts)

    tactics = table("Engine", "Layer", "Tactic in A", "Tactic in B")
    for tactic in comparison.tactics[:_TACTICS_SHOWN]:
        cells = (tactic.engine, tactic.layer, tactic.a or "-", tactic.b or "-")
        tactics.add_row(*map(plain, cells))
    print_table(tactics)
    if layers := comparison.layers_compared:
        console.print(f"Tactics differ in {len(comparison.tactics):,} of {layers:,} layers.")

    remarks = {"bold red": comparison.regressions, "yellow": comparison.doubts}
    for style, lines in {"dim": comparison.notes, **remarks}.items():
        for line in lines:
            console.print(plain(line, style), soft_wrap=True)
    console.print(Text.assemble("Comparison: ", badge(comparison.verdict)))
