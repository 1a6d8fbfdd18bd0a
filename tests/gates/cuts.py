"""What rotation does to a run, at any point that a test chooses."""

from msgspec.structs import replace

from trt_async.events import Rotated
from trt_async.gates.checkpoints import CheckpointBuilder
from trt_async.gates.judges import RunJudge


def cuts(events):
    """For each point: its seq, the full file, and the next, whose own seqs are 2 higher."""
    builder, judge, run = CheckpointBuilder(), RunJudge(), events[0].run
    later = [replace(event, seq=event.seq + 2) for event in events]
    for at in range(1, len(events)):
        builder.feed(events[at - 1 : at])
        judge.feed(events[at - 1 : at])
        checkpoint = replace(builder.checkpoint(judge.earlier()), run=run, seq=at + 2)
        yield at, [*events[:at], Rotated(run=run, seq=at + 1)], [checkpoint, *later[at:]]
