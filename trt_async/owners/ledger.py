"""The two ways into the ledger gate that start from an owner, not from a log."""

from msgspec.structs import replace

from trt_async.errors import InvalidInput
from trt_async.events import Interface, Line, RunEnded, State, Status, supports
from trt_async.gates import AllocatorState, Result, Verdict, allocator_state, judge
from trt_async.gates.excerpt import as_line
from trt_async.gates.run import conclude
from trt_async.owners.allocator import AllocationRequest, AllocatorOwner
from trt_async.owners.memory import SyntheticMemory
from trt_async.owners.scope import Scope
from trt_async.owners.transcript import Transcript

_TARGETS = (Interface.GPU_ALLOCATOR, Interface.GPU_ASYNC_ALLOCATOR, Interface.OUTPUT_ALLOCATOR)


def ledger_dry_run(
    owner: AllocatorOwner,
    line: Line | str,
    request: AllocationRequest,
    target: Interface | str = Interface.GPU_ALLOCATOR,
    stream: int = 0,
) -> Result:
    """Walk attach, allocate, release and detach, with no TensorRT and no GPU.

    A stand-in with the owner's id, handler and limit does the walking, so the owner and its log
    are untouched and it may be in use. ``result.states[0]`` is the state after the walk.
    """
    line = as_line(line)
    if target not in _TARGETS:
        raise InvalidInput(f"the target is one of {', '.join(_TARGETS)}, got {target}")
    target = Interface(target)
    if stream < 0:
        raise InvalidInput(f"a synthetic stream is a number from 0 up, got {stream}")
    if not request.size:
        raise InvalidInput("a dry-run needs a request of at least one byte")
    transcript = Transcript(line)
    transcript.number_from("owner", owner.id)
    walker = AllocatorOwner(transcript, SyntheticMemory(), limit=owner.limit, handler=owner.handler)
    if owner.state is State.RELEASED:
        walker.release()
    if walker.attach(interface=target) is Status.OK:
        with Scope(phase="dry-run", origin=request.reason) as scope:
            walker.deallocate(walker.allocate(request.size, request.alignment, stream), stream)
            scope.exceptions.clear()  # The state has them, as failures.
        walker.detach()
    transcript.emit(RunEnded())

    state = allocator_state(transcript.events, owner.id)
    result = judge(transcript.events).runs[0].gates["ledger"]
    if state.last_status is Status.NOT_SUPPORTED:
        return replace(result, blockers=(state.diagnostic,))
    walk, blockers = Verdict.PASSED, result.blockers
    if not state.succeeded:
        walk, blockers = Verdict.FAILED, (*blockers, f"walk: {state.diagnostic}")
    elif not supports(line, target):
        walk, blockers = Verdict.INCONCLUSIVE, (*blockers, "walk: the line is unknown")
    verdict = result.verdict if walk is Verdict.PASSED else walk
    return replace(
        result, verdict=verdict, checks=result.checks | {"walk": walk}, blockers=blockers
    )


def ledger_snapshot(
    owner: AllocatorOwner, operation: str = "snapshot", line: Line | str | None = None
) -> Result:
    """Copy the owner's lifecycle state and run nothing. With no ledger, it cannot pass."""
    if not operation.strip():
        raise InvalidInput("a snapshot's operation label cannot be blank")
    state = AllocatorState(
        owner.id,
        as_line(line or owner.journal.line),
        owner.state,
        owner.transitions,
        last_operation=operation,
        ledger_available=False,
    )
    return conclude("ledger", doubts=["the ledger is unavailable in a snapshot"], states=[state])
