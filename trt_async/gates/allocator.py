"""An allocator owner's state, as a fold of its events."""

from collections.abc import Iterable
from types import SimpleNamespace

from msgspec.structs import asdict, replace

from trt_async.events import (
    Allocated,
    CallbackFailed,
    Event,
    Line,
    OwnerStepped,
    PagedIn,
    PagedOut,
    Refused,
    Released,
    State,
    Status,
)
from trt_async.gates.excerpt import excerpt
from trt_async.gates.lifecycle import state_after
from trt_async.gates.results import Record


class AllocatorState(Record, frozen=True):
    owner: int
    line: Line
    state: State = State.CREATED
    transitions: int = 0
    allocations: int = 0
    releases: int = 0
    failures: int = 0
    last_operation: str = "create"
    last_status: Status = Status.OK
    last_allocation: int = 0
    last_released: int = 0
    last_size: int = 0
    last_alignment: int = 0
    last_stream: int | None = None
    diagnostic: str = ""
    live_bytes: int = 0
    peak_bytes: int = 0
    live: tuple[Allocated, ...] = ()
    ledger_available: bool = True  # False in a snapshot, which has only the lifecycle.

    @property
    def attached(self) -> bool:
        return self.state is State.ATTACHED

    @property
    def has_live(self) -> bool:
        return bool(self.live)

    @property
    def succeeded(self) -> bool:
        return self.last_status is Status.OK and not self.failures

    def __str__(self) -> str:
        return (
            f"line={self.line} owner={self.owner} transitions={self.transitions} "
            f"allocations={self.allocations} releases={self.releases} failures={self.failures} "
            f"live={len(self.live)} operation={self.last_operation} "
            f"diagnostic={self.diagnostic!r}"
        )


class Account:
    """The fold itself: an ``AllocatorState`` that can change."""

    def __init__(self, owner: int, line: Line) -> None:
        self.live: dict[int, Allocated] = {}
        self.paged_out: set[int] = set()
        self.now = SimpleNamespace(**asdict(AllocatorState(owner, line)))

    def apply(self, event: Event) -> None:
        now = self.now
        match event:
            case Allocated():
                now.allocations += 1
                now.last_allocation = event.allocation
                self.live[event.allocation] = event
                now.live_bytes += event.size
                now.peak_bytes = max(now.peak_bytes, now.live_bytes)
                self._asked(event)
                self._did("allocate", Status.OK)
            case Released():
                now.last_stream = event.stream
                if event.status is Status.OK and (block := self.live.pop(event.allocation, None)):
                    now.releases += 1
                    now.last_released = event.allocation
                    now.live_bytes -= 0 if block.allocation in self.paged_out else block.size
                    self.paged_out.discard(block.allocation)
                trouble = "" if event.status is Status.OK else "that memory is not live"
                self._did("deallocate", event.status, trouble)
            case PagedOut() if event.allocation not in self.paged_out:
                if block := self.live.get(event.allocation):
                    self.paged_out.add(event.allocation)
                    now.live_bytes -= block.size
            case PagedIn() if event.allocation in self.paged_out:
                self.paged_out.remove(event.allocation)
                now.live_bytes += self.live[event.allocation].size
                now.peak_bytes = max(now.peak_bytes, now.live_bytes)
            case Refused():
                self._asked(event)
                self._did("allocate", event.status, event.diagnostic)
            case OwnerStepped():
                if event.status is Status.OK:
                    now.state = state_after(event)
                    now.transitions += 1
                self._did(event.step, event.status, event.diagnostic)
            case CallbackFailed() if event.callback != "handler":  # That one is also Refused.
                self._did(event.callback, Status.RUNTIME_ERROR, event.diagnostic)

    def snapshot(self) -> AllocatorState:
        return replace(AllocatorState(**vars(self.now)), live=tuple(self.live.values()))

    def _asked(self, event: Allocated | Refused) -> None:
        self.now.last_size, self.now.last_alignment = event.size, event.alignment
        self.now.last_stream = event.stream

    def _did(self, operation: str, status: Status, diagnostic: str = "") -> None:
        self.now.last_operation, self.now.last_status = str(operation), status
        if status is not Status.OK:
            self.now.failures += 1
            self.now.diagnostic = diagnostic


def allocator_state(events: Iterable[Event], owner: int) -> AllocatorState:
    """The state of an allocator owner after ``events``, which may be any prefix of a run."""
    own = excerpt(events, owner, "ledger")
    account = Account(owner, own.line)
    for event in own.events:
        account.apply(event)
    return account.snapshot()
