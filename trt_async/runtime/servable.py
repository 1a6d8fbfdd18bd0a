"""An engine as the server uses it. The server knows nothing else of an engine."""

import os
from collections.abc import Awaitable, Collection, Mapping
from typing import Any

from trt_async.backends.preloaded import preloaded_plugins
from trt_async.events import Shape
from trt_async.models.signature import Signature
from trt_async.runtime.engine import Engine, EngineStatistics
from trt_async.runtime.sequence import Sequence


class EngineServable:
    """Its methods are described by the server's ``Servable``."""

    def __init__(self, engine: Engine) -> None:
        stepping, options = engine._stepping, engine._options
        self.engine = engine
        self.signature = Signature(dict(engine.inputs), dict(engine.outputs), engine.profiles)
        if stepping:
            self.signature = stepping.signature
        self.all_inputs = engine.inputs
        self.state = stepping.state if stepping else None
        self.max_batch = options.max_batch
        self.max_sequences = options.max_sequences
        self.metadata = engine.metadata
        self.foreign_code = [os.fspath(path) for path in options.plugins] + preloaded_plugins()
        self.foreign_code += ["the plan's own host code"] * options.allow_host_code
        self._served = engine._served

    @property
    def ready(self) -> bool:
        return self.engine.ready

    @property
    def closed(self) -> bool:
        return self._served.closed.done

    def statistics(self) -> EngineStatistics:
        return self.engine.statistics()

    def waiting(self, priorities: Collection[int]) -> int:
        levels = self._served.schedule.queue.order.levels
        return sum([len(levels.get(priority, ())) for priority in priorities])

    async def output_shapes(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        return {}

    def infer(self, inputs: Mapping[str, Any], **options: Any) -> Awaitable[dict[str, Any]]:
        return self.engine.infer(inputs, **options)

    def sequence(self, initial: Mapping[str, Any]) -> Sequence:
        return self.engine.sequence(initial)

    async def aclose(self) -> None:
        await self.engine.aclose()
