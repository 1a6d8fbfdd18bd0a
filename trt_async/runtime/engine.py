"""A loaded model, as the application sees it."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from trt_async._arguments import check_count, listed
from trt_async.backends.signature import Profile, TensorSpec
from trt_async.errors import Closed, Error, InvalidInput
from trt_async.execution.device import Resources
from trt_async.execution.lane import Lane
from trt_async.execution.options import Options
from trt_async.execution.replica import Holding
from trt_async.owners import Trace
from trt_async.owners.debug import DEFAULT_COPY_LIMIT
from trt_async.runtime.loop import Outcome, twin
from trt_async.runtime.requests import Admission, Request
from trt_async.runtime.scheduler import Scheduler
from trt_async.tensors.layout import Layout


@dataclass(frozen=True)
class EngineStatistics:
    """The first six count up from the load. The rest are as of now."""

    requests: int  # Answered, with outputs or an error.
    executions: int  # Fewer than requests, with batching.
    replays: int
    failed: int
    cancelled: int
    overloaded: int
    queued: int
    running: int
    lanes: int
    graphs: int


class Engine:
    """Made by ``Harness.load``. Safe from any number of tasks on the harness's event loop."""

    def __init__(
        self, shared: Resources, holding: Holding, options: Options, forget: Callable[[], None]
    ) -> None:
        signature = holding.loaded.model.signature
        self.name: str = holding.name
        self.inputs: Mapping[str, TensorSpec] = dict(signature.inputs)
        self.outputs: Mapping[str, TensorSpec] = dict(signature.outputs)
        self.profiles: tuple[Profile, ...] = signature.profiles
        self.metadata: Mapping[str, Any] = holding.metadata
        self._shared = shared
        self._holding = holding
        self._forget = forget
        self._numbers = shared.journal.counter("request")
        self._closed: Outcome | None = None
        self._admission = Admission(shared, signature, options.max_batch, holding.loaded.lengths)
        self._scheduler = Scheduler(shared, holding, self._admission, options)
        self._begin_closing = shared.loop.defer_ctrl_c(self._drain)
        shared.schedulers.append(self._scheduler)
        shared.room.fleets.append(self._scheduler.fleet)

    def __repr__(self) -> str:
        return f"<Engine {self.name!r}{'' if self.ready else ', not ready'}>"

    @property
    def ready(self) -> bool:
        """False once it is closing, or the GPU has failed."""
        return self._scheduler.refusal is None

    async def infer(
        self, inputs: Mapping[str, Any], *, device_outputs: bool = False
    ) -> dict[str, Any]:
        """Run the model. Do not change the inputs until this returns.

        The outputs are yours: NumPy arrays or, with ``device_outputs``, ``DeviceArray``s.
        """
        request = self._admit(inputs, device_outputs)
        await self._scheduler.run(request)
        return request.outputs

    async def trace(
        self,
        inputs: Mapping[str, Any],
        *,
        copy: Collection[str] = (),
        max_bytes: int = DEFAULT_COPY_LIMIT,
    ) -> Trace:
        """``infer``, and a summary of each debug tensor, with copies of those named in ``copy``."""
        if self._holding.loaded.debug is None:
            raise InvalidInput("to trace an engine, load it with debug=True")
        check_count("max_bytes", max_bytes, 0)
        names = listed("copy", copy, str)
        request = self._admit(inputs, False)
        request.alone, request.copy = True, (names, max_bytes)
        await self._scheduler.run(request)
        assert request.trace is not None
        request.trace.outputs = request.outputs
        return request.trace

    async def warmup(self, *examples: Mapping[str, Any], device_outputs: bool = False) -> None:
        """Open every lane, and give it the graphs for requests like these.

        An example maps each input to an array, or to a shape to be filled with zeros. With
        batching, every batch size is prepared. Requests are served meanwhile. With no examples,
        the one given to ``load`` is used.
        """
        self._check_ready()
        rehearsals: dict[object, tuple[Layout, Request]] = {}
        if not examples and self._holding.example is not None:
            examples = (self._holding.example,)
        for example in examples:
            request = self._admission.admit(self._with_zeros(example), device_outputs, 0)
            rehearsals |= {job[0].key: job for job in self._admission.batches_like(request)}
        fleet = self._scheduler.fleet
        warm: set[Lane] = set()
        while True:  # Lane by lane: if memory runs out, graphs are worth more than lanes.
            if lane := next((lane for lane in fleet.open if lane not in warm), None):
                warm.add(lane)
                for layout, request in rehearsals.values():
                    self._check_ready()
                    if layout.key not in lane.replays:
                        rehearse = functools.partial(self._rehearse, lane, layout, request)
                        await self._shared.room.insist(rehearse, self._check_ready)
            elif opening := fleet.grow():
                await opening.wait()
            else:
                break
        fleet.raise_unclaimed()

    async def _rehearse(self, lane: Lane, layout: Layout, request: Request) -> None:
        fleet, captured, ran = self._scheduler.fleet, Outcome(), Outcome()

        def preloaded(error: Error | None) -> None:
            if error is None and lane in fleet.open and layout.key not in lane.replays:
                fleet.consider_capture(lane, layout, captured)
            else:
                captured(error)

        fleet.assign(lane, functools.partial(lane.preload, layout, request), preloaded)
        await captured.wait()
        if layout.key not in lane.replays:  # It will take the plain path, so warm that.
            fleet.assign(lane, functools.partial(lane.run, layout, [request]), ran)
            await ran.wait()

    def _with_zeros(self, example: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(example, Mapping):
            return example
        filled = dict(example)
        for name, given in example.items():
            if name in self.inputs and isinstance(given, Sequence):
                spec = self.inputs[name]
                try:
                    filled[name] = (
                        np.array(given, spec.dtype).reshape(spec.shape)
                        if spec.is_shape_tensor
                        else np.broadcast_to(np.zeros((), spec.dtype), given)
                    )
                except (TypeError, ValueError) as error:
                    raise InvalidInput(f"{given!r} is no shape for input {name!r}") from error
        return filled

    def statistics(self) -> EngineStatistics:
        scheduler = self._scheduler
        lanes = [] if self._holding.closed else scheduler.fleet.open
        return EngineStatistics(
            **asdict(scheduler.counts),
            queued=scheduler.waiting.size,
            running=sum(len(job.requests) for job in scheduler.jobs.values()),
            lanes=len(lanes),
            graphs=sum(len(lane.replays) for lane in lanes),
        )

    async def aclose(self) -> None:
        """Refuse new requests, answer the accepted ones, then free everything.

        If this is cancelled, the engine still closes.
        """
        self._shared.loop.check_current()
        await self._begin_closing().wait()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception | None):  # Cancellation and Ctrl-C do not wait.
            self._abort()
        await self.aclose()

    def _admit(self, inputs: Mapping[str, Any], device_outputs: bool) -> Request:
        number, scheduler = next(self._numbers), self._scheduler
        try:
            if scheduler.refusal is not None or not self._shared.loop.is_current():
                self._check_ready()
            if scheduler.fleet.unclaimed is not None:
                scheduler.fleet.raise_unclaimed()
            return self._admission.admit(inputs, device_outputs, number)
        except Error as error:
            scheduler.turned_away(number, error)
            raise

    def _check_ready(self) -> None:
        if self._scheduler.refusal is not None:
            raise twin(self._scheduler.refusal)
        self._shared.loop.check_current()

    def _drain(self) -> Outcome:
        if self._closed is None:
            self._closed = Outcome()
            self._scheduler.drain(Closed(f"the engine {self.name!r} is closed"), self._tear_down)
        return self._closed

    def _abort(self) -> None:
        self._begin_closing()
        self._scheduler.abort(Closed(f"the engine {self.name!r} is closed"))

    def _tear_down(self) -> None:
        def closed(error: Error | None) -> None:
            assert self._closed is not None
            self._shared.schedulers.remove(self._scheduler)
            self._shared.room.fleets.remove(self._scheduler.fleet)
            self._shared.room.changed()
            self._forget()
            self._closed(error or self._scheduler.fleet.unclaimed)

        self._holding.close_soon(closed)
