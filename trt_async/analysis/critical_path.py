"""Gives each moment of a pipeline to the one stage that it was waiting for.

The walk goes backwards from the end. A stage was last waiting for the call that ended last, before
that for the one that ended last before that one began, and so on. A gap between the two goes to a
call that was under way, as a decoupled step is while the next runs, or else to the stage itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from trt_async.events import Stage


@dataclass(slots=True)
class Share:
    """One stage's microseconds on the critical path, less those of the stages that it made."""

    waited: int = 0
    ran: int = 0
    unlisted: int = 0  # Its calls had filled the list by then, so this may be theirs.


def critical_path(stages: Sequence[Stage], waits: Sequence[int]) -> list[Share]:
    """``waits`` has the time for which each stage waited. The shares add up to the first's time."""
    shares = [Share() for _ in stages]
    calls: list[list[tuple[int, int, int]]] = [[] for _ in stages]  # The end, start and index.
    for index, stage in enumerate(stages):
        if stage.parent < index:
            maker, end = stages[stage.parent], _end(stage)
            if maker.outcome != "answered":  # It may have been waiting for a call when it ended.
                calls[stage.parent].append((min(end, _end(maker)), stage.start_us, index))
            elif stage.outcome and end <= _end(maker):
                calls[stage.parent].append((end, stage.start_us, index))

    def own(index: int, start: int, end: int) -> None:
        stage, share = stages[index], shares[index]
        began = min(max(stage.start_us + waits[index], start), end)
        full = min(max(stages[-1].start_us, began), end) if stage.omitted else end
        share.waited += began - start
        share.ran += full - began
        share.unlisted += end - full

    def walk(index: int, start: int, now: int) -> None:
        while now > start:
            begun = [call for call in calls[index] if call[1] < now and call[0] > start]
            end, since, last = max((c for c in begun if c[0] <= now), default=(start, start, 0))
            if end < now:
                under_way = [(call[1], call[2]) for call in begun if call[0] > now]
                since, last = min(under_way, default=(now, 0))
                since = max(since, end)
            if last:
                walk(last, max(since, start), now)
                now = since
            else:
                own(index, end, now)
                now = end

    walk(0, 0, stages[0].total_us)
    return shares


def _end(stage: Stage) -> int:
    return stage.start_us + stage.total_us
