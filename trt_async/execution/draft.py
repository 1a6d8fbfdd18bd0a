"""A graph in the making, whose kernels are compiled while its lane goes on serving."""

import contextlib
from contextlib import ExitStack

from trt_async.backends.base import Context
from trt_async.errors import InferenceError, OutOfMemory, Uncapturable
from trt_async.execution.contexts import Loaded, bind, new_context
from trt_async.execution.device import Device
from trt_async.execution.state import blank
from trt_async.execution.streams import Allocations, RecordedStream
from trt_async.owners.allocator import Block
from trt_async.owners.scope import Scope
from trt_async.tensors.layout import ALIGNMENT, Layout, Packing


class Draft:
    """Owns a sample of inputs on the device, and a context for them until a lane takes it.

    One thread uses it at a time, and each waits for its own stream before it lets go.
    """

    def __init__(self, device: Device, loaded: Loaded, layout: Layout, sample: Block) -> None:
        self.layout = layout
        self.sample = sample
        self._has_sample = True
        self._device = device
        self._loaded = loaded
        self._compiled: tuple[Context, Allocations] | None = None

    def compile(self) -> None:
        """Run the sample in memory of its own. With no room for that, leave it to the lane."""
        device, model = self._device, self._loaded.model
        if device.lacks_room(model.scratch_size + model.context_cost, may_page=True):
            return
        with contextlib.suppress(OutOfMemory), device.occupying_driver(), ExitStack() as undo:
            stream = device.new_stream()
            undo.callback(stream.raw.close)
            undo.enter_context(Scope(self._loaded.engine, "graph", stream=stream.handle))
            self._run(stream, undo)

    def _run(self, stream: RecordedStream, undo: ExitStack) -> None:
        allocator, loaded, layout = self._device.allocator, self._loaded, self.layout

        def borrow(size: int, purpose: str) -> Block:
            block = allocator.take(size, stream.handle, purpose, ALIGNMENT)
            undo.callback(allocator.give_back, block, stream.handle)
            return block

        scratch = borrow(loaded.model.scratch_size, "scratch")
        self._compiled = context, own = new_context(
            self._device, loaded, layout.profile, scratch, stream, one_shape=True
        )
        try:
            state = None
            if layout.state and loaded.slot_layout:
                state = borrow(layout.state.size, "state")
                blank(stream, loaded.slot_layout, layout, state)
            bind(context, loaded, layout, self.sample, state)
            outputs = fixed_outputs(loaded, context)
            results = borrow(outputs.size, "outputs")
            context.bind_outputs(outputs.addresses(results.address))
            writes = (scratch.id, results.id, self.sample.id, *([state.id] if state else []))
            uses = (*loaded.weights, *own, *writes)
            context.enqueue(stream.submit("enqueue", uses, writes))
        except BaseException:
            with contextlib.suppress(InferenceError):
                stream.synchronize()
            raise
        stream.synchronize()

    def take_context(self, scratch: Block, stream: RecordedStream) -> tuple[Context, Allocations]:
        """A context on this scratch memory, with its own allocations. The caller then owns it."""
        compiled, self._compiled = self._compiled, None
        if compiled is None:
            where = (self.layout.profile, scratch, stream)
            return new_context(self._device, self._loaded, *where, one_shape=True)
        compiled[0].use_scratch(scratch.address)
        return compiled

    def close(self) -> None:
        """Any number of times."""
        compiled, self._compiled = self._compiled, None
        if compiled is not None:
            compiled[0].close()
        if self._has_sample:
            self._has_sample = False
            self._device.allocator.give_back(self.sample, 0)


def fixed_outputs(loaded: Loaded, context: Context) -> Packing:
    """Those that need memory of their own."""
    specs, aliases = loaded.model.signature.outputs, loaded.model.signature.aliases
    shapes = {name: shape for name, shape in context.output_shapes().items() if name not in aliases}
    for name, shape in shapes.items():
        if -1 in shape:
            raise Uncapturable(f"the shape of output {name!r} depends on the data")
    return Packing((specs[name], shape) for name, shape in shapes.items())
