"""The ledger's checks of the pinned pool: blocks of host memory that the GPU reads and writes.

A block is pinned, leased any number of times, and unpinned. It has one owner at a time, and work
names it only while it has one. A new owner may write to it at once, and the host waits for no
stream. So it is not enough that earlier work is ordered before later work: the host must have seen
it end. An owner may let go sooner than that, and may outlast the unpinning.

Nothing is kept of a lease that has ended, or of a block that has left the pool and has no owner.
After a finding, the event is taken as true, so the events that follow it can pass.
"""

from collections.abc import Callable

from trt_async.events import Leased, LeaseEnded, Pinned, RunEnded, Submitted, Unpinned
from trt_async.gates.accesses import Accesses
from trt_async.gates.results import format_bytes
from trt_async.gates.run import Run

_CALLERS = ("output", "array")  # The purposes for which the caller is a block's owner.


class Pool:
    """``usable`` is the ledger's set of the ids that work may name with no further check. A block
    is in it while it is both pinned and leased. ``unfinished`` says if work may be running."""

    def __init__(
        self,
        run: Run,
        accesses: Accesses,
        usable: set[int],
        unfinished: Callable[[Submitted], bool],
    ) -> None:
        self.seen = False
        self.blocks: dict[int, Pinned] = {}  # Those that are in the pool now.
        self._run = run
        self._accesses = accesses
        self._usable = usable
        self._unfinished = unfinished
        self._leases: dict[int, Leased] = {}
        self._outlasting: dict[int, int] = {}  # The size of each unpinned block that has an owner.

    def pinned(self, event: Pinned) -> None:
        self.seen = True
        self.blocks.update(dict.fromkeys(event.blocks, event))

    def leased(self, event: Leased) -> None:
        block = event.block
        if (earlier := self._leases.get(block)) is not None:
            twice = f"was leased for {event.purpose!r} while its lease for {earlier.purpose!r} held"
            self._find("lease", block, twice, earlier.seq, event.seq)
        self._leases[block] = event
        if block in self.blocks:
            self._usable.add(block)
            self._check_idle(block, event)
            if event.purpose == "shared":
                self._accesses.divided.add(block)
        else:
            self._find("lease", block, "was leased, but is not in the pool", event.seq)

    def lease_ended(self, event: LeaseEnded) -> None:
        block = event.block
        if self._leases.pop(block, None) is None:
            self._find("lease", block, "was returned, but has no owner", event.seq)
        elif block in self.blocks:
            self._usable.discard(block)
        self._outlasting.pop(block, None)

    def unpinned(self, event: Unpinned) -> None:
        for block in event.blocks:
            if block not in self.blocks:
                self._find("lease", block, "was unpinned, but is not in the pool", event.seq)
                continue
            self._check_idle(block, event)
            if lease := self._leases.get(block):
                self._outlasting[block] = self.blocks[block].size
                if lease.purpose == "lane":
                    leak = "was still a lane's when it was unpinned"
                    self._find("leak", block, leak, lease.seq, event.seq)
            self._usable.discard(block)
            self._accesses.forget(block)
            del self.blocks[block]

    def used_with_no_owner(self, block: int, work: Submitted) -> None:
        stale = f"has no owner, but the {work.kind} on stream {work.stream} uses it"
        self._find("lease", block, stale, work.seq)

    def ended(self, event: RunEnded) -> None:
        """Blocks that were pinned together are one leak."""
        left: dict[int, list[int]] = {}
        for block, pinned in self.blocks.items():
            left.setdefault(pinned.seq, []).append(block)
        for seq, (first, *rest) in left.items():
            others = f", with {len(rest):,} more like it" if rest else ""
            leak = f"was still pinned when the run ended{others}"
            self._find("leak", first, leak, seq, event.seq)

    def notes(self) -> list[str]:
        """What outlasts its unpinning is the program's too, since a traceback may hold inputs."""
        sizes = [
            self.blocks[block].size
            for block, lease in self._leases.items()
            if lease.purpose in _CALLERS and block in self.blocks
        ]
        sizes += [
            size
            for block, size in self._outlasting.items()
            if self._leases[block].purpose != "lane"
        ]
        held = f"{format_bytes(sum(sizes))} of host memory in {len(sizes):,} blocks of the pool"
        return [f"held by the program: {held}"] if sizes else []

    def _check_idle(self, block: int, event: Leased | Unpinned) -> None:
        """Work is remembered until it has been seen to end, since it endangers every owner."""
        for work in self._accesses.users(block):
            if self._unfinished(work):
                early = (
                    f"was {'leased' if isinstance(event, Leased) else 'unpinned'} before the "
                    f"{work.kind} on stream {work.stream} that uses it was seen to end"
                )
                self._find("lease-order", block, early, work.seq, event.seq)
                return
        self._accesses.forget(block)

    def _find(self, check: str, block: int, what: str, *events: int) -> None:
        """A lost pinning, lease, return or wait could explain any of these."""
        self.seen = True
        self._run.find("ledger", check, f"{self.describe(block)} {what}", *events, absence=True)

    def describe(self, block: int) -> str:
        pinned = self.blocks.get(block)
        return f"block {block} ({pinned.size:,} pinned bytes)" if pinned else f"block {block}"
