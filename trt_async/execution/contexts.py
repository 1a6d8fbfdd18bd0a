"""The two ways to run a model on a lane: a plain enqueue, and the replay of a CUDA graph."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from trt_async.backends.base import Context, Graph, Model
from trt_async.errors import InferenceError, NoContext
from trt_async.events import Shape, Status
from trt_async.execution.device import Device
from trt_async.execution.streams import Allocations, RecordedStream, Window
from trt_async.owners import DebugOwner, OutputOwner, Owner, ProfilerOwner
from trt_async.owners.allocator import Block
from trt_async.owners.blame import Sources
from trt_async.owners.scope import current_scope
from trt_async.tensors.call import Call
from trt_async.tensors.layout import Layout
from trt_async.tensors.padding import Padding
from trt_async.tensors.slots import SlotLayout


@dataclass(frozen=True)
class Loaded:
    """What all the lanes of one engine run."""

    engine: int
    model: Model
    weights: Allocations  # Those that loading made.
    batching: bool = False
    lengths: Padding | None = None
    profile: bool = False
    debug: tuple[str, ...] | None = None
    writers: dict[str, str] = field(default_factory=dict)  # The layer that writes each tensor.
    sources: Sources = field(default_factory=dict)
    splittable: bool = True
    window: Window = field(default_factory=Window)
    slot_layout: SlotLayout | None = None  # If it has state.


def new_context(
    device: Device,
    loaded: Loaded,
    profile: int,
    scratch: Block,
    stream: RecordedStream,
    *,
    one_shape: bool,
) -> tuple[Context, Allocations]:
    """A context, and the allocations that TensorRT made for it alone."""
    made = current_scope().allocations
    before = len(made)
    try:
        context = loaded.model.context(profile, scratch.address, stream.raw, one_shape=one_shape)
    except InferenceError as error:
        raise NoContext(*error.args) from error
    return context, device.allocator.still_live(made[before:])


class Result(NamedTuple):
    """Where an execution has left an output. An empty one may have no allocation, and then 0."""

    shape: Shape
    allocation: int
    address: int


def bind(
    context: Context, loaded: Loaded, layout: Layout, inputs: Block, state: Block | None
) -> dict[str, Result]:
    """Bind the inputs, and the outputs that overwrite them. Return where those outputs will be."""
    addresses, in_state = layout.addresses(inputs.address), {}
    if layout.state and state:
        addresses |= (in_state := layout.state.addresses(state.address))
    context.bind(layout.shapes, addresses)
    in_place = {
        output: Result(
            layout.shapes[name],
            state.id if state and name in in_state else inputs.id,
            addresses[name],
        )
        for output, name in loaded.model.signature.aliases.items()
    }
    if in_place:
        context.bind_outputs({output: result.address for output, result in in_place.items()})
    return in_place


class PlainContext:
    """Runs any shape of one profile, with TensorRT's callbacks attached."""

    def __init__(
        self, device: Device, loaded: Loaded, context: Context, uses: Allocations, scratch: int
    ) -> None:
        self.context = context
        self.recent: deque[object] = deque(maxlen=64)  # Shapes that it has no more to load for.
        self._loaded = loaded
        self._uses = uses
        self._scratch = scratch
        self._layout: Layout | None = None
        self._reshapes = 0
        self._bound: Allocations = ()
        self._in_place: dict[str, Result] = {}
        journal, signature = device.journal, loaded.model.signature
        self._itemsizes = {
            name: spec.dtype.itemsize
            for name, spec in signature.outputs.items()
            if name not in signature.aliases
        }
        self._outputs = OutputOwner(device.allocator, self._itemsizes) if self._itemsizes else None
        self._listener = None
        self._owners: list[Owner] = [self._outputs] if self._outputs else []
        if loaded.debug is not None:
            self._listener = DebugOwner(
                journal, device.backend.memory, layers=loaded.writers, sources=loaded.sources
            )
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
        """Whether it has changed shape so often that it should be replaced."""
        return self._reshapes >= self._loaded.model.reshapes

    @property
    def held(self) -> int:
        """Bytes of output buffers, which it keeps until it is closed."""
        return self._outputs.held if self._outputs else 0

    def bind(self, layout: Layout, inputs: Block, state: Block | None = None) -> None:
        self._reshapes += self._layout is None or layout.shape != self._layout.shape
        self._layout = layout
        self._bound = (inputs.id, state.id) if state else (inputs.id,)
        self._in_place = bind(self.context, self._loaded, layout, inputs, state)

    @contextlib.contextmanager
    def run(self, stream: RecordedStream, call: Call) -> Iterator[dict[str, Result]]:
        """Enqueue. The call holds the output buffers, whose places it gets, for the block."""
        outputs, listener, status = self._outputs, self._listener, Status.RUNTIME_ERROR
        if outputs:
            outputs.expect(call.id)
        if listener:
            call.trace = listener.expect(call.id, self._loaded.debug or (), *call.copy or ())
        try:
            # The output buffers are known only afterwards. They never leave this stream.
            writes = (self._scratch, *{result.allocation for result in self._in_place.values()})
            self.context.enqueue(stream.submit("enqueue", self._uses + self._bound, writes))
            status = Status.OK  # From here on, TensorRT owes what it was to tell the owners.
            found = {name: outputs.result(name) for name in self._itemsizes if outputs}
            yield self._in_place | {
                name: Result(shape, block.id, block.address) if block else Result(shape, 0, 0)
                for name, (block, shape) in found.items()
            }
        finally:
            if outputs:
                outputs.collect(call.id, status)
            if listener:
                listener.collect(call.id, status)

    def close(self) -> None:
        with self.context.turn:
            for owner in self._owners:
                owner.close()
            self.context.close()


@dataclass(slots=True, eq=False)
class Replay:
    """A graph, on a context of its own that shares the lane's scratch memory."""

    context: Context
    graph: Graph
    uses: Allocations
    writes: Allocations
    device_in: Block
    results: dict[str, Result]
    #: The staging memory that the graph copies its inputs from. None if they are large or on the
    #: device, and so are copied before it is launched.
    inputs: list[NDArray[Any]] | None
    outputs: list[NDArray[Any]]  # The staging memory that it copies the host's outputs to.
    small: bool  # There is so little to copy and allocate that a caller may do it.
    refund: Callable[[], object]  # Takes its context off the memory limit.
    route: Any = None  # For steps, how it carries their state.
    timer: Any = None  # It has one if the GPU times the model.

    def close(self) -> None:
        self.graph.close()
        self.context.close()
        self.refund()
