"""Makes a draft into a graph that gathers its rows, runs the model and scatters the results."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from trt_async.backends.base import Context, Graph, Stream
from trt_async.backends.moves import Move
from trt_async.errors import InferenceError, OutOfMemory, Uncapturable
from trt_async.execution.contexts import Loaded
from trt_async.execution.device import Device
from trt_async.execution.state import StateRoute
from trt_async.execution.streams import Allocations, RecordedStream
from trt_async.execution.table import Table
from trt_async.execution.transfers import Transfers
from trt_async.owners.allocator import Block
from trt_async.owners.scope import Scope, current_scope


@dataclass(slots=True, eq=False)
class Replay:
    """A graph, on a context of its own. The buffers that it uses never move."""

    context: Context
    graph: Graph
    uses: Allocations
    writes: Allocations
    inputs: Block
    transfers: Transfers
    state: StateRoute | None
    refund: Callable[[], object]  # Takes its context off the memory limit.

    def close(self) -> None:
        self.graph.close()
        self.context.close()
        self.refund()


def capture(
    device: Device,
    loaded: Loaded,
    stream: RecordedStream,
    context: Context,
    table: Table,
    state: Sequence[Move],
    accesses: tuple[Allocations, Allocations],
) -> tuple[Graph, float]:
    """The graph, and how many seconds it takes. The batch must hold inputs that the model takes."""

    def submit(raw: Stream) -> None:
        table.gather(raw)
        context.enqueue(raw)
        table.scatter(raw, state)

    table.clear()
    submit(stream.submit("enqueue", *accesses))  # Whatever is loaded on first use is loaded now.
    stream.synchronize()
    with ExitStack() as unless_kept:
        with context.turn, Scope(loaded.engine, "capture"):
            graph = _record(device, submit)
            unless_kept.callback(graph.close)
        seconds = math.inf
        for _ in range(4 if state else 2):  # The first uploads it. Steps need a steadier figure.
            started = time.perf_counter()
            stream.submit("replay", *accesses).launch(graph)
            stream.synchronize()
            began, *_, ended = table.read_clock()
            seconds = min(seconds, (ended - began) / 1e9 or time.perf_counter() - started)
        unless_kept.pop_all()
    return graph, seconds


def _record(device: Device, submit: Callable[[Stream], None]) -> Graph:
    """The same work has just run, so what fails twice here is the capture itself."""
    with suppress(InferenceError):  # Another thread can spoil one.
        return _attempt(device, submit)
    try:
        return _attempt(device, submit)
    except InferenceError as error:
        raise Uncapturable(f"CUDA cannot capture this model: {error}") from error


def _attempt(device: Device, submit: Callable[[Stream], None]) -> Graph:
    scope = current_scope()
    scope.refusal = ""
    try:
        return device.backend.capture(submit)
    except OutOfMemory as error:
        if scope.refusal:  # The allocator refuses everything during a capture, whatever is free.
            raise InferenceError("it allocates memory during an enqueue") from error
        raise
