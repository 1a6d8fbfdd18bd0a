import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import astuple

from trt_async.analysis.measures import Histogram, counted, format_us
from trt_async.analysis.profile import Profile, profile_logs
from trt_async.analysis.trace import Trace
from trt_async.cli.explain import print_group
from trt_async.cli.files import PAGE, TRACE, replacing
from trt_async.cli.stages import print_pipelines
from trt_async.cli.terminal import console, plain
from trt_async.cli.verdicts import print_report, print_table, say, table
from trt_async.errors import InvalidInput, Unavailable
from trt_async.gates.results import format_bytes

_ROWS = 8
_ENDS = ["Answered", "Failed", "Cancelled", "Expired", "Refused"]


def report(
    logs: Annotated[
        list[str], typer.Argument(help="Logs, plain or gzipped; - for standard input.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write one HTML page that works offline.")
    ] = None,
    trace: Annotated[Path | None, typer.Option(help="Write a trace for Perfetto.")] = None,
    last: Annotated[bool, typer.Option("--last", help="Report only the latest run.")] = False,
) -> None:
    """Show where the memory and the time went. Exits 0 whatever the verdict."""
    targets = [path for path in (output, trace) if path]
    named = [*map(os.path.realpath, logs), *map(os.path.realpath, targets)]
    for target in targets:
        if named.count(os.path.realpath(target)) > 1:
            raise InvalidInput(f"{target} is named twice, and would be overwritten")
    if output:  # Before a long read, not after it.
        try:
            from trt_async.analysis.page import render
        except ImportError as error:
            raise Unavailable("the HTML page needs: pip install 'trt-async[report]'") from error

    with ExitStack() as files:
        page = files.enter_context(replacing(output, PAGE)) if output else None
        tracer = Trace(files.enter_context(replacing(trace, TRACE))) if trace else None
        verdicts, profiles = profile_logs(logs, last=last, also=tracer.add if tracer else None)
        if tracer:
            tracer.close()
        if page:
            page.write(render(verdicts, profiles).encode())

    print_report(verdicts)
    if not verdicts.requests.answered:
        console.print(plain("No request was answered.", "yellow"))
    for run, profile in profiles.items():
        console.print()
        console.print(plain(f"Run {run}, over {format_us(profile.seconds * 1e6)}", "bold"), "\n")
        _print_profile(profile)
    for target in targets:
        console.print(plain(f"Wrote {target}"), soft_wrap=True)


def _print_profile(profile: Profile) -> None:
    memory = table("Memory from", numbers=["Leaked", "Still live", "Peak"])
    for name, origin in profile.origins()[:_ROWS]:
        sizes = (format_bytes(n) if n else "-" for n in (origin.leaked, origin.live, origin.peak))
        memory.add_row(plain(name), *sizes, style="red" if origin.leaked else "")
    print_table(memory)
    if profile.peak_outside is not None:
        outside = format_bytes(profile.peak_outside)
        console.print(
            f"Peak memory leaves out what is outside the pool, which reached {outside}.\n"
        )

    if host := [point.total for point in profile.host.points()]:
        ends = map(format_bytes, (host[0], host[-1], max(host)))
        console.print("Host memory went from {} to {}, and peaked at {}.\n".format(*ends))

    requests = table("Engine", numbers=_ENDS)
    batches = table("Engine", numbers=["Median batch", "Lanes"])
    latency = table("Engine", "Latency", numbers=["Median", "p99", "Longest"])
    priorities = table("Engine", "Priority", numbers=["Answered", "Median", "p99", "Longest"])
    layers = table("Engine", "Slowest layers", numbers=["Mean"])
    for name, engine in profile.engines.items():
        requests.add_row(plain(name), *(f"{count:,}" for count in astuple(engine.requests)))
        if engine.batches:
            batches.add_row(plain(name), str(engine.batches.percentile(50)), str(len(engine.lanes)))
        for row, (part, times) in enumerate(engine.latencies.parts().items()):
            latency.add_row(plain("" if row else name), part, *_spread(times))
        for row, (priority, times) in enumerate(engine.latencies.priorities().items()):
            answered = f"{times.counts.total():,}"
            priorities.add_row(plain("" if row else name), priority, answered, *_spread(times))
        for row, (layer, spent) in enumerate(engine.slowest_layers()[:_ROWS]):
            layers.add_row(plain("" if row else name), plain(layer), format_us(spent.mean_us))
    groups = profile.slow_pipelines()
    pipelines = table("Pipeline", numbers=_ENDS)
    for name, served in groups.items():
        pipelines.add_row(plain(name), *(f"{count:,}" for count in astuple(served.requests)))
    print_table(pipelines)
    for served in groups.values():
        print_pipelines(served)
    if groups and profile.engines:
        console.print("What follows is about the engines, for which each stage is a request.\n")
    for each in (requests, batches, latency, priorities, layers):
        print_table(each)
    for name, group in profile.slow().items():
        print_group(group, name)
    for name, audit in profile.audits.items():
        say(audit.summary(name))
    if stalled := profile.stalled:
        stalls, longest = counted(stalled.counts.total(), "stall"), format_us(stalled.largest)
        console.print(f"The event loop had {stalls}, and the longest lasted at least {longest}.")
    for incident in (*profile.incidents.others, *profile.incidents.failures):
        say(f"{incident} ({incident.count:,} in all)", "yellow")
        if incident.remedy:
            say(f"Remedy: {incident.remedy}", indent=2)


def _spread(times: Histogram) -> list[str]:
    return [format_us(us) for us in (times.percentile(50), times.percentile(99), times.largest)]
