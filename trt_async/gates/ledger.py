"""The allocator ledger safety gate."""

from collections import OrderedDict
from collections.abc import Iterable

from msgspec.structs import replace

from trt_async.events import (
    SLOT_ORIGIN,
    Allocated,
    CallbackFailed,
    DeviceFailed,
    Dropped,
    EngineClosed,
    EngineOpened,
    Held,
    Inferred,
    Leased,
    LeaseEnded,
    Marked,
    OwnerCreated,
    OwnerStepped,
    PagedIn,
    PagedOut,
    Pinned,
    Refused,
    Released,
    Returned,
    RunEnded,
    SlotCleared,
    State,
    Status,
    Step,
    Stepped,
    Submitted,
    Synchronized,
    Unpinned,
    Waited,
)
from trt_async.gates.accesses import Accesses
from trt_async.gates.allocator import Account
from trt_async.gates.lifecycle import GATE_OF, Lifecycle
from trt_async.gates.order import Order
from trt_async.gates.pool import Pool
from trt_async.gates.results import NOWHERE, Result, format_bytes
from trt_async.gates.run import Handlers, Run
from trt_async.gates.slots import Slots

REMEMBERED_RELEASES = 1024  # Further back, a double release reads as an unknown one.

_Counted = Allocated | Refused | Released | PagedOut | PagedIn | OwnerStepped | CallbackFailed


class Ledger:
    def __init__(self, run: Run, lifecycle: Lifecycle) -> None:
        self._run = run
        self._lifecycle = lifecycle
        self._order = Order()
        self._accesses = Accesses(self._order)
        self._slots = Slots(run)
        self._foreign: set[int] = set()  # What producers wrote, for requests that have not ended.
        self._accounts: dict[int, Account] = {}
        self._limits: dict[int, int] = {}
        self.live: dict[int, Allocated] = {}
        self._gone: OrderedDict[int, Allocated] = OrderedDict()  # The latest to be released.
        self.held: set[int] = set()
        self.leaked: set[int] = set()
        self._ready: set[int] = set()  # Live, and known to be usable on any stream.
        #: For weights that no work may read, the latest move. A copy has not filled them since.
        self._paged: dict[int, PagedOut | PagedIn] = {}
        self._saved: set[int] = set()  # TensorRT's, and copied from since its last enqueue.
        self._has_paged = False
        self._pool = Pool(run, self._accesses, self._ready, self._unfinished)
        self._engines: set[int] = set()  # Those that are open.
        self._used = False
        self._called = False
        self._device_failed = False
        self._written = False

    def handlers(self) -> Handlers:
        return {
            OwnerCreated: self._created,
            OwnerStepped: self._stepped,
            CallbackFailed: self._count,
            Allocated: self._allocated,
            Refused: self._refused,
            Released: self._released,
            Held: self._handed_over,
            Returned: self._returned,
            PagedOut: self._paged_out,
            PagedIn: self._paged_in,
            SlotCleared: self._slots.cleared,
            Stepped: self._slots.stepped,
            Pinned: self._pool.pinned,
            Unpinned: self._pool.unpinned,
            Leased: self._pool.leased,
            LeaseEnded: self._pool.lease_ended,
            Submitted: self._submitted,
            Synchronized: self._order.synchronized,
            Marked: self._order.marked,
            Waited: self._order.waited,
            Inferred: self._inferred,
            Dropped: lambda event: self._forget_inputs(event.request),
            EngineOpened: lambda event: self._engines.add(event.engine),
            EngineClosed: self._engine_closed,
            RunEnded: self._ended,
            DeviceFailed: self._failed,
        }

    def result(self) -> Result:
        run = self._run
        kept = self.live.keys() - self.leaked if run.watched and run.ended else self.held
        notes = []
        if kept:
            notes.append(f"held by the program: {self._size(kept)} in {len(kept):,} allocations")
        if slots := (self.live.keys() & self._slots.owned) - self.leaked:
            notes.append(f"held by open sequences: {self._size(slots)} in {len(slots):,} slots")
        notes += self._pool.notes()
        unseen = ["release-order", "use-order", "device"] if run.watched else []
        if not self._written:
            unseen.append("race")
        if not self._has_paged:
            unseen.append("paging")
        if not self._slots.seen:
            unseen.append("slot")
        if not self._pool.seen:
            unseen += ["lease", "lease-order"]
        elif not self._used:
            unseen += ["double-release", "unknown-release", "alignment", "use-order"]
        if run.watched and not self.leaked and not self._any_released():
            unseen.append("leak")
        return run.conclude(
            "ledger",
            used=self._used or self._pool.seen,
            called=self._called,
            unseen=unseen if self._limits else [*unseen, "limit"],
            notes=notes,
            states=[account.snapshot() for account in self._accounts.values()],
        )

    def after_checkpoint(self) -> None:
        """Only the memory that its findings cite has leaked. Weights that it carries need never
        have been on the GPU together, and it does not say which the host has a copy of."""
        self._saved.update(self.live)
        for account in self._accounts.values():
            account.now.peak_bytes = account.now.live_bytes
        cited = {seq for it in self._run.findings if it.check == "leak" for seq in it.events}
        self.leaked.clear()
        self.leaked.update(block.allocation for block in self.live.values() if block.seq in cited)

    def _size(self, allocations: Iterable[int]) -> str:
        return format_bytes(sum(self.live[allocation].size for allocation in allocations))

    def _any_released(self) -> bool:
        return any(account.now.state is State.RELEASED for account in self._accounts.values())

    def _find(
        self,
        check: str,
        message: str,
        *events: int,
        of: Allocated | None = None,
        absence: bool = True,
    ) -> None:
        place = self._run.names.place_of(of) if of else NOWHERE
        self._run.find("ledger", check, message, *events, absence=absence, place=place)

    def _count(self, event: _Counted) -> None:
        if account := self._accounts.get(event.owner):
            account.apply(event)

    def _created(self, event: OwnerCreated) -> None:
        if GATE_OF[event.interface] == "ledger":
            self._accounts[event.owner] = Account(event.owner, event.line)
            if event.limit is not None:
                self._limits[event.owner] = event.limit

    def _stepped(self, event: OwnerStepped) -> None:
        self._count(event)
        account = self._accounts.get(event.owner)
        if account and event.step is Step.RELEASE and event.status is Status.OK:
            self._find_leaks(account.live.values(), f"owner {event.owner} was released", event.seq)

    def _refused(self, event: Allocated | Refused) -> None:
        self._used = True
        self._called |= event.callback
        self._lifecycle.called(event, count=event.callback)
        self._count(event)

    def _allocated(self, event: Allocated) -> None:
        self._refused(event)  # Whatever the answer, it was asked.
        self.live[event.allocation] = event
        if not event.aligned:
            wrong = f"{self._describe(event)} is not aligned to {event.alignment}"
            self._find("alignment", wrong, event.seq, of=event, absence=False)
        self._check_limit(event)

    def _paged_out(self, event: PagedOut) -> None:
        if not (block := self._moved(event)):
            return
        if work := next(filter(self._unfinished, self._accesses.users(block.allocation)), None):
            early = f"{self._describe(block)} was paged out under the {work.kind}"
            self._find("paging", f"{early} on stream {work.stream}", work.seq, event.seq, of=block)
        if block.allocation not in self._saved:
            lost = f"{self._describe(block)} was paged out with no copy of it as it is now"
            self._find("paging", lost, event.seq, of=block)
        self._ready.discard(block.allocation)
        self._accesses.forget(block.allocation)

    def _paged_in(self, event: PagedIn) -> None:
        if self._moved(event):
            self._check_limit(event)

    def _moved(self, event: PagedOut | PagedIn) -> Allocated | None:
        self._has_paged, block = True, self.live.get(event.allocation)
        was_out = isinstance(self._paged.get(event.allocation), PagedOut)
        if block is None or was_out == isinstance(event, PagedOut):
            state = "not live" if block is None else "out already" if was_out else "not out"
            self._find(
                "paging", f"allocation {event.allocation} was paged, but was {state}", event.seq
            )
            return None
        self._count(event)
        self._paged[event.allocation] = event
        return block

    def _check_limit(self, event: Allocated | PagedIn) -> None:
        limit = self._limits.get(event.owner)
        if limit is not None and (live := self._accounts[event.owner].now.live_bytes) > limit:
            self._find(
                "limit",
                f"{live:,} bytes are live, past the limit of {limit:,}",
                event.seq,
                of=self.live[event.allocation],
            )

    def _handed_over(self, event: Held) -> None:
        # A slot stays its engine's to release, so it can leak.
        if (block := self.live.get(event.allocation)) and block.origin != SLOT_ORIGIN:
            self.held.add(event.allocation)

    def _returned(self, event: Returned) -> None:
        self.held.discard(event.allocation)
        self._slots.forget(event.allocation)

    def _released(self, event: Released) -> None:
        self._used = True
        allocation = event.allocation
        if allocation not in self.held:
            self._lifecycle.called(event, count=False, also=State.DETACHED)
        self._count(event)
        if event.status is Status.OK:
            self._slots.forget(allocation)
            if event.stream is None:
                self._order.device_synchronized(event.seq)
        if event.status is Status.INVALID_STATE:
            gone = self._gone.get(allocation)
            twice = (
                f"{self._describe(gone) if gone else f'allocation {allocation}'} was released twice"
            )
            self._find("double-release", twice, event.seq, of=gone, absence=False)
        elif event.status is not Status.OK or allocation not in self.live:
            unknown = f"owner {event.owner} was asked to release memory that it had not given"
            self._find("unknown-release", unknown, event.seq)
        else:
            block = self._gone[allocation] = self.live.pop(allocation)
            if len(self._gone) > REMEMBERED_RELEASES:
                self._gone.popitem(last=False)
            self._ready.discard(allocation)
            self._paged.pop(allocation, None)
            self._saved.discard(allocation)
            self.held.discard(allocation)
            if event.stream is not None and not self._run.watched and not self._device_failed:
                self._check_release(block, event.stream, event.seq)
            self._accesses.forget(allocation)

    def _check_release(self, block: Allocated, stream: int, seq: int) -> None:
        users = [(work.stream, work.seq) for work in self._accesses.users(block.allocation)]
        for other, then in [*users, (block.stream, block.seq)]:
            if not self._order.precedes(other, then, stream):
                what = "its allocation" if then == block.seq else "work that uses it"
                self._find(
                    "release-order",
                    f"{self._describe(block)} was released on stream {stream}, "
                    f"which does not wait for {what} on stream {other}",
                    then,
                    seq,
                    of=block,
                )
                return

    def _submitted(self, work: Submitted) -> None:
        if work.writes:
            self._written = True
        if work.kind == "copy":
            for used in work.uses:
                if (source := self.live.get(used)) and source.callback and used not in work.writes:
                    self._saved.add(used)
        elif self._saved and work.kind == "enqueue":
            self._saved.difference_update(work.uses)
        for allocation, earlier in self._accesses.add(work):
            if not self._device_failed:
                race, block = self._race(allocation, earlier, work), self.live.get(allocation)
                self._find("race", race, earlier.seq, work.seq, of=block)
        if not self._ready.issuperset(work.uses):
            for allocation in work.uses:
                if allocation not in self._ready:
                    self._check_use(allocation, work)

    def _unfinished(self, work: Submitted) -> bool:
        """After a fault of the device, no work is running and no wait can succeed."""
        return not (self._order.finished(work.stream, work.seq) or self._device_failed)

    def _race(self, allocation: int, earlier: Submitted, later: Submitted) -> str:
        if block := self.live.get(allocation):
            memory = self._describe(block)
        elif allocation < 0:
            memory = f"a device input of request {-allocation}"
        else:
            memory = self._pool.describe(allocation)
        does, did = ("writes" if allocation in w.writes else "reads" for w in (later, earlier))
        return (
            f"the {later.kind} on stream {later.stream} {does} {memory}, but does not wait for "
            f"the {earlier.kind} on stream {earlier.stream} that {did} it"
        )

    def _inferred(self, event: Inferred) -> None:
        if self._device_failed and event.status is not Status.OK:
            self._place_fault(event)
        if self._foreign:
            for request in (*event.requests, *event.others):
                self._forget_inputs(request)

    def _place_fault(self, event: Inferred) -> None:
        """The first execution to fail is the one that met it, though it need not be the cause."""
        findings, first = self._run.findings, (*event.requests, *event.others, 0)[0]
        for index, it in enumerate(findings):
            if it.check == "device" and not it.engine:
                findings[index] = replace(it, engine=self._run.names[event.engine], request=first)

    def _forget_inputs(self, request: int) -> None:
        self._foreign.discard(-request)
        self._accesses.forget(-request)

    def _check_use(self, allocation: int, work: Submitted) -> None:
        block = self.live.get(allocation)
        if allocation < 0:
            self._foreign.add(allocation)
        elif allocation in self._pool.blocks:
            self._pool.used_with_no_owner(allocation, work)
        elif block is None:
            kind = "allocation or block" if self._pool.seen else "allocation"
            late = f"work on stream {work.stream} uses {kind} {allocation}, which is not live"
            self._find("release-order", late, work.seq, of=self._gone.get(allocation))
            self._accesses.forget(allocation)
        elif move := self._paged.get(allocation):
            is_in = isinstance(move, PagedIn)
            if is_in and work.kind == "copy" and allocation in work.writes:
                del self._paged[allocation]
            else:
                state = "has not been copied back" if is_in else "is paged out"
                what = f"the {work.kind} on stream {work.stream} uses {self._describe(block)}"
                self._find("paging", f"{what}, which {state}", move.seq, work.seq, of=block)
        elif self._order.finished(block.stream, block.seq):
            self._ready.add(allocation)
        elif not self._order.precedes(block.stream, block.seq, work.stream):
            self._find(
                "use-order",
                f"{self._describe(block)} is used on stream {work.stream}, "
                f"which does not wait for its allocation on stream {block.stream}",
                block.seq,
                work.seq,
                of=block,
            )

    def _engine_closed(self, event: EngineClosed) -> None:
        self._engines.discard(event.engine)
        own = (it for it in self.live.values() if it.engine == event.engine and not it.shared)
        self._find_leaks(own, "its engine closed", event.seq)
        if not self._engines:
            shared = (block for block in self.live.values() if block.shared)
            self._find_leaks(shared, "the last engine closed", event.seq)

    def _ended(self, event: RunEnded) -> None:
        if not self._run.watched:
            self._find_leaks(self.live.values(), "the run ended", event.seq)
        self._pool.ended(event)

    def _find_leaks(self, blocks: Iterable[Allocated], when: str, seq: int) -> None:
        for block in sorted(blocks, key=lambda block: -block.size):
            if block.allocation not in self.held and block.allocation not in self.leaked:
                self.leaked.add(block.allocation)
                self._find(
                    "leak",
                    f"{self._describe(block)} was live when {when}",
                    block.seq,
                    seq,
                    of=block,
                )

    def _failed(self, event: DeviceFailed) -> None:
        self._device_failed = True
        self._find("device", event.diagnostic, event.seq, absence=False)

    def _describe(self, block: Allocated) -> str:
        return f"allocation {block.allocation} ({self._run.names.place_of(block)})"
