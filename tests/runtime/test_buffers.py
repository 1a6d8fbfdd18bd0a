"""A lane's buffers, as its engines grow, bake and close them while memory is sometimes refused."""

from contextlib import suppress
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trt_async import OutOfMemory
from trt_async.execution.buffers import Growing, Shared


@dataclass(eq=False)
class Buffer:
    size: int


class Memory:
    def __init__(self):
        self.live, self.refusing = set(), False
        self.shared = Shared(self.make, self.live.remove)

    def make(self, size):
        if self.refusing:
            raise OutOfMemory("refused")
        self.live.add(buffer := Buffer(size))
        return buffer


def test_a_baked_buffer_that_is_used_again_after_a_refusal_is_freed():
    memory = Memory()
    growing = Growing(memory.shared)
    baked = growing.reserve(8192, bake=True)
    memory.refusing = True
    with pytest.raises(OutOfMemory):
        growing.reserve(16384)
    assert growing.reserve(8192) is baked
    growing.close()
    assert not memory.live


ENGINES = st.integers(0, 1)
SIZES = st.sampled_from([0, 8192, 16384, 65536])


@given(st.lists(st.tuples(ENGINES, st.none() | SIZES, st.booleans(), st.booleans()), max_size=20))
def test_a_buffer_lasts_as_long_as_a_graph_points_to_it_and_no_longer(steps):
    memory = Memory()
    engines = [Growing(memory.shared), Growing(memory.shared)]
    baked = [set(), set()]
    for engine, size, bake, memory.refusing in steps:
        if size is None:
            engines[engine].close()
            baked[engine].clear()
        else:
            with suppress(OutOfMemory):
                buffer = engines[engine].reserve(size, bake=bake)
                assert buffer.size >= size
                baked[engine] |= {buffer} if bake else set()
        assert memory.live == baked[0] | baked[1] | {each.current for each in engines} - {None}
