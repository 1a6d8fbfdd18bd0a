"""A model's execution contexts, and the plain enqueue, which needs no graph."""

import contextlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from trt_async.backends.base import Context, Model
from trt_async.errors import InferenceError, NoContext, OutOfMemory
from trt_async.events import Shape, Status
from trt_async.execution.device import Device
from trt_async.execution.streams import Allocations, RecordedStream
from trt_async.owners import DebugOwner, OutputOwner, Owner, ProfilerOwner
from trt_async.owners.allocator import Block
from trt_async.owners.blame import Sources
from trt_async.owners.scope import Scope, current_scope
from trt_async.sequences.slots import SlotLayout
from trt_async.tensors.call import Call
from trt_async.tensors.layout import Layout
from trt_async.tensors.padding import Padding

PLAIN_CONTEXTS = 16  # That an instance keeps, where each shape needs its own.


@dataclass(frozen=True)
class Loaded:
    """What all the lanes of one engine run."""

    engine: int
    model: Model
    weights: Allocations  # Those that loading made.
    max_batch: int | None = None  # The most rows that have been shown to be safe in a batch.
    lengths: Padding | None = None
    profile: bool = False
    debug: tuple[str, ...] | None = None
    writers: dict[str, str] = field(default_factory=dict)  # The layer that writes each tensor.
    sources: Sources = field(default_factory=dict)
    splittable: bool = True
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


class PlainContexts:
    """Those of one instance: one for each profile or, if the model needs that, for each shape."""

    def __init__(self, device: Device, loaded: Loaded) -> None:
        self.kept: dict[object, PlainContext] = {}  # The least recently used comes first.
        self._device = device
        self._loaded = loaded
        self._had_context: set[int] = set()

    def for_layout(
        self, layout: Layout | None, scratch: Block, stream: RecordedStream
    ) -> PlainContext:
        """It is made now if there is none, or if it is worn."""
        model, kept, profile = self._loaded.model, self.kept, layout.profile if layout else 0
        key = (profile, layout.shape if layout and model.context_for_each_shape else ())
        plain = kept.pop(key, None)
        if plain is None or plain.worn:
            scope = Scope(self._loaded.engine, "lane", stream=stream.handle)
            with self._device.occupying_driver(), scope:
                if plain is not None:
                    plain.close()
                elif len(kept) >= max(PLAIN_CONTEXTS, len(model.signature.profiles)):
                    kept.pop(next(iter(kept))).close()
                plain = kept[key] = self._new(profile, scratch, stream)
        kept[key] = plain
        return plain

    def close(self, *, holding_over: int) -> None:
        """Close those whose output buffers have more than so many bytes."""
        for key, plain in list(self.kept.items()):
            if plain.held > holding_over:
                self.kept.pop(key).close()

    def _new(self, profile: int, scratch: Block, stream: RecordedStream) -> PlainContext:
        device, loaded = self._device, self._loaded
        try:
            context, own = new_context(device, loaded, profile, scratch, stream, one_shape=False)
        except InferenceError as error:
            if profile in self._had_context:  # Then the driver is short of memory.
                raise OutOfMemory(f"a context cannot be replaced: {error}") from error
            raise
        self._had_context.add(profile)
        uses = (*loaded.weights, scratch.id, *own)
        return PlainContext(device, loaded, context, uses, scratch.id)
