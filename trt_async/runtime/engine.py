"""A loaded model, as the application sees it."""

import collections.abc
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from trt_async._arguments import check_count, listed
from trt_async.errors import Error, InferenceError, InvalidInput, NoContext
from trt_async.execution.device import Device
from trt_async.execution.options import Options
from trt_async.models.signature import Profile, TensorSpec
from trt_async.owners import Trace
from trt_async.owners.debug import DEFAULT_COPY_LIMIT
from trt_async.runtime.admission import Admission
from trt_async.runtime.dispatcher import Dispatcher
from trt_async.runtime.front import Front
from trt_async.runtime.map import Requests, Results
from trt_async.runtime.sequence import Sequence
from trt_async.runtime.served import Served
from trt_async.runtime.steps import Stepping
from trt_async.runtime.waiters import Waiters
from trt_async.runtime.warmup import Warming
from trt_async.scheduling.states import EngineState, WeightsState
from trt_async.scheduling.work import Bucket
from trt_async.tensors.call import Call
from trt_async.tensors.forms import Forms

_ON_THE_GPU = (WeightsState.RESIDENT, WeightsState.LEAVING)


@dataclass(frozen=True)
class EngineStatistics:
    """Those from ``queued`` to ``resident`` are as of now. The rest count up from the load."""

    requests: int  # Answered, with outputs or an error.
    executions: int  # Fewer than requests with batching, and more with splitting.
    replays: int
    failed: int
    cancelled: int
    expired: int
    overloaded: int
    queue_seconds: float  # That the requests which got outputs waited to start.
    run_seconds: float  # That they took from then on, with their copies.
    batches: dict[int, tuple[int, float]]  # By rows, the executions that succeeded and their time.
    queued: int
    running: int
    lanes: int
    graphs: int
    sequences: int
    resident: bool = False  # Its weights are on the GPU.
    page_ins: int = 0  # The times that they have come back from the host.


class Engine:
    """Made by ``Harness.load``. Safe from any number of tasks on the harness's event loop."""

    def __init__(
        self,
        device: Device,
        dispatcher: Dispatcher,
        waiters: Waiters,
        served: Served,
        options: Options,
        run: str,
    ) -> None:
        replica = served.replica
        signature = replica.loaded.model.signature
        self.id: int = replica.id  # As the log has it.
        self.name: str = replica.name
        self.inputs: Mapping[str, TensorSpec] = dict(signature.inputs)
        self.outputs: Mapping[str, TensorSpec] = dict(signature.outputs)
        self.profiles: tuple[Profile, ...] = signature.profiles
        self.metadata: Mapping[str, Any] = replica.metadata
        self._device = device
        self._dispatcher = dispatcher
        self._waiters = waiters
        self._served = served
        self._schedule = served.schedule
        self._options = options
        self._front = Front(device.journal, dispatcher, waiters, served, run)
        self._stepping: Stepping | None = None
        loaded, max_batch = replica.loaded, replica.loaded.max_batch
        if loaded.slot_layout:
            self._stepping = Stepping(device, self._front, loaded, max_batch, options.max_sequences)
            max_batch = None  # It has been shown to be sound only for steps.
        forms = Forms(signature, max_batch, loaded.lengths)
        self._admission = Admission(device, forms, splittable=loaded.splittable)
        self._warming = Warming(dispatcher, waiters, served.schedule)

    def __repr__(self) -> str:
        return f"<Engine {self.name!r}{'' if self.ready else ', not ready'}>"

    @property
    def ready(self) -> bool:
        """False once it is closing, or the GPU has failed."""
        return self._schedule.refusal is None and not self._waiters.forked

    async def infer(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Collection[str] | None = None,
        device_outputs: bool | Collection[str] = False,
        priority: int = 0,
        timeout: float | None = None,  # noqa: ASYNC109 (it bounds the wait to start, not the call)
    ) -> dict[str, Any]:
        """Run the model. Do not change the inputs until this returns.

        The results are yours: all of the model's, or those named in ``outputs``. They are NumPy
        arrays, except that ``device_outputs`` makes all or some of them ``DeviceArray``s.

        A lower ``priority`` goes first. A request that has not started after ``timeout`` seconds
        raises ``Expired``, and never runs.
        """
        number = self._front.number()
        try:
            self._front.check_ready()
            call = self._admission.admit(number, inputs, outputs, device_outputs, priority, timeout)
        except Error as error:
            self._front.turned_away(number, error)
            self._front.check_ready()  # If it has closed meanwhile, that is the cause.
            raise
        await self._front.run(call)
        return call.take_outputs()

    def map(
        self,
        requests: Requests,
        *,
        outputs: Collection[str] | None = None,
        device_outputs: bool | Collection[str] = False,
        priority: int = 0,
        timeout: float | None = None,
    ) -> Results:
        """Run any number of requests, with the options of ``infer``. Give their outputs in order.

        Use it as ``async with engine.map(requests) as results: async for outputs in results``.
        ``requests`` is an iterable or an async iterable of inputs. It is read ahead, so do not
        change a request's inputs until you have its outputs. A request that fails raises in its
        place. None raises ``Overloaded``, and leaving the block cancels those that are left.
        """

        def admit(number: int, inputs: Mapping[str, Any]) -> Call:
            return self._admission.admit(number, inputs, outputs, device_outputs, priority, timeout)

        return Results(self._front, self._dispatcher, self._waiters, self._served, admit, requests)

    def sequence(self, initial: Mapping[str, Any] | None = None) -> Sequence:
        """Open a stream of steps, on an engine that was loaded with ``state`` or ``constants``.

        Its state starts as zeros, or as short as its range allows, except for the state inputs in
        ``initial``, which also gives its constants. Tensors on the GPU are read at its first step.
        Past the limit on open sequences, this raises ``Overloaded``.
        """
        self._front.check_ready()
        if self._stepping is None:
            raise InvalidInput("for sequences, load the model with state={input: output}")
        return Sequence(self._stepping, *self._stepping.new_slot(initial))

    async def trace(
        self,
        inputs: Mapping[str, Any],
        *,
        copy: Collection[str] = (),
        max_bytes: int = DEFAULT_COPY_LIMIT,
    ) -> Trace:
        """``infer``, and a summary of each debug tensor, with copies of those named in ``copy``."""
        if self._served.replica.loaded.debug is None:
            raise InvalidInput("to trace an engine, load it with debug=True")
        check_count("max_bytes", max_bytes, 0)
        names = listed("copy", copy, str)
        number = self._front.number()
        try:
            self._front.check_ready()
            call = self._admission.admit(number, inputs, whole=True)
        except Error as error:
            self._front.turned_away(number, error)
            raise
        call.copy = (names, max_bytes)
        await self._front.run(call)
        assert call.trace is not None
        call.trace.outputs = call.outputs
        return call.trace

    async def warmup(
        self,
        *examples: Mapping[str, Any],
        outputs: Collection[str] | None = None,
        device_outputs: bool | Collection[str] = False,
    ) -> None:
        """Open every lane, and give it the graphs for requests like these.

        An example maps each input to a tensor, or to a shape to be filled with zeros. With none,
        it is for the requests that ``load`` got ready for. With batching, every batch size is
        prepared. On an engine with state an example is a step, and every length is prepared too.
        Requests are served meanwhile.
        """
        self._front.check_ready()
        examples = examples or tuple(self._warming.first_inputs)
        if not examples and self._served.replica.example is not None:
            examples = (self._served.replica.example,)
        trials: dict[Bucket, Call] = {}
        for example in examples:
            call = self._example(self._with_zeros(example), outputs, device_outputs)
            trials |= dict.fromkeys(call.group.largest_first(), call)  # So buffers grow once.
        try:
            await self._warming.every_lane(trials)
        except NoContext:
            raise
        except InferenceError as error:
            error.args = (
                f"{error}\nIf it cannot take zeros, give real inputs, or load(example=).",
            )
            raise
        self._served.replica.trim_soon()

    async def _get_ready(self) -> None:
        await self._warming.until_ready(self._example, self._served.replica.first_inputs)
        if self._stepping:
            self._stepping.fit_memory_limit()

    def _example(self, inputs: Mapping[str, Any], *wanted: Any) -> Call:
        if self._stepping and not (isinstance(inputs, Mapping) and set(inputs) >= set(self.inputs)):
            return self._stepping.example(inputs, *wanted)
        return self._admission.admit(0, inputs, *wanted)

    def _with_zeros(self, example: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(example, Mapping):
            return example
        filled = dict(example)
        for name, given in example.items():
            if name in self.inputs and isinstance(given, collections.abc.Sequence):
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
        self._waiters.check_process()
        schedule, counts = self._schedule, self._schedule.counts
        with self._dispatcher.lock:
            lanes = [] if schedule.state is EngineState.CLOSED else schedule.instances.open
            running = {request for batch in schedule.running for request, _, _ in batch.parts}
            return EngineStatistics(
                counts.answered + counts.ended["failed"],
                counts.executions,
                counts.executions - counts.enqueues,
                counts.ended["failed"],
                counts.ended["cancelled"],
                counts.ended["expired"],
                counts.ended["overloaded"],
                counts.queue_seconds,
                counts.run_seconds,
                {rows: (each.count, each.seconds) for rows, each in counts.batches.items()},
                queued=schedule.queue.size,
                running=sum([request.count for request in running]),
                lanes=len(lanes),
                graphs=sum(len(lane.graphs) for lane in lanes),
                sequences=len(self._stepping.open) if self._stepping and lanes else 0,
                resident=bool(lanes) and schedule.residence.state in _ON_THE_GPU,
                page_ins=counts.page_ins,
            )

    async def aclose(self) -> None:
        """Refuse new requests, answer the accepted ones, then free everything.

        If this is cancelled, the engine still closes.
        """
        await self._close(drain=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, GeneratorExit):  # The task was abandoned, and is being collected.
            self._close_soon(drain=False)
        else:  # Cancellation and Ctrl-C do not wait for the queue.
            await self._close(drain=isinstance(error, Exception | None))

    def _close_soon(self, *, drain: bool) -> None:
        if not self._waiters.forked:
            self._dispatcher.close_soon(self._served, drain=drain)

    async def _close(self, *, drain: bool) -> None:
        if not self._waiters.forked:  # A child has nothing of it to close.
            self._waiters.check_current()
            self._dispatcher.close(self._served, drain=drain)
            await self._waiters.wait(self._served.closed)
