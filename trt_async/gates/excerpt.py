"""What the gates are given when it is not a whole log: one owner's events, or a line's name."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from trt_async.errors import InvalidInput
from trt_async.events import Checkpoint, Event, Gap, Line, OwnerCreated, RunEnded, RunStarted
from trt_async.gates.lifecycle import GATE_OF


def as_line(name: Line | str | int) -> Line:
    try:
        return Line(str(name).lower())
    except ValueError:
        raise InvalidInput(f"a line is one of {', '.join(Line)}, got {name!r}") from None


@dataclass
class Excerpt:
    """One owner's events, and what else its run shows."""

    events: list[Event] = field(default_factory=list)
    line: Line = Line.UNKNOWN
    real: bool = False
    ended: bool = False
    lossy: bool = False
    seq: int = 0


def excerpt(events: Iterable[Event], owner: int, gate: str) -> Excerpt:
    """Where several runs have an owner of that number, the latest to create it."""
    runs: dict[str, Excerpt] = {}
    created = None
    for event in events:
        carried = event.carried if isinstance(event, Checkpoint) and event.run not in runs else ()
        run = runs.setdefault(event.run, Excerpt())
        run.lossy |= event.seq > run.seq + 1 and not carried
        run.seq = event.seq
        for one in (*carried, event):
            match one:
                case RunStarted():
                    run.real = one.backend == "tensorrt"
                case RunEnded():
                    run.ended = True
                case Gap():
                    run.lossy = True
                case OwnerCreated() if one.owner == owner:
                    created, run.line = one, one.line
                case _ if getattr(one, "owner", None) == owner:
                    run.events.append(one)
    if created is None:
        raise InvalidInput(f"these events do not create owner {owner}")
    if GATE_OF[created.interface] != gate:
        raise InvalidInput(f"owner {owner} is an {created.interface}, not of the {gate} gate")
    return runs[created.run]
