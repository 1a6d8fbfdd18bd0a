"""Paging's calls, through the real cuda-bindings. ``runtime/test_paging.py`` has a real GPU."""

import pytest

from tests.support import python

PRELUDE = """
import ctypes, numpy as np, pytest, trt_async
from trt_async.backends.nvidia.driver import Device
from trt_async.backends.nvidia.pool import open_memory
from trt_async.backends.nvidia.streams import CudaStream
from trt_async.backends.nvidia.virtual import HEADROOM, VirtualMemory

MIB = 1 << 20
mapped, handles, ranges = (
    ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), f"fake_{name}")
    for name in ("mapped", "handles", "ranges")
)
memory = open_memory(device := Device(0))
virtual = VirtualMemory(memory)
assert device.why_no_paging() is None
"""
NOTHING_LEFT = "assert (mapped.value, handles.value, ranges.value, *memory.usage()[:2]) == (0,) * 5"

CASES = {
    "weights come back to the same address, and count only while they are mapped": """
stream = CudaStream(device)
weights = np.random.default_rng(0).integers(256, size=3 * MIB, dtype="u1")
address, copy = virtual.reserve(weights.size, 512), np.empty_like(weights)
virtual.map(address, crowded=False)
assert memory.usage()[:2] == (3 * MIB, 4 * MIB)
stream.write(address, weights)
stream.read(address, copy)
virtual.unmap(address)
assert (memory.usage()[:2], mapped.value) == ((0, 0), 0)
virtual.map(address, crowded=False)
assert not memory.read(address, weights.size, stream.handle).any()
stream.write(address, copy)
assert np.array_equal(memory.read(address, weights.size, stream.handle), weights)
virtual.free(address, stream.handle)
""",
    "weights that are paged out can be freed": """
address = virtual.reserve(MIB, 8 * MIB)
assert address % (8 * MIB) == 0
virtual.map(address, crowded=False)
virtual.unmap(address)
virtual.free(address, None)
""",
    "weights fill the GPU only if no others could make room": """
address = virtual.reserve(1000 * MIB, 0)
with pytest.raises(trt_async.OutOfMemory) as refusal:
    virtual.map(address, crowded=True)
assert refusal.value.shortfall == HEADROOM - 24 * MIB
virtual.map(address, crowded=False)
virtual.free(address, 7)
""",
}


@pytest.mark.parametrize("case", CASES)
def test_virtual_memory(on_fake_driver, case):
    script = PRELUDE + CASES[case] + NOTHING_LEFT
    result = python("-c", script, env=on_fake_driver(FAKE_CUDA_VIRTUAL="1"))
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("virtual", "integrated", "reason"),
    [("0", "0", "has no virtual memory management"), ("1", "1", "shares its memory with the host")],
)
def test_a_gpu_that_cannot_page_says_why(on_fake_driver, virtual, integrated, reason):
    script = "from trt_async.backends.nvidia.driver import Device; print(Device(0).why_no_paging())"
    environment = on_fake_driver(FAKE_CUDA_VIRTUAL=virtual, FAKE_CUDA_INTEGRATED=integrated)
    assert python("-c", script, env=environment).stdout == f"this GPU {reason}\n"
