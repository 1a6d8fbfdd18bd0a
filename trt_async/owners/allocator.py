"""The owner behind ``IGpuAsyncAllocator`` and ``IGpuAllocator``, and the ledger's source."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from time import perf_counter

from msgspec import Struct

from trt_async.errors import InvalidInput, OutOfMemory
from trt_async.events import (
    Allocated,
    Held,
    Interface,
    PagedIn,
    PagedOut,
    Refused,
    Released,
    Returned,
    State,
    Status,
    Synchronized,
)
from trt_async.gates.ledger import REMEMBERED_RELEASES
from trt_async.owners.base import Owner, callback
from trt_async.owners.journal import Journal, describe
from trt_async.owners.memory import Memory, VirtualMemory
from trt_async.owners.scope import Scope, current_scope

WORTH_PAGING = 1 << 20  # Bytes. The GPU maps memory in pages of twice this size.


def is_alignment(value: int) -> bool:
    return value > 0 and value & (value - 1) == 0


class AllocationRequest(Struct, frozen=True):
    """What a handler is asked. An alignment of 0 means any."""

    size: int
    alignment: int = 0
    reason: str = ""
    engine: int = 0
    phase: str = ""
    request: int = 0

    def __post_init__(self) -> None:
        if self.size < 0:
            raise InvalidInput(f"a size cannot be negative, got {self.size}")
        if self.alignment and not is_alignment(self.alignment):
            raise InvalidInput(f"an alignment is 0 or a power of two, got {self.alignment}")


#: Returns True to allow an allocation. It runs on TensorRT's thread, so it must not wait.
AllocationHandler = Callable[[AllocationRequest], bool]


@dataclass(frozen=True, slots=True)
class Block:
    """Device memory, and its name in the ledger."""

    id: int
    size: int
    address: int = field(repr=False)


class Waiting(threading.local):
    """How long this thread has waited for memory, in all."""

    seconds = 0.0

    @contextmanager
    def timing(self) -> Iterator[None]:
        started = perf_counter()
        try:
            yield
        finally:
            self.seconds += perf_counter() - started


class AllocatorOwner(Owner):
    """Serves allocations from ``memory``, within ``limit``, if ``handler`` agrees.

    With ``settle``, an allocation is waited for before it is returned, unless it is on the
    stream of the current ``Scope``. TensorRT allocates on streams of its own and destroys them
    before it returns, so this is the only moment at which they can be waited for.

    Weights come from ``virtual``, so that they can be paged out. Otherwise that says why not.
    """

    interface = Interface.GPU_ASYNC_ALLOCATOR

    def __init__(
        self,
        journal: Journal,
        memory: Memory,
        *,
        limit: int | None = None,
        handler: AllocationHandler | None = None,
        settle: bool = False,
        virtual: VirtualMemory | str = "",
    ) -> None:
        super().__init__(journal, limit=limit)
        self.memory = memory
        self.limit = limit
        self.handler = handler
        self.settle = settle
        self.live_bytes = 0  # It leaves out what is paged out.
        self.charged_bytes = 0
        self.waiting = Waiting()
        self._live: dict[int, Block] = {}
        self._virtual = None if isinstance(virtual, str) else virtual
        self._why_no_paging = virtual if isinstance(virtual, str) else ""
        self._weights: dict[int, int] = {}  # The engine of each block that is worth paging.
        self._paged_out: dict[int, int] = {}  # The size of each. Both of these are by address.
        self._released: OrderedDict[int, int] = OrderedDict()
        # Guards the two byte counts and nothing else. It is re-entrant because a collection
        # can start anywhere, destroy a context, and so call deallocate on this very thread.
        self._counting = threading.RLock()

    @callback(fallback=0)
    def allocate(self, size: int, alignment: int, stream: int | None = None) -> int:
        """TensorRT's allocation. The answer is 0 for a refusal, and for a size of 0."""
        block = self._obtain(current_scope(), size, alignment, stream) if size else None
        return block.address if block else 0

    @callback(fallback=False)
    def deallocate(self, address: int, stream: int | None = None) -> bool:
        """TensorRT's release, which no handler can veto. Null may be released."""
        return address == 0 or self._free(address, stream)

    def take(
        self,
        size: int,
        stream: int | None,
        purpose: str,
        alignment: int = 256,
        *,
        shared: bool = False,
    ) -> Block:
        """Allocate for the harness itself, or raise ``OutOfMemory``.

        Memory that is ``shared`` may be kept for as long as any engine is open.
        """
        scope = current_scope()
        block = self._obtain(scope, max(size, 1), alignment, stream, purpose, shared)
        if block is None:
            raise scope.out_of_memory(f"no memory for {purpose}")
        return block

    def give_back(self, block: Block, stream: int | None) -> None:
        self._free(block.address, stream)

    def hand_over(self, block: Block) -> None:
        """Record that the block is now the caller's, and so no leak."""
        self.journal.emit(Held(self.id, block.id))

    def take_back(self, block: Block) -> None:
        """Record that the caller has let go of the block, which is still allocated."""
        self.journal.emit(Returned(self.id, block.id))

    def still_live(self, allocations: Iterable[int]) -> tuple[int, ...]:
        live = {block.id for block in self._live.copy().values()}
        return tuple(allocation for allocation in allocations if allocation in live)

    def charge(self, size: int) -> None:
        """Count against the limit memory that the driver took. A negative size is a refund."""
        with self._counting:
            self.charged_bytes += size

    # Paging

    def pageable(self, allocations: Iterable[int]) -> list[Block]:
        blocks = [self._live.get(address) for address in self._weights.copy() if self._virtual]
        return [block for block in blocks if block and block.id in allocations]

    def page_out(self, block: Block) -> None:
        """Give up its memory, but not its address. No work may be using it."""
        assert self._virtual is not None
        engine = self._weights[block.address]
        self.journal.emit(PagedOut(self.id, block.id, block.size, engine))
        self._paged_out[block.address] = block.size
        self._virtual.unmap(block.address)
        self._uncount(block.size)

    def page_in(self, blocks: Sequence[Block]) -> None:
        """Put memory behind all of an engine's blocks again, or raise ``OutOfMemory``."""
        assert self._virtual is not None
        engine = self._weights[blocks[0].address]
        with ExitStack() as undo:
            self._count(size := sum(block.size for block in blocks))
            undo.callback(self._uncount, size)
            for block in blocks:
                self._virtual.map(block.address, crowded=self._has_other_weights(engine))
                undo.callback(self._virtual.unmap, block.address)
            undo.pop_all()
        for block in blocks:
            del self._paged_out[block.address]
            self.journal.emit(PagedIn(self.id, block.id, block.size, engine))

    @property
    def paged_out_bytes(self) -> int:
        return sum(self._paged_out.copy().values())

    def reclaimable_bytes(self) -> int:
        """What paging could free, while leaving room for the weights of any one engine."""
        by_engine = Counter[int]()
        for address, engine in self._weights.copy().items():
            if self._virtual and (block := self._live.get(address)):
                by_engine[engine] += block.size
        return by_engine.total() - max(by_engine.values(), default=0) - self.paged_out_bytes

    def _has_other_weights(self, engine: int) -> bool:
        weights = self._weights.copy().items()
        return any(own != engine and at not in self._paged_out for at, own in weights)

    def _obtain(
        self,
        scope: Scope,
        size: int,
        alignment: int,
        stream: int | None,
        purpose: str = "",
        shared: bool = False,
    ) -> Block | None:
        stream_id = None if stream is None else self.journal.stream_id(stream)
        source = (not purpose, scope.engine, scope.phase, scope.request, purpose or scope.origin)
        try:
            with self.waiting.timing():
                address = self._reserve(scope, size, alignment, stream, purpose)
        except _Refusal as refusal:
            status, scope.refusal = refusal.args
            self.journal.emit(
                Refused(self.id, size, alignment, stream_id, status, scope.refusal, *source)
            )
            return None

        block = self._live[address] = Block(self.journal.new_id("allocation"), size, address)
        aligned = alignment == 0 or address % alignment == 0
        self.journal.emit(
            Allocated(self.id, block.id, size, alignment, stream_id, aligned, *source, shared)
        )
        if not purpose:
            scope.allocations.append(block.id)
        if self.settle and stream is not None and stream != scope.stream:
            try:
                self.memory.synchronize(stream)
            except BaseException:
                self._free(address, stream)
                raise
            self.journal.emit(Synchronized(self.journal.stream_id(stream)))
        return block

    def _reserve(
        self, scope: Scope, size: int, alignment: int, stream: int | None, purpose: str
    ) -> int:
        if self.state is not State.ATTACHED:
            raise _Refusal(Status.INVALID_STATE, f"the allocator is {self.state}")
        try:
            reason = purpose or scope.origin
            asked = AllocationRequest(
                size, alignment, reason, scope.engine, scope.phase, scope.request
            )
        except InvalidInput as error:
            raise _Refusal(Status.INVALID_ARGUMENT, str(error)) from None
        if scope.phase == "capture":
            # It would become a node of the graph, and recur at each replay with no callback.
            raise _Refusal(Status.NOT_SUPPORTED, "nothing may be allocated during a capture")
        try:
            allowed = self.handler is None or bool(self.handler(asked))
        except Exception as error:
            self._failed("handler", error)
            raise _Refusal(Status.RUNTIME_ERROR, f"the handler raised {describe(error)}") from None
        scope.vetoed = not allowed
        if not allowed:
            raise _Refusal(Status.OUT_OF_MEMORY, f"the handler refused {size:,} bytes")

        try:
            with ExitStack() as undo:
                self._count(size)
                undo.callback(self._uncount, size)
                if scope.pageable and not purpose and size >= WORTH_PAGING:
                    address = self._allocate_weights(scope.engine, size, alignment, stream)
                else:
                    address = self.memory.allocate(size, alignment, stream)
                undo.pop_all()
        except OutOfMemory as error:
            scope.shortfall, reason = error.shortfall, str(error)
            if self._why_no_paging and self._has_other_weights(scope.engine):
                reason += f", and other engines cannot be paged out, since {self._why_no_paging}"
            raise _Refusal(Status.OUT_OF_MEMORY, reason) from None
        return address

    def _allocate_weights(self, engine: int, size: int, alignment: int, stream: int | None) -> int:
        if self._virtual is None:
            address = self.memory.allocate(size, alignment, stream)
        else:
            address = self._virtual.reserve(size, alignment)
            try:
                self._virtual.map(address, crowded=self._has_other_weights(engine))
            except BaseException:
                self._virtual.free(address, stream)
                raise
        self._weights[address] = engine
        return address

    def _free(self, address: int, stream: int | None) -> bool:
        stream_id = None if stream is None else self.journal.stream_id(stream)
        block = self._live.pop(address, None)  # Atomic: of two releases, one gets the block.
        if block is None:
            earlier = self._released.get(address, 0)
            status = Status.INVALID_STATE if earlier else Status.NOT_FOUND
            self.journal.emit(Released(self.id, earlier, stream_id, status, level="error"))
            return False
        self._released.pop(address, None)  # Pools reuse addresses, and this is now the newest.
        self._released[address] = block.id
        if len(self._released) > REMEMBERED_RELEASES:
            self._released.popitem(last=False)
        # The event goes first. Once the bytes are uncounted another thread may take them, and
        # its allocation must come later in the log.
        self.journal.emit(Released(self.id, block.id, stream_id))
        virtual = None if self._weights.pop(address, None) is None else self._virtual
        self._uncount(block.size - self._paged_out.pop(address, 0))
        (virtual or self.memory).free(address, stream)
        return True

    def _count(self, size: int) -> None:
        with self._counting:
            live = self.live_bytes + self.charged_bytes
            if self.limit is not None and (shortfall := live + size - self.limit) > 0:
                past = f"{size:,} bytes on top of {live:,} would pass memory_limit={self.limit:,}"
                raise OutOfMemory.lacking(shortfall, past)
            self.live_bytes += size

    def _uncount(self, size: int) -> None:
        with self._counting:
            self.live_bytes -= size


class _Refusal(Exception):
    """A status and its reason, on the way to becoming an event."""
