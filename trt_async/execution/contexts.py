"""The two ways to run a model on a lane: a plain enqueue, and the replay of a CUDA graph."""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from numpy.typing import NDArray

from trt_async.backends.base import Context, Graph, Model
from trt_async.events import Status
from trt_async.execution.device import Resources
from trt_async.execution.streams import RecordedStream, Window
from trt_async.owners import DebugOwner, OutputOwner, Owner, ProfilerOwner
from trt_async.owners.allocator import Block
from trt_async.runtime.requests import Request
from trt_async.tensors.layout import Layout, Packing
from trt_async.tensors.padding import Padding


@dataclass(frozen=True)
class Loaded:
    """What all the lanes of one engine run."""

    engine: int
    model: Model
    weights: tuple[int, ...]  # The allocations that loading made.
    lengths: Padding | None
    profile: bool
    debug: tuple[str, ...] | None
    writers: dict[str, str] = field(default_factory=dict)  # The layer that writes each tensor.
    window: Window = field(default_factory=Window)


class PlainContext:
    """Runs any shape of one profile, with TensorRT's callbacks attached."""

    def __init__(
        self,
        shared: Resources,
        loaded: Loaded,
        context: Context,
        uses: tuple[int, ...],
        scratch: int,
    ) -> None:
        self.context = context
        self.recent: deque[object] = deque(maxlen=64)  # Layouts that it has no more to load for.
        self._loaded = loaded
        self._uses = uses
        self._scratch = scratch
        self._shape: object = None
        self._reshapes = 0
        journal, specs = shared.journal, loaded.model.signature.outputs
        itemsizes = {name: spec.dtype.itemsize for name, spec in specs.items()}
        self._outputs = OutputOwner(shared.allocator, itemsizes)
        self._listener = None
        self._owners: list[Owner] = [self._outputs]
        if loaded.debug is not None:
            self._listener = DebugOwner(journal, shared.backend.memory, layers=loaded.writers)
            self._owners.append(self._listener)
        if loaded.profile:
            self._owners.append(ProfilerOwner(journal))
        context_id = journal.new_id("context")
        try:
            with context.turn:
                for owner in self._owners:
                    owner.require_attach(context.socket(owner), context=context_id)
        except BaseException:
            self.close()
            raise

    @property
    def worn(self) -> bool:
        return self._reshapes >= self._loaded.model.reshapes

    @property
    def held(self) -> int:
        """Bytes of output buffers, which it keeps until it is closed."""
        return self._outputs.held

    def bind(self, layout: Layout, inputs: Block) -> None:
        self._reshapes += layout.key != self._shape
        self._shape = layout.key
        self.context.bind(layout.shapes, layout.addresses(inputs.address))

    @contextlib.contextmanager
    def run(
        self, stream: RecordedStream, request: Request, inputs: Block
    ) -> Iterator[tuple[Packing, Sequence[tuple[int, int]]]]:
        """Enqueue. The request holds the output buffers, whose places it gets, for the block."""
        outputs, listener, status = self._outputs, self._listener, Status.RUNTIME_ERROR
        outputs.expect(request.id)
        if listener:
            request.trace = listener.expect(
                request.id, self._loaded.debug or (), *request.copy or ()
            )
        try:
            # The output buffers are known only afterwards. They never leave this stream.
            enqueue = partial(self.context.enqueue, stream.raw)
            stream.submit("enqueue", (*self._uses, inputs.id), (self._scratch,), enqueue)
            status = Status.OK  # From here on, TensorRT owes what it was to tell the owners.
            specs = self._loaded.model.signature.outputs.values()
            results = {spec: outputs.result(spec.name) for spec in specs}
            yield (
                Packing((spec, shape) for spec, (_, shape) in results.items()),
                [(block.id, block.address) if block else (0, 0) for block, _ in results.values()],
            )
        finally:
            outputs.collect(request.id, status)
            if listener:
                listener.collect(request.id, status)

    def close(self) -> None:
        with self.context.turn:
            for owner in self._owners:
                owner.close()
            self.context.close()


@dataclass(slots=True)
class Replay:
    """A graph, on a context of its own that shares the lane's scratch memory."""

    context: Context
    graph: Graph
    uses: tuple[int, ...]
    writes: tuple[int, ...]
    device_in: Block
    device_out: Block
    outputs: Packing
    #: The staging memory that the graph copies from and to, which is so small that the loop may
    #: fill it. None for a large job or device tensors, whose copies are outside the graph.
    staged: tuple[list[NDArray[Any]], list[NDArray[Any]]] | None
    seconds: float  # How long it is expected to take.
    layout: Layout  # Its shape tensors are host memory that the context points to.

    def close(self) -> None:
        self.graph.close()
        self.context.close()
