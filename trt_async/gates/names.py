"""The names under which a run's engines are shown."""

from collections.abc import Callable

from trt_async.events import Allocated, EngineClosed, EngineOpened, Inferred
from trt_async.gates.results import Place

#: Shown in place of an engine, for memory that is not only that engine's.
SHARED = "shared lanes"

_RECENTLY_CLOSED = 32
_MOST_TAKEN = 10_000
MOST_LISTED = 8


class Names:
    """An engine whose name is taken is shown as ``NAME#ID``, so that no two are taken for one.

    An engine that has run a request keeps its name for good. Any other gives it up when it closes,
    so a load that is tried again gets the plain name.
    """

    def __init__(self, shorten: Callable[[str], str] = str) -> None:
        self.models: dict[str, None] = {}  # The first names, as they were given.
        self._shorten = shorten
        self._open: dict[int, tuple[str, str]] = {}  # The name as it is shown, and as it was given.
        self._closed: dict[int, tuple[str, str]] = {}  # These may still refuse requests.
        self._taken: set[str] = set()
        self._used: set[int] = set()

    def __getitem__(self, engine: int) -> str:
        names = self._open.get(engine) or self._closed.get(engine)
        return names[0] if names else f"engine {engine}" if engine else "no engine"

    def given(self, engine: int) -> str:
        """The name that it was loaded with, which other engines may share."""
        names = self._open.get(engine) or self._closed.get(engine)
        return names[1] if names else self[engine]

    def place_of(self, block: Allocated) -> Place:
        engine = SHARED if block.shared else self[block.engine] if block.engine else ""
        return Place(block.size, engine, block.phase, block.request, block.origin)

    def opened(self, event: EngineOpened) -> None:
        name = given = self._shorten(event.name)
        if len(self.models) < MOST_LISTED:
            self.models[given] = None
        if len(self._taken) >= _MOST_TAKEN:  # No more names are remembered, so any may be taken.
            name = f"{name}#{event.engine}"
        else:
            while name in self._taken:
                name = f"{name}#{event.engine}"
            self._taken.add(name)
        self._open[event.engine] = name, given

    def inferred(self, event: Inferred) -> None:
        if event.requests:
            self._used.add(event.engine)

    def closed(self, event: EngineClosed) -> None:
        if names := self._open.pop(event.engine, None):
            self._closed[event.engine] = names
            if event.engine not in self._used:
                self._taken.discard(names[0])
        self._used.discard(event.engine)
        if len(self._closed) > _RECENTLY_CLOSED:
            del self._closed[next(iter(self._closed))]
