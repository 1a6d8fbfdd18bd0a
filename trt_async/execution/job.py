"""A batch on its way through a lane, and the errors that come out of one."""

import traceback
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from trt_async.errors import Error, InferenceError
from trt_async.execution.contexts import Replay
from trt_async.execution.streams import RecordedStream
from trt_async.owners.journal import describe
from trt_async.tensors.call import Call, CallPart
from trt_async.tensors.layout import Layout


class Spent(Struct, gc=False):
    """Seconds, as far as they can be told."""

    queue: float = 0.0
    compile: float = 0.0
    memory: float = 0.0
    copy: float = 0.0
    gpu: float = 0.0


class Job(Struct, eq=False, gc=False):
    layout: Layout
    parts: Sequence[CallPart]
    replay: Replay | None
    stream: RecordedStream

    batch: Any = None  # The scheduler's record of it.
    staged: Any = None  # Where its inputs are being put, if that began ahead of its turn.
    #: The call whose task or thread sees it to its end. With none, the lane's worker does.
    poller: Call | None = None
    launched: float = 0.0  # When.
    seconds: float = 0.0  # From then until the host saw the end.
    error: Error | None = None  # What a caller met, for the worker to clear up after.
    over: bool = False  # Its poller has seen it end.

    end_range: Any = None  # Ends its NVTX range.

    # When a replay's copying, upload and launch began, when it was last known not to be over, and
    # when its end was seen.
    began: float = 0.0
    uploading: float = 0.0
    launching: float = 0.0
    pending: float = 0.0
    seen: float = 0.0
    spent: Spent | None = None  # For a job of which there is more to tell than those times.
    unmeasured: bool = False  # When it began, its layout had no usual time.
    compiling: bool = False  # It is in a call that waits for kernels.

    # For a batch of steps.
    route: Any = None  # How their state is carried, until they have taken effect.
    slots: tuple[int, ...] = ()  # The allocations that hold it.
    final: bool = False  # They may have taken effect.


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
