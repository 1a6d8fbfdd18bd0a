"""Refuses the call that would make Python models wait for each other in a circle.

An instance that calls another model executes nothing else meanwhile. So a circle can hang even if
no one request goes all the way round: one client's has A call B, while another's has B call A.

The check comes before the call is made, since a call can also wait for the turn of a sequence or
for room in an ensemble. To load or unload a model is to wait for it too.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from trt_async.errors import Error, InvalidInput
from trt_async.serving.interface import Models


class Waits:
    def __init__(self) -> None:
        #: For each Python model, those that it waits for, with the number of such calls.
        self._waits: defaultdict[str, Counter[str]] = defaultdict(Counter)

    @contextmanager
    def waiting(self, caller: str, callee: str, models: Models) -> Iterator[None]:
        if path := self._path(callee, caller, models, set()):
            raise InvalidInput(
                f"the calls {' -> '.join(map(repr, [caller, *path]))} form a cycle, in which each "
                "model could wait for ever for the next"
            )
        (waits := self._waits[caller])[callee] += 1
        try:
            yield
        finally:
            waits[callee] -= 1
            if not waits[callee]:
                del waits[callee]

    def _path(self, start: str, end: str, models: Models, seen: set[str]) -> list[str]:
        if start == end:
            return [start]
        seen.add(start)
        for following in (*self._waits.get(start, ()), *_members_of(start, models)):
            if following not in seen and (path := self._path(following, end, models, seen)):
                return [start, *path]
        return []


def _members_of(name: str, models: Models) -> list[str]:
    """An ensemble is taken to wait for all of its members."""
    try:
        scheduling = models.find(name).config.get("ensemble_scheduling", {})
    except Error:
        return []
    return [step["model_name"] for step in scheduling.get("step", ())]
