"""Play TensorRT's part, right or wrong, against real owners, and see what the gates say."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from trt_async.errors import Closed, InvalidInput, InvalidLog, InvalidType
from trt_async.events import (
    DeviceFailed,
    EngineClosed,
    EngineOpened,
    Event,
    Inferred,
    Interface,
    Line,
    Marked,
    MemorySampled,
    RunEnded,
    Submitted,
    Synchronized,
    Waited,
)
from trt_async.events.writer import LogTarget, LogWriter
from trt_async.gates import RunReport, Verdict, judge
from trt_async.gates.excerpt import as_line
from trt_async.owners import AllocatorOwner, DebugOwner, OutputOwner, Owner, SelectorOwner, Trace
from trt_async.owners.algorithms import AlgorithmHandler
from trt_async.owners.allocator import AllocationHandler, Block
from trt_async.owners.debug import DEFAULT_COPY_LIMIT, TensorHandler
from trt_async.owners.scope import Scope
from trt_async.owners.transcript import Transcript
from trt_async.testing import fakes

OwnerT = TypeVar("OwnerT", bound=Owner)


class Scenario:
    """One run with no GPU. Leaving the ``with`` block closes the owners, and ends the run.

    Streams and contexts are any names that you like; a stream of None is a synchronous call. A
    wrong move raises nothing: it goes into ``events``, for the gates to find.
    """

    def __init__(
        self,
        line: Line | str = Line.V10,
        *,
        memory_limit: int | None = None,
        on_allocate: AllocationHandler | None = None,
    ) -> None:
        self.journal = Transcript(as_line(line))
        self.memory = fakes.FakeMemory()
        self.streams = {"default": 0}  # The number that each name has in the log.
        self.exceptions: list[BaseException] = []  # What callbacks raised.
        self._contexts: dict[object, fakes.FakeContext] = {}
        self._owners: list[Owner] = []
        self._lost: set[int] = set()
        self._engine = self._request = 0
        self._ended = False
        self.allocator = self.attach(
            AllocatorOwner(self.journal, self.memory, limit=memory_limit, handler=on_allocate)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.end()

    def __str__(self) -> str:
        return str(self.report)

    # What came of it

    @property
    def events(self) -> list[Event]:
        return [event for event in self.journal.events if event.seq not in self._lost]

    @property
    def report(self) -> RunReport:
        """Before the end, this is what the log of a killed process would give."""
        return judge(self.events).runs[0]

    @property
    def verdict(self) -> Verdict:
        return self.report.verdict

    @property
    def failed(self) -> set[str]:
        """The checks that failed, each as ``gate/check``."""
        return {f"{f.gate}/{f.check}" for f in self.report.findings if f.verdict is Verdict.FAILED}

    def save(self, log: LogTarget) -> None:
        """Append the run to a file that ``trt-async check`` reads."""
        gaps: list[Any] = []
        writer = LogWriter(log, gaps.append)
        writer.write(self.events)
        writer.close()
        if gaps:
            raise InvalidLog(f"{writer.path}: {gaps[0].reason}")

    # Memory

    def allocate(
        self,
        size: int,
        on: str | None = "default",
        *,
        alignment: int = 256,
        origin: str = "",
        misaligned: bool = False,
    ) -> Block | None:
        """Ask as TensorRT does. None is a refusal. ``origin`` is what findings will call it."""
        self.memory.skew = int(misaligned)
        with self._scope(origin) as scope:
            address = self.allocator.allocate(size, alignment, self._stream_or_none(on))
        self.memory.skew = 0
        return Block(scope.allocations[0], size, address) if address else None

    def free(self, block: Block | None, on: str | None = "default") -> None:
        address = 0 if block is None else _block(block).address
        self.call(self.allocator, "deallocate", address, self._stream_or_none(on))

    def hand_over(self, block: Block) -> None:
        """Make the block the caller's, as an output on the device is."""
        self._check_open()
        self.allocator.hand_over(_block(block))

    def sample(self, unattributed: int) -> None:
        """The driver says that the process has this many bytes outside the allocator."""
        self.emit(MemorySampled(self.allocator.live_bytes, None, None, unattributed))

    # Streams

    def use(self, *blocks: Block, on: str = "default", writes: Collection[Block] = ()) -> None:
        """Put work on a stream. It reads ``blocks``, and writes those in ``writes``."""
        read, written = ([_block(block).id for block in some] for some in (blocks, writes))
        uses = tuple(dict.fromkeys(read + written))
        self.emit(Submitted(self._stream(on), "enqueue", uses, tuple(written)))

    def mark(self, stream: str = "default") -> Marked:
        """Record a CUDA event, for a later ``wait``."""
        self.emit(mark := Marked(self._stream(stream), self.journal.new_id("mark")))
        return mark

    def wait(self, stream: str, on: str | Marked) -> None:
        """Later work on ``stream`` waits for a mark, or for everything now on the stream ``on``."""
        point = (on.stream, on.mark) if isinstance(on, Marked) else (self._stream(on),)
        self.emit(Waited(self._stream(stream), *point))

    def sync(self, stream: str | None = "default") -> None:
        self.emit(Synchronized(self._stream_or_none(stream)))

    # Engines and requests

    @contextmanager
    def engine(self, name: str) -> Iterator[None]:
        """What is allocated in the block belongs to this engine, which closes at its end."""
        outer, self._engine = self._engine, self.journal.new_id("engine")
        self.emit(EngineOpened(self._engine, name))
        try:
            yield
        finally:
            self.emit(EngineClosed(self._engine))
            self._engine = outer

    @contextmanager
    def request(
        self,
        *owners: OutputOwner | DebugOwner,
        tensors: Collection[str] = (),
        copy: Collection[str] = (),
        max_bytes: int = DEFAULT_COPY_LIMIT,
    ) -> Iterator[Trace]:
        """One inference, with these owners. The rest, and the trace, are a debug listener's."""
        self._check_open()
        outer, request, trace = self._request, self.journal.new_id("request"), Trace()
        self._request = request
        for owner in owners:
            if isinstance(owner, DebugOwner):
                trace = owner.expect(request, tensors, copy, max_bytes)
            else:
                owner.expect(request)
        try:
            yield trace
        finally:
            for owner in owners:
                owner.collect(request)
            self.emit(Inferred(self._engine, 0, "enqueue", (request,), (0,), 0))
            self._request = outer

    # The other owners. Each is the real one, and its detach() and release() are yours to call.

    def outputs(self, **dtypes: DTypeLike) -> OutputOwner:
        """An output allocator for tensors of these names and types."""
        itemsizes = {name: np.dtype(dtype).itemsize for name, dtype in dtypes.items()}
        return self.attach(OutputOwner(self.allocator, itemsizes))

    def reallocate(self, owner: OutputOwner, tensor: str, size: int, on: str = "default") -> bool:
        """Ask for an output's buffer. Its shape then goes to ``owner.notify_shape``."""
        return bool(self.call(owner, "reallocate_output", tensor, 0, size, 256, self._stream(on)))

    def listener(
        self,
        handler: TensorHandler | None = None,
        *,
        to: str | None = None,
        fault: fakes.AttachFault | None = None,
    ) -> DebugOwner:
        return self.attach(DebugOwner(self.journal, self.memory, handler=handler), to, fault)

    def tensor(
        self,
        listener: DebugOwner,
        name: str,
        values: ArrayLike,
        location: Literal["host", "device"] = "host",
    ) -> None:
        """Deliver a debug tensor."""
        if location not in ("host", "device"):
            raise InvalidInput(f"location is 'host' or 'device', got {location!r}")
        array = np.array(values, order="C")
        if array.dtype.kind in "OSU":
            raise InvalidType(f"tensor {name!r} must hold numbers, got {array.dtype}")
        address = array.ctypes.data if location == "host" else self.memory.allocate(1, 1, None)
        self.memory.arrays[address] = array  # For good: a view that escapes must not dangle.
        arguments = (address, location, array.dtype, array.shape, name, 0)
        self.call(listener, "process_debug_tensor", *arguments)

    def selector(self, handler: AlgorithmHandler | None = None) -> SelectorOwner:
        return self.attach(SelectorOwner(self.journal, self._engine, handler))

    def choose(
        self,
        selector: SelectorOwner,
        layer: str,
        timings: Mapping[int, float],
        without: Literal["timing", "io", "variant"] | None = None,
    ) -> int:
        """Offer tactics with their milliseconds, then report and return the fastest one kept."""
        if not timings:
            raise InvalidInput(f"layer {layer!r} needs at least one tactic")
        context, tactics = fakes.algorithm_context(layer), list(timings)
        offered = {tactic: fakes.algorithm(tactic, timings[tactic], without) for tactic in tactics}
        kept = self.call(selector, "select_algorithms", context, list(offered.values()))
        best = min([tactics[index] for index in kept or ()] or tactics, key=timings.__getitem__)
        self.call(selector, "report_algorithms", [context], [offered[best]])
        return best

    def attach(
        self, owner: OwnerT, to: str | None = None, fault: fakes.AttachFault | None = None
    ) -> OwnerT:
        """Attach any owner made on ``journal`` to the named context, or to one of its own."""
        self._check_open()
        fresh = fakes.FakeContext(len(self._contexts) + 1)
        context = self._contexts.setdefault(fresh if to is None else to, fresh)
        # Line 8 has only the synchronous allocator interface, which the same owner serves.
        old = isinstance(owner, AllocatorOwner) and self.journal.line is Line.V8
        interface = Interface.GPU_ALLOCATOR if old else None
        owner.attach(context.socket(owner, fault), context=context.id, interface=interface)
        self._owners.append(owner)
        return owner

    def call(self, owner: Owner, callback: str, *arguments: object) -> Any:
        """Make any callback. Like TensorRT, this swallows an exception that gets through."""
        if callback not in owner.callbacks():
            raise InvalidInput(f"{callback!r} is not one of {', '.join(owner.callbacks())}")
        with self._scope():
            return owner.deliver(callback, *arguments)

    # Mishaps, and the end

    def device_fault(self, diagnostic: str = "an illegal memory access") -> None:
        self.emit(DeviceFailed(diagnostic))

    @contextmanager
    def gap(self) -> Iterator[None]:
        """What happens in the block really happens, but is lost from the log."""
        start = len(self.journal.events)
        yield
        self._lost.update(range(start + 1, len(self.journal.events) + 1))

    def emit(self, event: Event) -> None:
        """Record an event that no owner would."""
        self._check_open()
        self.journal.emit(event)

    def end(self, *, close: bool = True) -> RunReport:
        """End the run. With ``close``, the owners first take the steps that they have left."""
        if not self._ended:
            for owner in reversed(self._owners) if close else ():
                owner.close()
            self.emit(RunEnded())
            self._ended = True
        return self.report

    @contextmanager
    def _scope(self, origin: str = "") -> Iterator[Scope]:
        self._check_open()
        phase = "infer" if self._request else "load" if self._engine else ""
        with Scope(self._engine, phase, self._request, origin) as scope:
            yield scope
            self.exceptions += scope.exceptions
            scope.exceptions.clear()

    def _stream(self, name: str) -> int:
        return self.streams.setdefault(name, len(self.streams))

    def _stream_or_none(self, name: str | None) -> int | None:
        return None if name is None else self._stream(name)

    def _check_open(self) -> None:
        if self._ended:
            raise Closed("the scenario has ended")


def _block(given: object) -> Block:
    if not isinstance(given, Block):
        hint = ": was its allocation refused?" if given is None else ""
        raise InvalidType(f"expected a block from allocate(), got {type(given).__name__}{hint}")
    return given
