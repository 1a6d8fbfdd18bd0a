"""A front end's allocator of shared memory."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trt_async.serving.budget import Budget
from trt_async.serving.frontends import arena


def opened(budget, spare):
    shared = set()
    return arena.Arena(lambda s, file: shared.add(s), shared.remove, budget, spare, 0), shared


@given(st.lists(st.one_of(st.integers(0, 1 << 19), st.sampled_from(["give back", "trim"]))))
def test_blocks_keep_their_bytes_and_in_the_end_every_segment_is_given_up(steps):
    (blocks, shared), taken = opened(Budget(1), spare := [0]), []
    for mark, step in enumerate([*steps, *["give back"] * len(steps), "trim"]):
        if step == "trim":
            blocks.trim()
        elif step != "give back":
            segment, offset = blocks.take(arena.block_size(step))
            (view := np.ndarray(step, np.uint8, segment.memory, offset)).fill(mark + 1)
            taken.append((segment, offset, view, mark + 1))
        elif taken:
            segment, offset, view, expected = taken.pop(mark % len(taken))
            assert (view == expected).all()
            assert segment in shared
            blocks.give_back(segment, offset)
    assert (shared, spare) == (set(), [0])


@given(st.integers(0, 1 << 34))
def test_a_block_wastes_at_most_a_quarter(size):
    assert size <= arena.block_size(size) <= 1.25 * size + 1024


async def test_an_empty_segment_stays_for_a_while_unless_the_budget_needs_its_room(clock):
    blocks, shared = opened(budget := Budget(8 << 20), [0, 2 << 20])
    old, new = blocks.take(1 << 20), blocks.take(2 << 20)
    blocks.give_back(*old)
    await clock.advance(arena.KEPT - 1)
    blocks.give_back(*new)
    blocks.trim()
    assert shared == {old[0], new[0]}
    await clock.advance(2)
    blocks.trim()
    assert shared == {new[0]}
    budget.charge(2 << 20)
    blocks.trim()
    assert shared == {new[0]}
    budget.charge(1)
    blocks.trim()
    assert not shared


def test_slow_readers_cannot_keep_much_more_than_their_own_blocks():
    blocks, shared = opened(budget := Budget(64 << 20), [0])
    for size in range(128 << 10, 257 << 10, 32 << 10):
        taken = [blocks.take(size) for _ in range((budget.limit - budget.used) // size)]
        slow = dict(taken[::8])
        budget.charge(size * len(slow))
        for segment, offset in taken:
            if slow.get(segment) != offset:
                blocks.give_back(segment, offset)
        blocks.trim()
        assert sum(len(segment.memory) for segment in shared) <= 1.25 * budget.limit
