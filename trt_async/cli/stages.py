"""Pipelines and their stages, for the terminal."""

from trt_async.analysis.measures import clip, format_context, format_seconds
from trt_async.analysis.slow_pipelines import PipelineGroup, SlowPipeline
from trt_async.cli.terminal import console, plain
from trt_async.cli.verdicts import print_advice, print_table, say, table


def print_pipelines(group: PipelineGroup, *, runs: bool = False) -> None:
    """With ``runs``, say which run each request is of."""
    say(group.summary, "bold")
    console.print()
    stages = table("Stage", "Kind", numbers=["Calls", "Mean time", "Mean wait", "Critical path"])
    for it in group.stages:
        times = map(format_seconds, (it.seconds, it.wait))
        stages.add_row(plain(it.model), it.kind, f"{it.calls:,}", *times, f"{it.share:.0%}")
    print_table(stages)
    print_advice(group.evidence, group.remedy)
    slowest = table("Request", *["Run"] * runs, "Slowest stage", "Context", numbers=["Time"])
    for slow in group.slowest:
        stage = " ".join(filter(None, [slow.stage, slow.cause]))
        cells = [slow.id, *[clip(slow.run)] * runs, stage, format_context(slow.context)]
        slowest.add_row(*map(plain, cells), format_seconds(slow.seconds))
    print_table(slowest)


def print_pipeline(pipeline: SlowPipeline) -> None:
    say(pipeline.summary, "bold")
    facts = [f"Run {clip(pipeline.run)}", f"event {pipeline.event}"]
    say(", ".join(filter(None, [*facts, format_context(pipeline.context)])))
    console.print()
    stages = table("Stage", "Kind", "Outcome", numbers=["Start", "Time", "Wait", "Critical path"])
    for it in pipeline.stages:
        times = map(format_seconds, (it.start, it.seconds, it.wait))
        share = f"{it.critical / pipeline.seconds:.0%}" if it.critical else "-"
        stages.add_row(plain("  " * it.depth + it.model), it.kind, it.outcome, *times, share)
    print_table(stages)
    print_advice(pipeline.evidence, pipeline.remedy)
