"""The states of requests, jobs, lanes, engines and weights, and every move between them.

A move is made by looking it up, as in ``lane.state = LANE[lane.state, Move.RUN]``. A move that has
no entry is a bug, and raises ``IllegalMove``.
"""

from enum import StrEnum, auto
from typing import NoReturn, TypeVar

S = TypeVar("S")


class IllegalMove(RuntimeError):
    """The scheduler was asked for something that its present state rules out."""


class Move(StrEnum):
    ACCEPT = auto()
    AUDIT = auto()
    AWAIT_COPIES = auto()
    HAND_OVER = auto()
    LAUNCH = auto()
    CLAIM = auto()
    RUN = auto()
    ANSWER = auto()
    FAIL = auto()
    CANCEL = auto()
    EXPIRE = auto()
    REFUSE = auto()
    MAINTAIN = auto()
    RELEASE = auto()
    DRAIN = auto()
    CLOSE = auto()
    PAGE_OUT = auto()
    PAGE_IN = auto()
    FINISH = auto()


class _Table(dict[tuple[S, Move], S]):
    def __missing__(self, key: tuple[S, Move]) -> NoReturn:
        state, move = key
        raise IllegalMove(f"{type(state).__name__} {state} has no move {move}")


class RequestState(StrEnum):
    NEW = auto()
    QUEUED = auto()  # None of its rows has run, or has a lane.
    STARTED = auto()  # Some rows have run. Others may wait, if it is split or has to run again.
    ANSWERED = auto()
    FAILED = auto()
    CANCELLED = auto()
    EXPIRED = auto()
    REFUSED = auto()


REQUEST = _Table[RequestState](
    {
        (RequestState.NEW, Move.ACCEPT): RequestState.QUEUED,
        (RequestState.NEW, Move.RUN): RequestState.STARTED,
        (RequestState.NEW, Move.REFUSE): RequestState.REFUSED,
        (RequestState.NEW, Move.FAIL): RequestState.FAILED,
        (RequestState.QUEUED, Move.RUN): RequestState.STARTED,
        (RequestState.QUEUED, Move.REFUSE): RequestState.REFUSED,
        (RequestState.QUEUED, Move.EXPIRE): RequestState.EXPIRED,
        (RequestState.QUEUED, Move.CANCEL): RequestState.CANCELLED,
        (RequestState.QUEUED, Move.FAIL): RequestState.FAILED,
        (RequestState.STARTED, Move.RUN): RequestState.STARTED,
        (RequestState.STARTED, Move.ACCEPT): RequestState.QUEUED,
        (RequestState.STARTED, Move.ANSWER): RequestState.ANSWERED,
        (RequestState.STARTED, Move.CANCEL): RequestState.CANCELLED,
        (RequestState.STARTED, Move.FAIL): RequestState.FAILED,
    }
)


class JobState(StrEnum):
    """Which thread may work on a batch that has a lane."""

    STARTING = auto()  # The thread that heard of it tries to launch it.
    AUDITING = auto()  # The lane's worker first runs its requests in other ways.
    COPYING = auto()  # The event loop waits for its rows to reach pinned memory.
    ON_WORKER = auto()  # The lane's worker does whatever has to wait.
    LAUNCHED = auto()  # It is the GPU's. Any thread that sees its end may claim it.
    CLAIMED = auto()  # That thread gives out its outputs.
    FINISHED = auto()


JOB = _Table[JobState](
    {
        (JobState.STARTING, Move.LAUNCH): JobState.LAUNCHED,
        (JobState.STARTING, Move.HAND_OVER): JobState.ON_WORKER,
        (JobState.STARTING, Move.AUDIT): JobState.AUDITING,
        (JobState.AUDITING, Move.RUN): JobState.STARTING,
        (JobState.AUDITING, Move.FINISH): JobState.FINISHED,
        (JobState.STARTING, Move.AWAIT_COPIES): JobState.COPYING,
        (JobState.COPYING, Move.RUN): JobState.STARTING,
        (JobState.COPYING, Move.HAND_OVER): JobState.ON_WORKER,
        (JobState.ON_WORKER, Move.LAUNCH): JobState.LAUNCHED,
        (JobState.ON_WORKER, Move.FINISH): JobState.FINISHED,
        (JobState.LAUNCHED, Move.CLAIM): JobState.CLAIMED,
        (JobState.CLAIMED, Move.FINISH): JobState.FINISHED,
    }
)


class LaneState(StrEnum):
    IDLE = auto()
    RUNNING = auto()  # It runs a batch.
    MAINTAINING = auto()  # It runs a task, such as a capture, a warm-up or an eviction.


LANE = _Table[LaneState](
    {
        (LaneState.IDLE, Move.RUN): LaneState.RUNNING,
        (LaneState.IDLE, Move.MAINTAIN): LaneState.MAINTAINING,
        (LaneState.RUNNING, Move.RELEASE): LaneState.IDLE,
        (LaneState.MAINTAINING, Move.RELEASE): LaneState.IDLE,
    }
)


class EngineState(StrEnum):
    SERVING = auto()
    DRAINING = auto()  # It refuses new requests, and finishes those that it has accepted.
    FAILED = auto()  # The GPU has failed, and nobody has asked to close the engine yet.
    CLOSING = auto()  # It starts nothing more, and is torn down once no batch of its is running.
    CLOSED = auto()


ENGINE = _Table[EngineState](
    {
        (EngineState.SERVING, Move.DRAIN): EngineState.DRAINING,
        (EngineState.SERVING, Move.FAIL): EngineState.FAILED,
        (EngineState.SERVING, Move.CLOSE): EngineState.CLOSING,
        (EngineState.DRAINING, Move.CLOSE): EngineState.CLOSING,
        (EngineState.FAILED, Move.CLOSE): EngineState.CLOSING,
        (EngineState.CLOSING, Move.FINISH): EngineState.CLOSED,
    }
)


class WeightsState(StrEnum):
    RESIDENT = auto()
    LEAVING = auto()  # The engine starts nothing more, and is paged out once its work has ended.
    PAGING_OUT = auto()
    PAGED_OUT = auto()
    PAGING_IN = auto()  # Memory is being mapped for them, which may be refused.
    COPYING = auto()  # They have their memory, and are on their way into it.


WEIGHTS = _Table[WeightsState](
    {
        (WeightsState.RESIDENT, Move.DRAIN): WeightsState.LEAVING,
        (WeightsState.LEAVING, Move.CANCEL): WeightsState.RESIDENT,
        (WeightsState.LEAVING, Move.PAGE_OUT): WeightsState.PAGING_OUT,
        (WeightsState.PAGING_OUT, Move.FINISH): WeightsState.PAGED_OUT,
        (WeightsState.PAGING_OUT, Move.FAIL): WeightsState.RESIDENT,
        (WeightsState.PAGED_OUT, Move.PAGE_IN): WeightsState.PAGING_IN,
        (WeightsState.PAGING_IN, Move.AWAIT_COPIES): WeightsState.COPYING,
        (WeightsState.PAGING_IN, Move.FAIL): WeightsState.PAGED_OUT,
        (WeightsState.COPYING, Move.FINISH): WeightsState.RESIDENT,
        (WeightsState.COPYING, Move.FAIL): WeightsState.PAGED_OUT,
    }
)

# To look up a member of an enum is slow, and every request needs these.
NEW, QUEUED, STARTED = RequestState.NEW, RequestState.QUEUED, RequestState.STARTED
ACCEPT, RUN, ANSWER, RELEASE = Move.ACCEPT, Move.RUN, Move.ANSWER, Move.RELEASE
LAUNCH, CLAIM, FINISH = Move.LAUNCH, Move.CLAIM, Move.FINISH
IDLE, LAUNCHED = LaneState.IDLE, JobState.LAUNCHED
SERVING, DRAINING, CLOSING = EngineState.SERVING, EngineState.DRAINING, EngineState.CLOSING
