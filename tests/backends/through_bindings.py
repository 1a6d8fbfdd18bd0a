"""Run by test_bindings.py, once for each build of TensorRT: calls owners through real C++."""

import importlib
import json
import sys

from trt_async.backends.nvidia.library import library_of
from trt_async.events import Allocated, Interface, Released, RunEnded
from trt_async.gates import judge
from trt_async.owners import AllocatorOwner, DebugOwner, OutputOwner, ProfilerOwner
from trt_async.owners.memory import SyntheticMemory
from trt_async.owners.transcript import Transcript
from trt_async.watching.allocators import TheirMemory

trt = importlib.import_module(sys.argv[1])
library = library_of(trt)
shims, transcript = library.shims, Transcript(library.line)
owner = AllocatorOwner(transcript, SyntheticMemory(), handler=lambda asked: 1 / (asked.size - 13))
owner.attach()

for interface in (Interface.GPU_ASYNC_ALLOCATOR, Interface.GPU_ALLOCATOR):
    shim = shims.of(owner, interface)
    memory = trt.IGpuAllocator.allocate_async(shim, size=100, alignment=256, flags=1, stream=5)
    assert trt.IGpuAllocator.deallocate_async(shim, memory, 6)
    assert shims.allocate(shim, 0, 256, 5) == 0
    assert shims.allocate(shim, 13, 256, 5) == 0  # The handler raises, and C++ never knows.
    assert shims.deallocate(shim, 0, 5)
    assert trt.IGpuAllocator.reallocate(shim, memory, 256, 200) is None

# As ``watch`` wraps a program's own allocator.
wrapper = AllocatorOwner(Transcript(library.line), TheirMemory(shims.of(owner), shims))
wrapper.attach()
assert wrapper.deallocate(wrapper.allocate(64, 0, 8), 9)

others = [OutputOwner(owner, {}), DebugOwner(transcript, owner.memory), ProfilerOwner(transcript)]
for other in others:
    assert isinstance(shims.of(other), getattr(trt, other.interface))
for each in (*others, owner):
    each.close()
transcript.emit(RunEnded())

ledger = judge(transcript.events).runs[0].gates["ledger"]
calls = [e for e in transcript.events if isinstance(e, Allocated | Released)]
facts = {
    "line": library.line,
    "stream first": shims.stream_comes_first,
    "streams": [event.stream for event in calls],
    "failures": ledger.states[0].failures,
    "live": ledger.states[0].live_bytes,
}
print(json.dumps(facts))
