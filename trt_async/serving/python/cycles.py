"""Refuses the call that would make Python models wait for each other in a circle.

An instance that calls another model executes nothing else meanwhile. So a circle can hang even if
no one request goes all the way round: one client's has A call B, while another's has B call A.
"""

from collections import Counter
from collections.abc import Container, Iterator
from contextlib import contextmanager

from trt_async.errors import InvalidInput
from trt_async.serving.interface import Inference


class Waits:
    def __init__(self) -> None:
        #: For each model, the Python models that it waits for, with the number of such requests.
        self._waits: dict[str, Counter[str]] = {}

    @contextmanager
    def waiting_for(self, request: Inference) -> Iterator[None]:
        """Hold this around a request to a Python model that another model has made."""
        callee, callers = request.model, _callers_of(request)
        if path := self._path(callee, callers, set()):
            names = [*path, *callers[path[-1]]]
            raise InvalidInput(
                f"the calls {' -> '.join(map(repr, names))} form a cycle, in which each "
                "model could wait for ever for the next"
            )
        for caller in callers:
            self._waits.setdefault(caller, Counter())[callee] += 1
        try:
            yield
        finally:
            for caller in callers:
                (waits := self._waits[caller])[callee] -= 1
                if not waits[callee]:
                    del waits[callee]

    def _path(self, start: str, ends: Container[str], seen: set[str]) -> list[str]:
        if start in ends:
            return [start]
        seen.add(start)
        for following in self._waits.get(start, ()):
            if following not in seen and (path := self._path(following, ends, seen)):
                return [start, *path]
        return []


def _callers_of(request: Inference) -> dict[str, tuple[str, ...]]:
    """For each model that waits for this request, the models that it does so through."""
    found: dict[str, tuple[str, ...]] = {}
    seen = set()
    unvisited: list[tuple[Inference, tuple[str, ...]]] = [(request, (request.model,))]
    while unvisited:
        callee, through = unvisited.pop()
        for caller in callee.callers:
            if id(caller) not in seen:
                seen.add(id(caller))
                found[caller.model] = through
                unvisited.append((caller, (caller.model, *through)))
    return found
