"""One engine on one lane: its contexts and graphs there, and its share of the lane's memory.

The scheduler gives a lane one job or task at a time, and gives each job to one thread at a time. So
``_turn`` guards only against teardown, which after an interrupt may not have waited for a job.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack
from time import perf_counter

from trt_async.errors import Closed, DeviceFault, InferenceError
from trt_async.events import SAMPLE_ORIGIN, GraphCaptured, Shape
from trt_async.execution.buffers import Growing
from trt_async.execution.bursts import Bursts, LaterSteps
from trt_async.execution.capture import Replay, capture
from trt_async.execution.contexts import Loaded, PlainContexts, Result, bind
from trt_async.execution.device import Device
from trt_async.execution.draft import Draft, fixed_outputs
from trt_async.execution.job import ALLOWANCE, Job
from trt_async.execution.lane import Lane, Lanes
from trt_async.execution.state import StateBatch, StateRoute, blank
from trt_async.execution.table import Table, table_size
from trt_async.execution.timer import Laps, ReplayTimer
from trt_async.execution.transfers import Staging, Transfers
from trt_async.owners.allocator import Block
from trt_async.owners.scope import Scope
from trt_async.scheduling.instances import WORTH_EVICTING
from trt_async.tensors.call import Call
from trt_async.tensors.layout import ALIGNMENT, Layout

_PINNED_AHEAD = 16 << 20  # Bytes. More staging than this is pinned only once a job needs it.
_TORN_DOWN = "the engine has been torn down"


class Instance:
    lane: Lane

    def __init__(self, device: Device, loaded: Loaded) -> None:
        self.replays: dict[Layout, Replay] = {}
        self._device = device
        self._loaded = loaded
        self._allocating = device.allocator.waiting
        self._timer = ReplayTimer()
        self._plain = PlainContexts(device, loaded)
        self._undo = ExitStack()
        self._state: StateBatch | None = None
        self._submitted: list[None] = []  # A count of its work in the lane's worker's queue.
        self._is_open = False
        self._turn = threading.Lock()

    def submit(self, work: Callable[[], object]) -> None:
        """Give the lane's worker something to do, which ``close`` will wait for."""

        def run() -> None:
            work()
            self._submitted.pop()

        self._submitted.append(None)
        self.lane.worker.submit(run)

    # A job with a graph, on any thread

    def launch(self, job: Job, *, on_worker: bool) -> bool:
        """Write the job's table and launch its graph. False if that needs a worker, or if its rows
        are still being copied. The next call then goes on from there."""
        with self._turn:
            if not self._is_open:
                raise Closed(_TORN_DOWN)
            if self._device.driver_busy and not on_worker:
                return False
            replay = self.replays[job.layout]
            if not job.addressed:
                job.began = perf_counter()
                if replay.state and self._state:
                    self._state.seat(job, replay.state)
                    repeated = self._state.repeat(job, replay.state, replay.transfers)
                else:
                    repeated = replay.transfers.repeat(job)
                if not (repeated or self._address(job, replay, on_worker)):
                    return False
                job.addressed = True
            if job.copying:
                if not on_worker and job.is_copying():
                    return False
                job.finish_copying()
            if job.copies_in:
                replay.transfers.copy_in(job, replay.inputs.id)
            if job.heavy:
                self._device.overlap.wait_for_turn(job.stream.raw, job.layout.seconds)
            job.launching = perf_counter()
            job.stream.raw.launch(replay.graph)  # It is all or nothing, so its event can follow.
            job.launched = perf_counter()
            writes = (*replay.writes, *job.writes, *job.slots)
            job.stream.submit("replay", (*replay.uses, *job.uses, *writes), writes)
            if job.heavy:
                self._device.overlap.launched(job.stream.raw, job.layout.seconds)
            if job.copies_out or job.parts_out:
                replay.transfers.copy_out(job)
        return True

    def _address(self, job: Job, replay: Replay, on_worker: bool) -> bool:
        transfers, route, allocated = replay.transfers, replay.state, self._allocating.seconds
        if not (on_worker or (transfers.is_quick(job) and self._need_not_wait(job))):
            return False
        if job.steps > 1 and not self._later.prepare(job, transfers.table, may_pin=on_worker):
            return False
        copied = transfers.address_outputs(job, may_pin=on_worker)
        job.slow_to_collect = copied is None or copied > max(job.at_once, ALLOWANCE)
        if job.slow_to_collect and not on_worker:
            return False
        self._address_inputs(job, transfers, route)
        if route and self._state:
            self._state.before_writing(job)
        if job.parts[0][0].pageable:
            transfers.remember(job)
        if seconds := self._allocating.seconds - allocated:
            job.spent.memory += seconds
            job.began += seconds
        return True

    def _need_not_wait(self, job: Job) -> bool:
        has_handler = self._device.allocator.handler is not None  # It is promised a worker.
        for call, _, _ in job.parts:
            if call.writers or (call.producers and call.producers.whole_device):
                return False
            if has_handler and any(call.form.placement.values()):
                return False
        return self._state is None or self._state.is_quick(job)

    def _address_inputs(self, job: Job, transfers: Transfers, route: StateRoute | None) -> None:
        transfers.wait_for_producers(job)
        entries = self._state.begin(job, route) if route and self._state else []
        transfers.address_inputs(job, entries)

    def is_over(self, job: Job, until: float) -> bool:
        """Ask after a job until that time, or at least once. It may be over and gone already."""
        if not self._turn.acquire(blocking=False):
            return False
        try:
            done = job.stream.raw.done
            while self._is_open and not done():
                if perf_counter() >= until:
                    return False
            return self._is_open
        finally:
            self._turn.release()

    def collect(self, job: Job) -> None:
        """Give the calls of a job that is over their outputs, or raise its error."""
        job.seen = perf_counter()
        with self._turn:
            if not self._is_open:
                raise Closed(_TORN_DOWN)
            replay = self.replays[job.layout]
            job.stream.confirm()
            self._timer.charge(job, replay.transfers.table.read_clock())
            if job.steps == 1:
                replay.transfers.collect(job)
            if replay.state and self._state:
                self._state.end(job, replay.state)

    # On the lane's worker

    def bursts(self, job: Job) -> Bursts:
        """The later steps of a job that has been launched."""
        if not self._is_open:
            raise Closed(_TORN_DOWN)
        assert self._state is not None
        return self._later.begin(job, self.replays[job.layout], self._state)

    def abandon(self, job: Job) -> None:
        """After an error, wait until neither the GPU nor a copy is at work on the job."""
        with contextlib.suppress(InferenceError):
            job.finish_copying()
        with contextlib.suppress(InferenceError, DeviceFault):
            job.stream.synchronize()

    def enqueue(self, job: Job, phase: str = "infer") -> None:
        """Run a job with no graph. However that goes, the GPU is done with it afterwards."""
        layout, call, spent, stream = job.layout, job.parts[0][0], job.spent, job.stream
        if not self._is_open:
            raise Closed(_TORN_DOWN)
        laps, job.steps = Laps(spent, self._allocating), 1
        plain = self._plain.for_layout(layout, self._scratch, self.lane.stream)
        routine = layout.shape in plain.recent
        if not routine:
            spent.compile = laps.lap()
        with self._working(phase, call.id, routine=routine), ExitStack() as running:
            inputs = self._inputs.reserve(layout.inputs.size)
            route = self._state.route(layout) if layout.state and self._state else None
            with self._calling_tensorrt(job, laps):
                plain.bind(layout, inputs, route.batch if route else None)
            transfers = self._upload(job, inputs, route)
            spent.copy, started = laps.lap(), perf_counter()
            with self._calling_tensorrt(job, laps):
                results = running.enter_context(plain.run(stream, call))
            try:
                self._download(job, transfers, results)
            finally:
                spent.gpu += laps.lap()
            transfers.collect(job)
            if route and self._state:  # This comes last, when nothing else can fail.
                moves = route.outward(results)
                self._state.before_writing(job)
                writes = (transfers.table.block, *job.slots)
                uses = {*writes, route.batch.id, *_allocations(results)}
                transfers.table.scatter(
                    stream.submit("copy", (*uses,), writes), moves, outputs=False
                )
                stream.synchronize()
                self._state.end(job, route)
            spent.copy += laps.lap()
        if routine:  # The first run of a shape loads its kernels, and says nothing of its speed.
            job.seconds = perf_counter() - started
        else:
            plain.recent.append(layout.shape)

    def _transfers(
        self, layout: Layout, inputs: Block, route: StateRoute | None, *, bake: bool = False
    ) -> Transfers:
        memory = self._table.reserve(table_size(self._loaded, layout), bake=bake)
        table = Table(self._loaded, layout, memory, inputs, route.inward if route else ())
        return Transfers(self._device, self._loaded, table, self._staging)

    def _upload(self, job: Job, inputs: Block, route: StateRoute | None) -> Transfers:
        transfers = self._transfers(job.layout, inputs, route)
        try:
            self._address_inputs(job, transfers, route)
        finally:
            job.finish_copying()
        if job.copies_in:
            transfers.copy_in(job, inputs.id)
        writes = (inputs.id, transfers.table.block, *([route.batch.id] if route else []))
        transfers.table.gather(job.stream.submit("copy", (*writes, *job.uses, *job.slots), writes))
        return transfers

    def _download(self, job: Job, transfers: Transfers, results: Mapping[str, Result]) -> None:
        transfers.table.end_at(results)
        transfers.address_outputs(job, may_pin=True)
        writes = (transfers.table.block, *job.writes)
        transfers.table.scatter(
            job.stream.submit("copy", (*writes, *_allocations(results)), writes)
        )
        if job.copies_out or job.parts_out:
            transfers.copy_out(job)
        job.stream.synchronize()

    @contextlib.contextmanager
    def _calling_tensorrt(self, job: Job, laps: Laps) -> Iterator[None]:
        """Such a call only feeds the GPU, unless this thread or another is loading kernels."""
        job.compiling = self._loaded.model.compiles and bool(self._device.driver_busy)
        try:
            yield
        finally:
            if job.compiling:
                laps.spent.compile += laps.lap()
            else:
                laps.spent.gpu += laps.lap()
            job.compiling = False

    def try_out(self, layout: Layout, example: Call, phase: str) -> None:
        """Run, with no graph, inputs that nobody has asked about."""
        self.enqueue(self._trial(layout, example), phase)

    def output_shapes(self, layout: Layout, example: Call, phase: str = "load") -> dict[str, Shape]:
        plain = self._plain.for_layout(layout, self._scratch, self.lane.stream)
        with self._working(phase):
            self._preload(layout, example)
            plain.bind(layout, self._inputs.reserve(layout.inputs.size))
            return plain.context.output_shapes()

    def sample(self, layout: Layout, example: Call | Layout) -> Draft:
        """Begin a graph, from an example or else from the first rows of the lane's last job."""
        device, allocator, stream = self._device, self._device.allocator, self.lane.stream
        with (
            ExitStack() as unless_kept,
            self._working("graph", routine=isinstance(example, Layout)),
        ):
            size = layout.inputs.size + (layout.state.size if layout.state else 0)
            self._afford(size, may_page=True)
            if isinstance(example, Layout):
                source, replay = example, self.replays.get(example)
            else:
                source, replay = self._preload(layout, example), None
            # A graph keeps the buffer that it was made with, even once that has been outgrown.
            inputs = replay.inputs if replay else self._inputs.reserve(0)
            sample = allocator.take(layout.inputs.size, stream.handle, SAMPLE_ORIGIN, ALIGNMENT)
            unless_kept.callback(allocator.give_back, sample, stream.handle)
            raw = stream.submit("copy", (inputs.id, sample.id), (sample.id,))
            for to, at in zip(layout.inputs.slots, source.inputs.slots, strict=True):
                if to.size:
                    raw.copy(sample.address + to.offset, inputs.address + at.offset, to.size)
            stream.synchronize()
            unless_kept.pop_all()
        return Draft(device, self._loaded, layout, sample)

    def capture(self, draft: Draft) -> float:
        """Make a graph, and return the seconds that it takes."""
        device, loaded, layout, stream = self._device, self._loaded, draft.layout, self.lane.stream
        with ExitStack() as unless_kept, self._working("graph"):
            context, own = draft.take_context(self._scratch, stream)
            unless_kept.callback(context.close)
            inputs = self._inputs.reserve(size := layout.inputs.size, bake=True)
            if size:
                raw = stream.submit("copy", (draft.sample.id, inputs.id), (inputs.id,))
                raw.copy(inputs.address, draft.sample.address, size)
            route = self._state.route(layout, bake=True) if layout.state and self._state else None
            if route and loaded.slot_layout:
                blank(stream, loaded.slot_layout, layout, route.batch)
            stream.synchronize()
            results = bind(context, loaded, layout, inputs, route.batch if route else None)
            packing = fixed_outputs(loaded, context)
            outputs = self._outputs.reserve(packing.size, bake=True)
            context.bind_outputs(addresses := packing.addresses(outputs.address))
            results |= {
                s.name: Result(s.shape, outputs.id, addresses[s.name]) for s in packing.slots
            }

            transfers = self._transfers(layout, inputs, route, bake=True)
            (table := transfers.table).end_at(results)
            for staging, wanted in zip(self._staging, (size, table.packing.size), strict=True):
                if wanted <= _PINNED_AHEAD:
                    staging.reserve(wanted)
            uses = (*loaded.weights, *own)
            writes = (
                self._scratch.id,
                inputs.id,
                outputs.id,
                table.block,
                *([route.batch.id] if route else []),
            )
            state = route.outward(results) if route else ()
            graph, seconds = capture(
                device, loaded, stream, context, table, state, (uses + writes, writes)
            )
            refund = device.charge(loaded.model.context_cost)
            self.replays[layout] = Replay(
                context, graph, uses, writes, inputs, transfers, route, refund
            )
            unless_kept.pop_all()
        device.journal.emit(GraphCaptured(loaded.engine, self.lane.id, layout.shapes))
        return seconds

    def _trial(self, layout: Layout, example: Call) -> Job:
        return Job(layout, [(example, 0, min(example.rows, layout.rows))], self.lane.stream)

    def _preload(self, layout: Layout, example: Call) -> Layout:
        self._upload(self._trial(layout, example), self._inputs.reserve(layout.inputs.size), None)
        self.lane.stream.synchronize()
        return layout

    @property
    def largest_buffer(self) -> int:
        held = [plain.held for plain in self._plain.kept.values()]
        if self._state:
            held.append(self._state.batch.size)
        return max(self._inputs.size, self._outputs.size, *held)

    def evict(self, *, closing: bool = False) -> None:
        """Give up the graphs and the buffers. Those for outputs go only with their context."""
        with self._device.occupying_driver():
            while self.replays:
                self.replays.popitem()[1].close()
            for buffer in (self._inputs, self._outputs, self._table, *self._staging):
                buffer.close()
            self._later.close()
            if self._state:
                self._state.close()
            self._plain.close(holding_over=-1 if closing else WORTH_EVICTING)

    # On the replica's worker

    def open(self, lanes: Lanes, key: Hashable, like: "Instance | None" = None) -> None:
        """Join a lane, as the engine's first or, if there is room, as one more ``like`` that.

        This submits no work, so the lane may be running another engine's job.
        """
        device, model = self._device, self._loaded.model
        self.lane = lane = lanes.join(key)
        self._undo.callback(lanes.leave, key)
        self._inputs, self._outputs = Growing(lane.inputs), Growing(lane.outputs)
        self._staging = Staging(Growing(lane.staged_inputs), Growing(lane.staged_outputs))
        self._table = Growing(lane.table)
        self._later = LaterSteps(Growing(lane.pinned()))
        if self._loaded.slot_layout:
            self._state = StateBatch(device, self._loaded, lane)
        self._is_open = True
        if like is not None:
            wanted = (
                (lane.scratch, model.scratch_size),
                (lane.inputs, like._inputs.size),
                (lane.outputs, like._outputs.size),
            )
            size = sum(size for shared, size in wanted if not shared.has(size))
            size += like._state.batch.size if like._state else 0
            self._afford(size + len(like.replays) * model.context_cost)
        with (
            device.occupying_driver(),
            Scope(self._loaded.engine, "lane", stream=lane.stream.handle),
        ):
            self._scratch = lane.scratch.take(model.scratch_size)
            self._undo.callback(lane.scratch.give_back, self._scratch)
        if like is not None:
            self._undo.callback(device.charge(model.context_cost))

    def prepare(self, graphs: Mapping[Layout, Call]) -> None:
        """Before it serves, give it these graphs or, with none, a context to do without."""
        for layout, example in graphs.items():
            with contextlib.closing(self.sample(layout, example)) as draft:
                self.capture(draft)
        if not graphs:
            self._plain.for_layout(None, self._scratch, self.lane.stream)

    def stop(self) -> None:
        """Wait for the work that the lane's worker has for it, and let no job touch it again."""
        if self._submitted:
            self.lane.worker.flush()
        with self._turn:
            self._is_open = False

    def close(self) -> None:
        """Let go of everything, contexts first. The GPU must be done with its work."""
        self.stop()
        with self._undo:
            if hasattr(self, "lane"):
                self.evict(closing=True)

    @contextlib.contextmanager
    def _working(self, phase: str, request: int = 0, *, routine: bool = False) -> Iterator[None]:
        """However the block ends, the GPU is done with its work afterwards."""
        stream = self.lane.stream
        scope = Scope(self._loaded.engine, phase, request, stream=stream.handle)
        with contextlib.nullcontext() if routine else self._device.occupying_driver(), scope:
            try:
                yield
            except BaseException:
                with contextlib.suppress(InferenceError):
                    stream.synchronize()
                raise

    def _afford(self, size: int, *, may_page: bool = False) -> None:
        size += self._loaded.model.context_cost
        if error := self._device.lacks_room(size, may_page=may_page):
            raise error


def _allocations(results: Mapping[str, Result]) -> set[int]:
    return {result.allocation for result in results.values()} - {0}
