"""The states of requests, lanes and engines, and every move between them.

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
    STAGE = auto()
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
    FINISH = auto()


class _Table(dict[tuple[S, Move], S]):
    def __missing__(self, key: tuple[S, Move]) -> NoReturn:
        state, move = key
        raise IllegalMove(f"{type(state).__name__} {state} has no move {move}")


class RequestState(StrEnum):
    NEW = auto()
    QUEUED = auto()  # None of its rows has had a lane.
    STAGED = auto()  # Some rows are copied in, behind another batch. It can still expire.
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
        (RequestState.QUEUED, Move.STAGE): RequestState.STAGED,
        (RequestState.STAGED, Move.STAGE): RequestState.STAGED,
        (RequestState.STAGED, Move.RUN): RequestState.STARTED,
        (RequestState.STAGED, Move.EXPIRE): RequestState.EXPIRED,
        (RequestState.STAGED, Move.CANCEL): RequestState.CANCELLED,
        (RequestState.STAGED, Move.FAIL): RequestState.FAILED,
        (RequestState.STARTED, Move.STAGE): RequestState.STARTED,
        (RequestState.STARTED, Move.RUN): RequestState.STARTED,
        (RequestState.STARTED, Move.ANSWER): RequestState.ANSWERED,
        (RequestState.STARTED, Move.CANCEL): RequestState.CANCELLED,
        (RequestState.STARTED, Move.FAIL): RequestState.FAILED,
    }
)


class LaneState(StrEnum):
    OPENING = auto()
    IDLE = auto()
    RUNNING = auto()  # It runs a batch.
    MAINTAINING = auto()  # It runs a capture, a warm-up or an eviction.
    CLOSING = auto()
    CLOSED = auto()


LANE = _Table[LaneState](
    {
        (LaneState.OPENING, Move.RELEASE): LaneState.IDLE,
        (LaneState.OPENING, Move.FINISH): LaneState.CLOSED,
        (LaneState.IDLE, Move.RUN): LaneState.RUNNING,
        (LaneState.IDLE, Move.MAINTAIN): LaneState.MAINTAINING,
        (LaneState.IDLE, Move.CLOSE): LaneState.CLOSING,
        (LaneState.RUNNING, Move.RELEASE): LaneState.IDLE,
        (LaneState.MAINTAINING, Move.RELEASE): LaneState.IDLE,
        (LaneState.CLOSING, Move.FINISH): LaneState.CLOSED,
    }
)


class EngineState(StrEnum):
    SERVING = auto()
    DRAINING = auto()  # It refuses new requests, and finishes those that it has accepted.
    FAILED = auto()  # The GPU has failed, and nobody has asked to close the engine yet.
    CLOSING = auto()  # It starts nothing more, and is being torn down.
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

# To look up a member of an enum is slow, and every request needs these.
NEW, QUEUED, STARTED = RequestState.NEW, RequestState.QUEUED, RequestState.STARTED
ACCEPT, RUN, ANSWER, RELEASE = Move.ACCEPT, Move.RUN, Move.ANSWER, Move.RELEASE
STAGED, SERVING = RequestState.STAGED, EngineState.SERVING
