"""An engine as the server uses it. The server knows nothing else of an engine."""

from collections.abc import Awaitable, Collection, Mapping
from dataclasses import replace
from typing import Any, Protocol, cast

from trt_async._outcome import Outcome
from trt_async.errors import InvalidInput, InvalidType
from trt_async.events import Dropped, Shape
from trt_async.models.signature import Signature
from trt_async.recording.context_vars import bound_context
from trt_async.runtime.bundler import Place, Placer, Stacker
from trt_async.runtime.engine import Engine, EngineStatistics
from trt_async.runtime.sequence import Sequence
from trt_async.scheduling.work import Group
from trt_async.tensors.call import Call
from trt_async.tensors.layout import Layout
from trt_async.tensors.stack import Stack

_REMEMBERED = 256

Outputs = Awaitable[dict[str, Any]]


class Request(Protocol):
    device_outputs: tuple[str, ...]


class EngineSequence:
    def __init__(self, sequence: Sequence) -> None:
        self._step, self.generate, self.close = sequence.infer, sequence.generate, sequence.close

    def infer(self, inputs: Mapping[str, Any], request: Request, **options: Any) -> Outputs:
        return self._step(inputs, device_outputs=request.device_outputs or False, **options)


class EngineServable:
    """Its methods are described by the server's ``Servable``."""

    def __init__(self, engine: Engine) -> None:
        stepping, options = engine._stepping, engine._options
        self.engine = engine
        self.signature = Signature(dict(engine.inputs), dict(engine.outputs), engine.profiles)
        self.all_inputs = engine.inputs
        self.state = stepping.state if stepping else None
        self.constants: tuple[str, ...] = ()
        if stepping:
            self.constants = tuple([each.input for each in stepping.state.constants.tensors])
            given = [*stepping.signature.inputs, *self.constants]
            self.signature = replace(
                stepping.signature,
                inputs={name: engine.inputs[name] for name in given},
                profiles=tuple({name: each[name] for name in given} for each in engine.profiles),
            )
        self.max_batch = options.max_batch
        self.max_sequences = options.max_sequences
        self.metadata = engine.metadata
        self.foreign_code = engine._served.replica.foreign_code
        # The host reads a shape tensor and a position, and compares settings to form a batch.
        forms = stepping.forms if stepping else engine._admission.forms
        inputs = [name for name, spec in self.signature.inputs.items() if not spec.is_shape_tensor]
        on_host = {self.state and self.state.position, *[inputs[i] for i in forms.settings]}
        outputs = [n for n, spec in self.signature.outputs.items() if not spec.is_shape_tensor]
        self.on_device = frozenset([name for name in (*inputs, *outputs) if name not in on_host])
        self._served = engine._served
        self._measured: dict[Layout, dict[str, Shape]] = {}  # Empty if that failed, or is not over.
        self._measuring: Outcome | None = None
        self._stackers: dict[object, Stacker | None] = {}

    @property
    def ready(self) -> bool:
        return self.engine.ready

    @property
    def closed(self) -> bool:
        return self._served.closed.done

    def statistics(self) -> EngineStatistics:
        return self.engine.statistics()

    def waiting(self, priorities: Collection[int], most: int) -> int:
        queue = self._served.schedule.queue
        if queue.size < most:
            return queue.size
        with self.engine._dispatcher.lock:
            levels = [queue.order.levels.get(priority, ()) for priority in priorities]
            return sum([request.count for level in levels for request in level])

    async def output_shapes(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        if (example := self._example(shapes, None)) is None:
            return {}
        form = example.form
        bucket = cast(Layout, example.group.bucket_for(form.rows))
        found = self._shapes_in_a_graph(example.group) or dict(await self._measure(bucket, example))
        lengths = self._served.replica.loaded.lengths
        for name, shape in found.items():
            shape = (form.rows, *shape[1:]) if bucket.batched else shape
            found[name] = lengths.cut(name, shape, form.length, form.padding) if lengths else shape
        return found

    def _shapes_in_a_graph(self, group: Group) -> dict[str, Shape] | None:
        for instance in self._served.instances.copy().values():
            for layout, replay in instance.replays.copy().items():
                if layout.group is group:
                    return {port.name: port.shape for port in replay.transfers.table.outputs}
        return None

    async def _measure(self, bucket: Layout, example: Call) -> dict[str, Shape]:
        """Ask TensorRT, on a lane. Such tasks go before batches, so there is only one at a time."""
        dispatcher, waiters, measured = (
            self.engine._dispatcher,
            self.engine._waiters,
            self._measured,
        )
        while self._measuring and not self._measuring.done:
            await waiters.wait(self._measuring)
        if not (found := measured.get(bucket)):
            if len(measured) >= _REMEMBERED:
                measured.clear()
            found, self._measuring = measured.setdefault(bucket, {}), Outcome()
            about = (self._served.schedule, bucket, example, found, self._measuring)
            dispatcher.step(dispatcher.scheduler.measure, *about)
            await waiters.wait(self._measuring)
        return found

    def record_cancelled(self) -> None:
        engine = self.engine
        ending = Dropped(engine.id, engine._front.number(), "cancelled", bound_context() or {})
        engine._device.journal.emit(ending)

    def bundler(self, inputs: Mapping[str, Place], outputs: Mapping[str, Place]) -> Placer | None:
        parts = self._for_bundles(inputs, outputs)
        if parts is None or not all(place.size for place in outputs.values()):
            return None
        places = [inputs[name] for name in self.signature.inputs]
        return Placer(*parts, pool=self.engine._device.pool, inputs=places, outputs=outputs)

    def stacker(
        self, inputs: Mapping[str, Stack], outputs: tuple[str, ...] | None
    ) -> Stacker | None:
        key = (outputs, *[(name, stack.dtype, stack.shape) for name, stack in inputs.items()])
        if key not in self._stackers:
            if len(self._stackers) >= _REMEMBERED:
                self._stackers.clear()
            self._stackers[key] = self._new_stacker(inputs, outputs)
        return self._stackers[key]

    def _new_stacker(
        self, inputs: Mapping[str, Stack], outputs: tuple[str, ...] | None
    ) -> Stacker | None:
        if not self.max_batch or (parts := self._for_bundles(inputs, outputs)) is None:
            return None
        in_place = self.engine._device.importer.in_place
        return Stacker(*parts, in_place=in_place, names=[*self.signature.inputs])

    def _for_bundles(
        self, inputs: Mapping[str, Place | Stack], outputs: Collection[str] | None
    ) -> tuple[Any, ...] | None:
        """The arguments of a ``Bundler``, unless each such request needs a call of its own."""
        engine, specs = self.engine, self.signature.inputs
        example = self._example({name: x.shape for name, x in inputs.items()}, outputs)
        if (
            example is None
            or example.rows > example.group.capacity
            or engine._dispatcher.ranges
            or engine._admission.forms.settings  # Their values say which requests share a batch.
            or any(x.dtype != specs[name].dtype or 0 in x.shape for name, x in inputs.items())
        ):
            return None
        return engine._dispatcher, engine._front, self._served, example.form

    def _example(self, shapes: Mapping[str, Shape], outputs: Collection[str] | None) -> Call | None:
        """A call with zeros of these shapes, unless they are wrong or are not all that matters."""
        if self.state or any(spec.is_shape_tensor for spec in self.signature.inputs.values()):
            return None
        try:
            zeros = self.engine._with_zeros(shapes)
            return self.engine._admission.admit(0, zeros, None if outputs is None else [*outputs])
        except (InvalidInput, InvalidType):
            return None

    def infer(self, inputs: Mapping[str, Any], request: Request, **options: Any) -> Outputs:
        return self.engine.infer(inputs, device_outputs=request.device_outputs or False, **options)

    def sequence(self, initial: Mapping[str, Any]) -> EngineSequence | None:
        return EngineSequence(self.engine.sequence(initial)) if self.state else None

    async def aclose(self) -> None:
        await self.engine.aclose()
