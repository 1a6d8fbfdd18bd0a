"""The names under which a run's engines are shown."""

from trt_async.analysis.measures import clip
from trt_async.events import EngineClosed, EngineOpened

MAX_ENGINES = 32  # Past this, further names are counted together.


class Names:
    """Engines that are open together get different names, and a reloaded one gets its own back."""

    def __init__(self) -> None:
        self._open: dict[int, str] = {}
        self._closed: dict[int, str] = {}  # The latest few, which may still refuse requests.
        self._taken: set[str] = set()

    def __getitem__(self, engine: int) -> str:
        name = self._open.get(engine) or self._closed.get(engine)
        return name or (f"engine {engine}" if engine else "no engine")

    def opened(self, event: EngineOpened) -> None:
        name = clip(event.name)
        if name in self._taken:
            name = f"{name}#{event.engine}"
        self._open[event.engine] = name
        self._taken.add(name)

    def closed(self, event: EngineClosed) -> None:
        name = self._closed[event.engine] = self._open.pop(event.engine, "")
        self._taken.discard(name)
        if len(self._closed) > MAX_ENGINES:
            del self._closed[next(iter(self._closed))]
