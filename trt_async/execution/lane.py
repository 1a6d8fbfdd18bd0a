"""A stream, with its scratch memory, staging, contexts and worker thread.

A lane does one job or task at a time. The scheduler sees to that, so nothing here needs a lock
against another job. A job may change hands, from a caller who polls it to the worker. A caller
touches it only under ``_polling``, and only while it has a poller, so the worker need only take
that lock once to know that the job is its own.
"""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from time import perf_counter

from trt_async.errors import DeviceFault, InferenceError, OutOfMemory
from trt_async.events import SAMPLE_ORIGIN, GraphCaptured, Shape
from trt_async.execution.capture import capture
from trt_async.execution.carrier import Carrier
from trt_async.execution.contexts import Loaded, PlainContext, Replay, new_context
from trt_async.execution.device import Device
from trt_async.execution.draft import Draft
from trt_async.execution.job import Job, Spent, as_error
from trt_async.execution.streams import RecordedStream
from trt_async.execution.timing import Laps
from trt_async.execution.transfers import Transfers
from trt_async.owners.scope import Scope
from trt_async.scheduling.lanes import WORTH_EVICTING
from trt_async.tensors import staging
from trt_async.tensors.call import Call
from trt_async.tensors.layout import ALIGNMENT, Layout

PLAIN_CONTEXTS = 16  # That a lane keeps, where each shape needs its own.


class Lane:
    stream: RecordedStream
    urgent_stream: RecordedStream
    transfers: Transfers

    def __init__(self, device: Device, loaded: Loaded) -> None:
        self.id = device.journal.new_id("lane")
        self.worker = device.new_worker(f"lane {self.id}")
        self.replays: dict[Layout, Replay] = {}
        self._device = device
        self._loaded = loaded
        self._lengths = loaded.lengths
        self._allocating = device.allocator.waiting
        self._plain: dict[object, PlainContext] = {}  # The least recently used comes first.
        self._had_context: set[int] = set()
        self._undo = ExitStack()
        self._carrier: Carrier | None = None
        self._polling = threading.Lock()

    # For a small job, on any thread. None of this waits.

    def launch(self, job: Job) -> None:
        """Launch a job that has a poller, unless somebody has. An error is left in the job."""
        with self._polling:
            if job.poller is not None and not (job.launched or job.error):
                try:
                    self._launch(job)
                except BaseException as exception:
                    _leave_error(job, exception)

    def poll(self, job: Job, now: float, until: float) -> bool:
        """As ``launch``, and then ask after the job until that time, or at least once.

        True means that it is over, and that its outputs are with its calls.
        """
        with self._polling:
            if job.poller is None or job.error:
                return False
            try:
                if not job.launched:
                    self._launch(job)
                    return False
                stream = job.stream
                while not stream.done():
                    job.pending, now = now, perf_counter()
                    if now >= until:
                        return False
                self._collect(job)
            except BaseException as exception:
                _leave_error(job, exception)
                return False
            job.over = True
            return True

    def _launch(self, job: Job) -> None:
        replay: Replay = job.replay  # type: ignore[assignment]
        job.began = perf_counter()
        if replay.inputs is None:
            self.transfers.upload(job, replay.device_in)
        else:
            staging.join(replay.inputs, job.layout, job.parts, self._lengths)
        uses, writes = replay.uses, replay.writes
        if replay.route and self._carrier:
            allocated = self._allocating.seconds
            self._carrier.begin(job, replay.route)
            job.began += self._note_allocating(job, allocated)
            self._carrier.before_writing(job)
            uses, writes = uses + job.slots, writes + job.slots
        job.launching = perf_counter()
        # A producer may be slow, and must not hold up the batches behind its own.
        if replay.small or not job.batch.heavy or job.layout.device_inputs:
            job.stream.replay(replay.graph, uses, writes)
        else:
            self._loaded.window.replay(job.stream, replay.graph, uses, writes)
        job.launched = perf_counter()
        if job.layout.device_outputs:
            allocated = self._allocating.seconds
            self.transfers.scatter(job, replay.results)
            self._note_allocating(job, allocated)

    def _note_allocating(self, job: Job, before: float) -> float:
        if seconds := self._allocating.seconds - before:
            job.spent = job.spent or Spent()
            job.spent.memory += seconds
        return seconds

    def _collect(self, job: Job) -> None:
        replay: Replay = job.replay  # type: ignore[assignment]
        job.seen = perf_counter()
        job.seconds = job.seen - job.launched
        if replay.timer:
            replay.timer.charge(job)
        if replay.outputs:
            staging.split(replay.outputs, job.layout, job.parts, self._lengths)
        if self._carrier:
            self._carrier.end(job)

    # On the lane's worker

    def take_over(self, job: Job) -> bool:
        """For a job that no longer has a poller. False if the poller has just finished it."""
        with self._polling:
            return not job.over

    def launch_staged(self, job: Job) -> None:
        """Get ahead with a job that is waiting in the worker's queue. An error is left in it."""
        try:
            self._launch(job)
        except Exception as exception:
            job.error = as_error(exception)

    def run(self, job: Job) -> None:
        """See a job to its end, from wherever it has got to. However that goes, the GPU is done
        with it afterwards."""
        if job.replay is None:
            self._enqueue(job)
            return
        try:
            if job.error is not None:
                raise job.error
            if not job.launched:
                self._launch(job)
            job.stream.synchronize()
            job.pending = perf_counter() - (job.spent.memory if job.spent else 0)
        except BaseException:
            job.error = None
            with contextlib.suppress(InferenceError):
                job.stream.synchronize()
            if job.launched:
                job.spent = job.spent or Spent()
                job.spent.copy = (submitted := job.uploading or job.launching) - job.began
                job.spent.gpu = perf_counter() - submitted - job.spent.memory
            raise
        self._collect(job)

    def _enqueue(self, job: Job, phase: str = "infer") -> None:
        spent = job.spent = Spent()
        layout, call, laps = job.layout, job.parts[0][0], Laps(spent, self._allocating)
        plain = self._plain_context(layout)
        routine = layout.shape in plain.recent
        if not routine:
            spent.compile = laps.lap()
        with self._working(phase, call.id, routine=routine), ExitStack() as running:
            inputs = self.transfers.device_in.reserve(layout.inputs.size)
            carrier = self._carrier if layout.state else None
            route = carrier.route(layout) if carrier else None
            with self._calling_tensorrt(job, laps):
                plain.bind(layout, inputs, route.batch if route else None)
            self.transfers.upload(job, inputs)
            if carrier and route:
                carrier.gather(job, route)
            spent.copy, started = laps.lap(), perf_counter()
            with self._calling_tensorrt(job, laps):
                results = running.enter_context(plain.run(self.stream, call))
            try:
                views = self.transfers.download(job, results)
            finally:
                spent.gpu += laps.lap()
            staging.split(views, layout, job.parts, self._lengths)
            if carrier and route:
                carrier.scatter(job, route, results)
            spent.copy += laps.lap()
        if routine:  # The first run of a shape loads its kernels, and says nothing of its speed.
            job.seconds = perf_counter() - started
        else:
            plain.recent.append(layout.shape)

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
        self._enqueue(self._trial(layout, example), phase)

    def output_shapes(self, layout: Layout, example: Call) -> dict[str, Shape]:
        plain = self._plain_context(layout)
        with self._working("load"):
            self._preload(layout, example)
            plain.bind(layout, self.transfers.device_in.reserve(layout.inputs.size))
            return plain.context.output_shapes()

    def sample(self, layout: Layout, example: Call | Layout) -> Draft:
        """Begin a graph, from an example or else from the first rows of the lane's last job."""
        device, allocator, stream = self._device, self._device.allocator, self.stream
        with (
            ExitStack() as unless_kept,
            self._working("graph", routine=isinstance(example, Layout)),
        ):
            self._afford(layout.inputs.size + (layout.state.size if layout.state else 0))
            if isinstance(example, Layout):
                source, replay = example, self.replays.get(example)
            else:
                source, replay = self._preload(layout, example), None
            # A graph keeps the buffer that it was made with, even once that has been outgrown.
            inputs = replay.device_in if replay else self.transfers.device_in.reserve(0)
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
        loaded, scratch = self._loaded, self._scratch
        with ExitStack() as unless_kept, self._working("graph"):
            context, own = draft.take_context(scratch, self.stream)
            unless_kept.callback(context.close)
            where = (self._device, loaded, self.stream, self.transfers, self._carrier)
            uses = (*loaded.weights, scratch.id, *own)
            self.replays[draft.layout], seconds = capture(*where, draft, context, uses, scratch.id)
            unless_kept.pop_all()
        self._device.journal.emit(GraphCaptured(loaded.engine, self.id, draft.layout.shapes))
        return seconds

    def _trial(self, layout: Layout, example: Call) -> Job:
        return Job(layout, [(example, 0, min(example.rows, layout.rows))], None, self.stream)

    def _preload(self, layout: Layout, example: Call) -> Layout:
        inputs = self.transfers.device_in.reserve(layout.inputs.size)
        self.transfers.upload(self._trial(layout, example), inputs)
        self.stream.synchronize()
        return layout

    @property
    def largest_buffer(self) -> int:
        held = [plain.held for plain in self._plain.values()]
        if self._carrier:
            held.append(self._carrier.batch.size)
        return max(self.transfers.device_in.size, self.transfers.device_out.size, *held)

    def evict(self, *, closing: bool = False) -> None:
        """Give up the graphs and the buffers. Those for outputs go only with their context."""
        with self._device.occupying_driver():
            while self.replays:
                self.replays.popitem()[1].close()
            self.transfers.close()
            if self._carrier:
                self._carrier.close()
            for key, plain in list(self._plain.items()):
                if closing or plain.held > WORTH_EVICTING:
                    self._plain.pop(key).close()

    # On the replica's worker

    def open(self, like: "Lane | None" = None) -> None:
        """Make the first lane, or one more ``like`` it if there is room."""
        device, model = self._device, self._loaded.model
        if like is not None:
            staged = like.transfers.device_in.size + like.transfers.device_out.size
            staged += like._carrier.batch.size if like._carrier else 0
            self._afford(model.scratch_size + staged + len(like.replays) * model.context_cost)
        self.stream = device.new_stream()
        self._undo.callback(self.stream.raw.close)
        self.urgent_stream = device.new_stream(urgent=True)
        self._undo.callback(self.urgent_stream.raw.close)
        self.transfers = Transfers(device, self._loaded, self.stream)
        if self._loaded.slot_layout:
            self._carrier = Carrier(device, self._loaded, self.stream)
        with self._working("lane"):
            handle = self.stream.handle
            self._scratch = device.allocator.take(model.scratch_size, handle, "scratch", ALIGNMENT)
            self._undo.callback(device.allocator.give_back, self._scratch, handle)
            if like is not None:
                self._undo.callback(device.charge(model.context_cost))

    def prepare(self, graphs: Mapping[Layout, Call]) -> None:
        """Before it serves, give it these graphs or, with none, a context to do without."""
        for layout, example in graphs.items():
            with contextlib.closing(self.sample(layout, example)) as draft:
                self.capture(draft)
        if not graphs:
            self._plain_context(None)

    def close(self) -> None:
        """Wait for the worker and the GPU, then let go of everything: contexts first."""
        self.worker.join()
        if hasattr(self, "transfers"):
            with contextlib.suppress(InferenceError, DeviceFault):
                self.stream.synchronize()
            self.evict(closing=True)
        self._undo.close()

    @contextlib.contextmanager
    def _working(self, phase: str, request: int = 0, *, routine: bool = False) -> Iterator[None]:
        """However the block ends, the GPU is done with this lane afterwards."""
        scope = Scope(self._loaded.engine, phase, request, stream=self.stream.handle)
        with contextlib.nullcontext() if routine else self._device.occupying_driver(), scope:
            try:
                yield
            except BaseException:
                with contextlib.suppress(InferenceError):
                    self.stream.synchronize()
                raise

    def _plain_context(self, layout: Layout | None) -> PlainContext:
        """The context for a layout, which is made now if there is none, or it is worn."""
        profile = layout.profile if layout else 0
        key = (
            profile,
            layout.shape if layout and self._loaded.model.context_for_each_shape else (),
        )
        plain = self._plain.pop(key, None)
        if plain is None or plain.worn:
            with self._working("lane"):
                if plain is not None:
                    plain.close()
                elif len(self._plain) >= max(
                    PLAIN_CONTEXTS, len(self._loaded.model.signature.profiles)
                ):
                    self._plain.pop(next(iter(self._plain))).close()
                plain = self._plain[key] = self._new_plain_context(profile)
        self._plain[key] = plain
        return plain

    def _new_plain_context(self, profile: int) -> PlainContext:
        device, loaded, scratch = self._device, self._loaded, self._scratch
        try:
            context, own = new_context(
                device, loaded, profile, scratch, self.stream, one_shape=False
            )
        except InferenceError as error:
            if profile in self._had_context:  # Then the driver is short of memory.
                raise OutOfMemory(f"a context cannot be replaced: {error}") from error
            raise
        self._had_context.add(profile)
        return PlainContext(
            device, loaded, context, (*loaded.weights, scratch.id, *own), scratch.id
        )

    def _afford(self, size: int) -> None:
        if reason := self._device.lacks_room(size + self._loaded.model.context_cost):
            raise OutOfMemory(reason)


def _leave_error(job: Job, exception: BaseException) -> None:
    """The worker then waits for the stream and reports it. Ctrl-C is the caller's own as well."""
    if isinstance(exception, Exception):
        job.error = as_error(exception)
    else:
        job.error = InferenceError("it was interrupted")
        raise exception
