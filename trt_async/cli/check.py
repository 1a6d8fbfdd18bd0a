from typing import Annotated

import typer

from trt_async.analysis import verdicts
from trt_async.cli.terminal import EXIT_CODES
from trt_async.cli.verdicts import print_report
from trt_async.errors import InvalidInput
from trt_async.gates import RunReport


def check(
    logs: Annotated[
        list[str], typer.Argument(help="Logs, plain or gzipped; - for standard input.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    last: Annotated[bool, typer.Option("--last", help="Judge only the latest run.")] = False,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep reading, and print each change of verdict.")
    ] = False,
) -> None:
    """Judge logs. Exits 0 if passed, 1 if failed, 3 if inconclusive, 2 if unusable."""
    if follow and len(logs) > 1:
        raise InvalidInput("--follow takes one log")
    reports = (
        verdicts.check_as_it_grows(logs[0], last=last)
        if follow
        else [verdicts.check(*logs, last=last)]
    )
    shown = None
    for report in reports:
        gist = [_gist(run) for run in report.runs], report.damage
        if gist != shown:
            shown = gist
            if as_json:
                typer.echo(report.to_json().encode())  # UTF-8, whatever the locale.
            else:
                print_report(report, overview=True)
    raise typer.Exit(EXIT_CODES[report.verdict])


def _gist(run: RunReport) -> object:
    """What is news to a follower. Counts change all the time, so only the first failure is."""
    return run.verdict, run.ended, len(run.findings), bool(run.requests.failed or run.failed_loads)
