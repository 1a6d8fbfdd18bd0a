"""Makes a draft into a graph with its copies, on a lane's memory."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from trt_async.backends.base import Context, Graph, Stream
from trt_async.errors import InferenceError, Uncapturable
from trt_async.execution.carrier import Carrier
from trt_async.execution.contexts import Loaded, Replay, Result, bind
from trt_async.execution.device import Device
from trt_async.execution.draft import Draft, fixed_outputs
from trt_async.execution.streams import Allocations, RecordedStream
from trt_async.execution.timing import WORTH_TIMING, WORTH_TRYING, GraphTimer
from trt_async.execution.transfers import Transfers, copy_out
from trt_async.owners.scope import Scope

#: Bytes that a caller may copy itself, in half a millisecond. To hand a job to a worker and back
#: takes about as long, because the worker has to win the GIL after each call that it makes.
CALLER_COPIES = 3 << 20


def capture(
    device: Device,
    loaded: Loaded,
    stream: RecordedStream,
    transfers: Transfers,
    carrier: Carrier | None,
    draft: Draft,
    context: Context,
    uses: Allocations,
    scratch: int,
) -> tuple[Replay, float]:
    """The graph, and how many seconds it takes. The buffers that it uses never move again."""
    layout, sample, size_in = draft.layout, draft.sample, draft.layout.inputs.size
    device_in = transfers.device_in.reserve(size_in, bake=True)
    if size_in:
        raw = stream.submit("copy", (sample.id, device_in.id), (device_in.id,))
        raw.copy(device_in.address, sample.address, size_in)
        stream.synchronize()
    route = carrier.route(layout, bake=True) if carrier and layout.state else None
    if carrier and route:
        carrier.begin_trial(stream, route)
        stream.synchronize()
    results = bind(context, loaded, layout, device_in, route.batch if route else None)
    writes: Allocations = (scratch, *{result.allocation for result in results.values()})
    outputs = fixed_outputs(loaded, context)
    device_out = transfers.device_out.reserve(outputs.size, bake=True)
    addresses = outputs.addresses(device_out.address)
    context.bind_outputs(addresses)
    results |= {s.name: Result(s.shape, device_out.id, addresses[s.name]) for s in outputs.slots}

    uses = (*uses, device_in.id, device_out.id)
    writes += (device_out.id,)
    if route:
        route.end_at(results)
        uses, writes = uses + route.allocations, tuple({*writes, *route.allocations})
        route.gather(stream.submit("copy", route.allocations, route.allocations))
    context.enqueue(stream.submit("enqueue", uses, writes))  # What TensorRT defers, it does now.
    stream.synchronize()

    # Pin everything now, and not under a request.
    wanted, host_in = transfers.packing(layout.host_outputs, results), None
    host_out = transfers.host_out.reserve(wanted.size, bake=True)
    if layout.large:
        transfers.stager.prepare(size_in)
    elif not layout.device_inputs:
        host_in = transfers.host_in.reserve(size_in, bake=True)
        stream.submit("copy", (sample.id,), ()).copy_out(sample.address, host_in, 0, size_in)
        stream.synchronize()
        writes += (device_in.id,)

    def is_slow(timer: GraphTimer) -> bool:
        """This also loads the timer's kernel, which cannot be done during a capture."""
        if carrier and route:
            carrier.begin_trial(stream, route)
            route.gather(stream.submit("copy", route.allocations, route.allocations))
        raw = stream.submit("enqueue", uses, writes)
        timer.start(raw)
        context.enqueue(raw)
        timer.stop(raw)
        stream.synchronize()
        return timer.seconds >= WORTH_TIMING

    timer = None
    touched = size_in + outputs.size + loaded.model.scratch_size
    copies_little = layout.host_bytes + wanted.size <= CALLER_COPIES
    known_quick = copies_little and 0 < layout.seconds < WORTH_TIMING
    if not known_quick and touched + device.allocator.bytes_in(loaded.weights) >= WORTH_TRYING:
        timer = GraphTimer(transfers.clock.reserve(GraphTimer.SIZE, bake=True))
        slow = is_slow(timer)
        # Other work can only make it look slower, so one quick run settles it.
        if copies_little and not (slow and is_slow(timer)):
            timer = None

    def submit(raw: Stream) -> None:
        if host_in is not None:
            raw.copy_in(device_in.address, host_in, 0, size_in)
        if route:
            route.gather(raw)
        if timer:
            timer.start(raw)
        context.enqueue(raw)
        if timer:
            timer.stop(raw)
        if route:
            route.scatter(raw)
        copy_out(raw, results, wanted, host_out)

    with ExitStack() as unless_kept:
        with context.turn, Scope(loaded.engine, "capture"):
            graph = _record(device, submit)
            unless_kept.callback(graph.close)
        seconds = math.inf
        for _ in range(4 if route else 2):  # The first uploads it. Rivals need a steadier figure.
            started = time.perf_counter()
            stream.replay(graph, uses, writes)
            stream.synchronize()
            seconds = min(seconds, (seen := time.perf_counter()) - started)
        if timer and layout.large:  # Its copies include one that is outside the graph.
            staged = transfers.stager.buffer.reserve(size_in)
            stream.submit("copy", (sample.id,), ()).copy_out(sample.address, staged, 0, size_in)
            stream.synchronize()
            started = time.perf_counter()
            raw = stream.submit("copy", (device_in.id,), (device_in.id,))
            raw.copy_in(device_in.address, staged, 0, size_in)
            stream.replay(graph, uses, writes)
            stream.synchronize()
            seen = time.perf_counter()
        if timer:
            timer.read(started, seen)
        unless_kept.pop_all()

    kept = transfers.packing(layout.device_outputs, results).size
    small = layout.host_bytes + wanted.size + kept <= CALLER_COPIES
    views_in = layout.inputs.views(host_in.array) if host_in else None
    views_out = wanted.views(host_out.array)
    refund = device.charge(loaded.model.context_cost)
    fixed = (uses, writes, device_in, results, views_in, views_out)
    return Replay(context, graph, *fixed, small, refund, route, timer), seconds


def _record(device: Device, submit: Callable[[Stream], None]) -> Graph:
    """The same work has just run, so what fails twice here is the capture itself."""
    with suppress(InferenceError):  # Another thread can spoil one.
        return device.backend.capture(submit)
    try:
        return device.backend.capture(submit)
    except InferenceError as error:
        raise Uncapturable(f"CUDA cannot capture this model: {error}") from error
