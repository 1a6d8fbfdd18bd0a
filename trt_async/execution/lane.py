"""A stream, with its scratch memory, staging, contexts and worker thread.

A lane serves one job at a time. The scheduler sees to that, so nothing here needs a lock against
another job. The first four methods are quick enough for the loop if the job is small. The rest
block, and run on the lane's worker.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

from trt_async.backends.base import Context
from trt_async.errors import Closed, DeviceFault, InferenceError, OutOfMemory
from trt_async.events import GraphCaptured, LaneOpened, Shape
from trt_async.execution.checks.samples import Arrays
from trt_async.execution.contexts import Loaded, PlainContext, Replay
from trt_async.execution.device import Resources
from trt_async.execution.streams import RecordedStream
from trt_async.execution.transfers import Transfers
from trt_async.owners.scope import Scope, current_scope
from trt_async.runtime.loop import Then
from trt_async.runtime.requests import Form, Request
from trt_async.tensors import staging
from trt_async.tensors.layout import ALIGNMENT, Layout, Packing

SMALL = 1 << 20  # Bytes, in and out, that the loop may copy: about a tenth of a millisecond.


class Uncapturable(InferenceError):
    """No shape of this model can be captured."""


class Lane:
    stream: RecordedStream
    transfers: Transfers

    def __init__(self, shared: Resources, loaded: Loaded) -> None:
        self.id = shared.journal.new_id("lane")
        self.worker = shared.new_worker(f"lane {self.id}")
        self.replays: dict[object, Replay] = {}  # By the key of their layout.
        self.chores: deque[tuple[Callable[[], object], Then]] = deque()
        self._shared = shared
        self._loaded = loaded
        self._plain: dict[int, PlainContext] = {}  # By profile.
        self._had_context: set[int] = set()
        self._undo = ExitStack()
        self._graph_charges = ExitStack()
        self._closed = False
        # At exit, a loop may still be running on a daemon thread as the lane is closed.
        self._on_loop = threading.Lock()

    # On the loop

    def stage(self, replay: Replay, layout: Layout, requests: Sequence[Request]) -> None:
        assert replay.staged is not None
        views = replay.staged[0]
        if len(requests) == 1 and requests[0].form.exact:
            for view, tensor in zip(views, requests[0].tensors):  # noqa: B905
                view[...] = tensor
        else:
            staging.join(views, layout, requests, self._loaded.lengths)

    def launch(self, replay: Replay) -> None:
        with self._on_loop:
            if self._closed:
                raise Closed("the engine is closed")
            self.stream.replay(replay.graph, replay.uses, replay.writes)

    def finished(self) -> bool:
        with self._on_loop:
            if self._closed:
                raise Closed("the engine is closed")
            return self.stream.done()

    def collect(self, replay: Replay, layout: Layout, requests: Sequence[Request]) -> None:
        assert replay.staged is not None
        views = replay.staged[1]
        if len(requests) == 1 and requests[0].form.exact:
            outputs = requests[0].outputs = {}
            for view, slot in zip(views, replay.outputs.slots):  # noqa: B905
                outputs[slot.name] = view.copy()
        else:
            staging.split(views, replay.outputs, layout, requests, self._loaded.lengths)

    @property
    def laden(self) -> bool:
        """Whether it has a buffer that is worth shedding. The worker may be changing them."""
        held = [plain.held for plain in list(self._plain.values())]
        return max(self.transfers.device_in.size, self.transfers.device_out.size, *held) > SMALL

    # On the worker

    def open(self, like: "Lane | None" = None, *, trial: bool = False) -> None:
        """Make the first lane, or one more ``like`` it. A ``trial`` lane serves no request."""
        shared, model = self._shared, self._loaded.model
        if like is not None:
            staged = like.transfers.device_in.size + like.transfers.device_out.size
            self._afford(model.scratch_size + staged + len(like.replays) * model.context_cost)
        self.stream = shared.new_stream()
        self._undo.callback(self.stream.raw.close)
        self.transfers = Transfers(shared, self.stream, self._loaded.lengths)
        with self._working("lane"):
            handle = self.stream.handle
            self._scratch = shared.allocator.take(model.scratch_size, handle, "scratch", ALIGNMENT)
            self._undo.callback(shared.allocator.give_back, self._scratch, handle)
            self._plain_context(0)
            if like is not None:
                self._charge(self._undo)
        if not trial:
            shared.journal.emit(LaneOpened(self._loaded.engine, self.id, self.stream.id))

    def try_out(self, inputs: Arrays) -> Arrays:
        """Run inputs that belong to no request, exactly as they are."""
        request = self._trial(inputs)
        self._enqueue(request.form.layout, [request], "load")
        return request.outputs

    def output_shapes(self, inputs: Arrays) -> dict[str, Shape]:
        request = self._trial(inputs)
        layout = request.form.layout
        self.preload(layout, request, "load")
        with self._working("load"):
            plain = self._plain_context(layout.profile)
            plain.bind(layout, self.transfers.device_in.reserve(layout.inputs.size))
            return plain.context.output_shapes()

    def _trial(self, inputs: Arrays) -> Request:
        signature = self._loaded.model.signature
        layout = Layout(signature, {name: inputs[name].shape for name in signature.inputs}, False)
        form = Form(layout, None, 0, 0, device_outputs=False, exact=True)
        return Request(0, [inputs[name] for name in signature.inputs], form)

    def run(self, layout: Layout, requests: Sequence[Request]) -> None:
        """Run a job from start to end, and leave the outputs in its requests."""
        replay = self.replays.get(layout.key)
        if replay and replay.staged:
            self.stage(replay, layout, requests)
            self.launch(replay)
            self.stream.synchronize()
            self.collect(replay, layout, requests)
        elif replay:
            with self._working("infer", requests[0].id, routine=True):
                self._replay_with_copies(replay, layout, requests)
        else:
            self._enqueue(layout, requests)

    def _enqueue(self, layout: Layout, requests: Sequence[Request], phase: str = "infer") -> None:
        plain = self._plain_context(layout.profile)
        routine = layout.key in plain.recent
        with self._working(phase, requests[0].id, routine=routine):
            inputs = self.transfers.device_in.reserve(layout.inputs.size)
            plain.bind(layout, inputs)
            self.transfers.upload(layout, requests, inputs)
            with plain.run(self.stream, requests[0], inputs) as results:
                self.transfers.download(layout, requests, *results)
        if not routine:
            plain.recent.append(layout.key)

    def _replay_with_copies(
        self, replay: Replay, layout: Layout, requests: Sequence[Request]
    ) -> None:
        stream, block = self.stream, replay.device_out
        batch = len(requests) > 1 and not layout.on_device
        # Each of these calls takes microseconds, and winning the GIL back from a loop that is busy
        # with the callers of batches up to a millisecond.
        with stream.raw.hurried(lambda: batch and not self._shared.driver_busy):
            self.transfers.upload(layout, requests, replay.device_in)
            with self._loaded.window.turn(stream) if batch else contextlib.nullcontext():
                stream.replay(replay.graph, replay.uses, replay.writes)
            sources = [(block.id, at) for at in replay.outputs.addresses(block.address).values()]
            self.transfers.download(layout, requests, replay.outputs, sources)

    def preload(self, layout: Layout, request: Request, phase: str = "graph") -> None:
        """Put inputs on the device without running them, which is all that a capture needs."""
        with self._working(phase):
            inputs = self.transfers.device_in.reserve(layout.inputs.size)
            self.transfers.upload(layout, [request], inputs)
            self.stream.synchronize()

    def see_out(self, replay: Replay, layout: Layout, requests: Sequence[Request]) -> None:
        """Sleep through the rest of a job that has been started."""
        started = time.perf_counter()
        self.stream.synchronize()
        replay.seconds += (time.perf_counter() - started - replay.seconds) / 2
        self.collect(replay, layout, requests)

    def capture(self, layout: Layout) -> None:
        """Make a graph for a layout whose inputs are on the device, as they are after a run."""
        transfers, stream = self.transfers, self.stream
        self._afford(layout.inputs.size)
        with ExitStack() as unless_kept, self._working("graph"):
            context, uses = self._context(layout.profile, one_shape=True)
            unless_kept.callback(context.close)
            device_in = transfers.device_in.reserve(layout.inputs.size, bake=True)
            context.bind(layout.shapes, layout.addresses(device_in.address))
            outputs = self._fixed_outputs(context)
            device_out = transfers.device_out.reserve(outputs.size, bake=True)
            context.bind_outputs(outputs.addresses(device_out.address))
            uses = (*uses, device_in.id, device_out.id)
            writes: tuple[int, ...] = (self._scratch.id, device_out.id)

            steps: list[Callable[[], None]] = [partial(context.enqueue, stream.raw)]
            stream.submit("enqueue", uses, writes, steps[0])  # What TensorRT defers, it does now.
            stream.synchronize()
            staged, size_in, size_out = None, layout.inputs.size, outputs.size
            if not layout.on_device and size_in + size_out <= SMALL:
                host_in = transfers.host_in.reserve(size_in, bake=True)
                host_out = transfers.host_out.reserve(size_out, bake=True)
                staged = (layout.inputs.views(host_in.array), outputs.views(host_out.array))
                writes += (device_in.id,)
                steps.insert(0, partial(stream.raw.copy_in, device_in.address, host_in, 0, size_in))
                steps.append(
                    partial(stream.raw.copy_out, device_out.address, host_out, 0, size_out)
                )
            elif not layout.on_device:
                transfers.host_out.reserve(size_out)  # Pin it now, and not under a request.
            with context.turn, Scope(self._loaded.engine, "capture"):
                graph = stream.raw.capture(partial(_in_turn, steps))
                unless_kept.callback(graph.close)

            for _ in range(2):  # The first launch uploads the graph. Time the second.
                started = time.perf_counter()
                stream.replay(graph, uses, writes)
                stream.synchronize()
            seconds = time.perf_counter() - started
            self._charge(self._graph_charges)
            self.replays[layout.key] = Replay(
                context,
                graph,
                uses,
                writes,
                device_in,
                device_out,
                outputs,
                staged,
                seconds,
                layout,
            )
            unless_kept.pop_all()
        self._shared.journal.emit(GraphCaptured(self._loaded.engine, self.id, layout.shapes))

    def shed(self) -> None:
        """Give up the graphs and the buffers. Those for outputs go only with their context."""
        with self._shared.occupying_driver():
            while self.replays:
                self.replays.popitem()[1].close()
            self._graph_charges.close()
            self.transfers.close()
            for profile, plain in list(self._plain.items()):
                if self._closed or plain.held > SMALL:
                    self._plain.pop(profile).close()

    def close(self) -> None:
        """Wait for the GPU, then let go of everything: contexts first, the stream last."""
        with self._on_loop:
            if self._closed:
                return
            self._closed = True
        if hasattr(self, "transfers"):
            with contextlib.suppress(InferenceError, DeviceFault):
                self.stream.synchronize()
            self.shed()
        self._undo.close()

    @contextlib.contextmanager
    def _working(self, phase: str, request: int = 0, *, routine: bool = False) -> Iterator[None]:
        """However the block ends, the GPU is done with this lane afterwards."""
        scope = Scope(self._loaded.engine, phase, request, stream=self.stream.handle)
        with contextlib.nullcontext() if routine else self._shared.occupying_driver(), scope:
            try:
                yield
            except BaseException:
                with contextlib.suppress(InferenceError):
                    self.stream.synchronize()
                raise

    def _context(self, profile: int, *, one_shape: bool) -> tuple[Context, tuple[int, ...]]:
        """A new context, and the allocations that running it uses."""
        made = current_scope().allocations
        before = len(made)
        context = self._loaded.model.context(
            profile, self._scratch.address, self.stream.raw, one_shape=one_shape
        )
        own = self._shared.allocator.still_live(made[before:])
        return context, (*self._loaded.weights, self._scratch.id, *own)

    def _plain_context(self, profile: int) -> PlainContext:
        """The profile's context, which is made now if there is none, or it is worn."""
        if profile not in self._plain or self._plain[profile].worn:
            with self._working("lane"):
                if worn := self._plain.pop(profile, None):
                    worn.close()
                try:
                    made = self._context(profile, one_shape=False)
                except InferenceError as error:
                    if profile in self._had_context:  # Then the driver is short of memory.
                        raise OutOfMemory(f"a context cannot be replaced: {error}") from error
                    raise
                self._had_context.add(profile)
                self._plain[profile] = PlainContext(
                    self._shared, self._loaded, *made, self._scratch.id
                )
        return self._plain[profile]

    def _fixed_outputs(self, context: Context) -> Packing:
        specs, shapes = self._loaded.model.signature.outputs, context.output_shapes()
        for name, shape in shapes.items():
            if -1 in shape:
                raise Uncapturable(f"the shape of output {name!r} depends on the data")
        return Packing((specs[name], shape) for name, shape in shapes.items())

    def _afford(self, size: int) -> None:
        if reason := self._shared.lacks_room(size + self._loaded.model.context_cost):
            raise OutOfMemory(reason)

    def _charge(self, until: ExitStack) -> None:
        cost = self._loaded.model.context_cost
        self._shared.allocator.charge(cost)
        until.callback(self._shared.allocator.charge, -cost)


def _in_turn(steps: Sequence[Callable[[], None]]) -> None:
    for step in steps:
        step()
