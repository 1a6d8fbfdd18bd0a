"""A GPU with no memory pools. ``tests/gpu/test_plain_memory.py`` has the same on a real one."""

import pytest

from tests.support import python

PRELUDE = """
import ctypes, gc, threading, pytest, trt_async
from trt_async.backends.nvidia import plain
from trt_async.backends.nvidia.driver import Device
from trt_async.backends.nvidia.pool import open_memory

busy, blocks, most = (
    ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), f"fake_{name}")
    for name in ("busy_stream", "blocks", "most_blocks")
)
memory = open_memory(Device(0))
"""

CASES = {
    "a block is not given out or freed until its stream is done, and nobody waits for that": """
busy.value = 7
first = memory.allocate(1000, 256, 7)
memory.free(first, 7)
assert memory.allocate(1000, 256, 8) != first
assert (blocks.value, memory.usage()[:2]) == (2, (1000, 2000))
busy.value = -1
memory._reaper.flush()
assert (memory.allocate(1000, 256, 8), blocks.value) == (first, 2)
""",
    "addresses are aligned as asked": """
for alignment in (256, 512, 4096):
    address = memory.allocate(100, alignment, None)
    assert address % alignment == 0
    ctypes.memset(address, 1, 100)
    memory.free(address, None)
memory.trim()
assert (blocks.value, memory.usage()[:2]) == (0, (0, 0))
""",
    "spare blocks are bounded in bytes and in number": """
plain.RETENTION, plain.MOST_SPARE = 2500, 3
for sizes, kept in [((1000, 1001, 1002, 3000), 2003), ((1, 2, 3, 4), 9)]:
    for size in sizes:
        memory.free(memory.allocate(size, 0, 0), 0)
    memory._reaper.flush()
    assert memory.usage()[:2] == (0, kept)
assert blocks.value == 3
""",
    "a full GPU gets the freed blocks back before anything is refused": """
most.value = 1
memory.free(memory.allocate(1000, 0, 7), 7)
memory.allocate(2000, 0, 7)
with pytest.raises(trt_async.OutOfMemory):
    memory.allocate(2000, 0, 7)
assert memory.usage()[:2] == (2000, 2000)
""",
    "its memory and its thread go with its last reference": """
memory.free(memory.allocate(1000, 0, 7), 7)
[reaper] = [thread for thread in threading.enumerate() if "reaper" in thread.name]
del memory
reaper.join()
assert blocks.value == 0
""",
}


@pytest.mark.parametrize("case", CASES)
def test_plain_allocations(on_fake_driver, case):
    result = python("-c", PRELUDE + CASES[case], env=on_fake_driver())
    assert (result.returncode, result.stderr) == (0, "")


AVAILABLE = """
import pathlib, sys
from trt_async.backends.nvidia import driver
driver.MEMINFO = pathlib.Path(sys.argv[1])
print(memory.available())
"""
MEMINFO = "MemTotal:  8388608 kB\nMemFree:  1048576 kB\nMemAvailable:  6291456 kB\n"


@pytest.mark.parametrize(
    ("integrated", "meminfo", "gib"), [("1", MEMINFO, 6), ("0", MEMINFO, 1), ("1", None, 1)]
)
def test_the_page_cache_is_available_to_an_integrated_gpu(
    on_fake_driver, tmp_path, integrated, meminfo, gib
):
    if meminfo:
        (tmp_path / "meminfo").write_text(meminfo)
    environment = on_fake_driver(FAKE_CUDA_INTEGRATED=integrated)
    result = python("-c", PRELUDE + AVAILABLE, tmp_path / "meminfo", env=environment)
    assert (result.stdout, result.stderr) == (f"{gib << 30}\n", "")
