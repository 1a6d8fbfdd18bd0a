"""A batch on its way through a lane, and the errors that come out of one."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct, field

from trt_async.backends.writes import Write
from trt_async.errors import Error, InferenceError
from trt_async.execution.streams import RecordedStream
from trt_async.execution.table import Port
from trt_async.owners.journal import describe
from trt_async.tensors.call import Call, CallPart
from trt_async.tensors.layout import Layout

#: Bytes that a thread may copy for a job, if it is not a worker. Under load, to hand the job to a
#: worker and back takes as long as that does, because each step has to win the GIL.
ALLOWANCE = 4 << 20
#: A batch starts sooner if the thread in hand copies its rows. But a lone caller has more time for
#: that than a loop with other requests, and a loop whose batches are full has the least.
AT_ONCE_IF_LONE, AT_ONCE, AT_ONCE_IF_FULL = 2 * ALLOWANCE, ALLOWANCE, 1 << 20

#: For the copy engines: the address in the batch, the other one as the GPU has it, that again as
#: the host has it or else 0, and the size.
Copy = tuple[int, int, int, int]


class Spent(Struct, gc=False):
    """Seconds, as far as they can be told."""

    compile: float = 0.0
    memory: float = 0.0
    copy: float = 0.0
    gpu: float = 0.0


class Job(Struct, eq=False, gc=False):
    """One thread works on it at a time. The scheduler's state for its batch says which."""

    layout: Layout
    parts: Sequence[CallPart]
    stream: RecordedStream
    replayed: bool = False  # It has a graph.
    started: float = 0.0  # When it got its lane.
    at_once: int = AT_ONCE_IF_FULL  # Inputs of more bytes than this are copied in the background.
    heavy: bool = False  # On the GPU, it takes its turn among others that are.
    spent: Spent = field(default_factory=Spent)

    addressed: bool = False  # Its table is written.
    copying: list[Write] = []  # The copies of its pageable rows that have not been seen to end.

    # What its rows add to the work that the lane always does.
    uses: set[int] = set()
    writes: set[int] = set()
    copies_in: list[Copy] = []
    copies_out: list[Copy] = []
    parts_out: list[tuple[Port, CallPart, int]] = []  # With their offsets in the port.
    kept: dict[tuple[Call, str], Any] = {}  # The arrays that the GPU writes in place.
    slow_to_collect: bool = False  # Only a worker should copy its outputs.

    error: Error | None = None  # What a caller met, for the worker to clear up after.
    end_range: Callable[[], None] | None = None  # Ends its NVTX range.

    # When its copying and its launch began, and when it had been launched and was seen to end.
    began: float = 0.0
    launching: float = 0.0
    launched: float = 0.0
    seen: float = 0.0
    seconds: float = 0.0  # On the GPU.
    waited: float = 0.0  # There, for its turn.
    unmeasured: bool = False  # When it began, its layout had no usual time.
    compiling: bool = False  # It is in a call that waits for kernels.

    # For a batch of steps.
    steps: int = 1  # The launches of its graph.
    slots: tuple[int, ...] = ()  # The allocations that hold their state, until they take effect.
    final: bool = False  # They may have taken effect.

    def is_copying(self) -> bool:
        return not all(write.is_done() for write in self.copying)

    def finish_copying(self) -> None:
        """This waits, unless ``is_copying`` has said that there is no need."""
        for write in self.copying:
            write.wait()
        failed, self.copying = any(write.failed for write in self.copying), []
        if failed:
            raise InferenceError("an input could not be read. Has its memory been unmapped?")


def as_error(exception: BaseException) -> Error:
    """An error for the caller. Its traceback says where it arose, but keeps no tensor alive."""
    chain = [exception]
    for link in chain:
        traceback.clear_frames(link.__traceback__)
        if link.__cause__ and link.__cause__ not in chain:
            chain.append(link.__cause__)
    if isinstance(exception, Error):
        return exception
    error = InferenceError(f"unexpected {describe(exception)}")
    error.__cause__ = exception
    return error


def drop_tracebacks(error: BaseException | None) -> None:
    """For an error that may never be raised. Its frames lead back to the call that holds it, and
    the collector does not look inside a call."""
    seen = []
    while error is not None and error not in seen:
        seen.append(error)
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
