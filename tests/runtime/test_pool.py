"""The pinned pool: arrays that the GPU reads in place, outputs that own a block, and its bound."""

import gc
import os
import pickle
import subprocess
import sys
import weakref

import anyio
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import trt_async
from tests.models import save
from tests.support import gather, logged, until
from trt_async.backends.dry_run.backend import DryRunBackend
from trt_async.backends.pages import HostPages
from trt_async.events import Leased, Submitted
from trt_async.execution.instance import Instance
from trt_async.execution.pool import Pool
from trt_async.execution.transfers import HANDED_OVER

WIDTH = HANDED_OVER // 4
SHAPES = {"x": ((1, WIDTH), (1, WIDTH), (4, WIDTH))}

forks = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def wide(tmp_path):
    return save(
        tmp_path, f"wide (float[n, {WIDTH}] x) => (float[n, {WIDTH}] y) {{ y = Add(x, x) }}"
    )


@pytest.fixture
def copied(monkeypatch):
    """The size of each copy that the host makes into pinned memory."""
    sizes, write = [], HostPages.write

    def counting(pages, offset, pieces, size):
        sizes.append(size)
        write(pages, offset, pieces, size)

    monkeypatch.setattr(HostPages, "write", counting)
    return sizes


def row(seed, count=1):
    return np.random.default_rng(seed).random((count, WIDTH), np.float32)


async def doubled(engine, x):
    return (await engine.infer({"x": x}))["y"]


def lease_of(array):
    """None for an array in ordinary memory."""
    while isinstance(array, np.ndarray):
        array = array.base
    return getattr(array, "keeper", None)


def failed_checks(harness):
    return {finding.check for finding in harness.report().runs[0].gates["ledger"].findings}


# Arrays from `empty`


async def test_empty_gives_an_ordinary_array(harness):
    for shape, dtype in [((2, 3), "f"), (5, bool), ((), "l"), ((0, 4), ml_dtypes.bfloat16)]:
        array, like = harness.empty(shape, dtype), np.ones(shape, dtype)
        array[...] = 1
        assert type(array) is np.ndarray
        assert (array.shape, array.dtype) == (like.shape, like.dtype)
        assert array.tobytes() == like.tobytes()
    with pytest.raises(trt_async.InvalidInput, match="no array has the shape"):
        harness.empty((-1, 2))
    with pytest.raises(trt_async.InvalidType, match="no tensor has the type object"):
        harness.empty(2, object)


async def test_an_array_and_its_contiguous_parts_are_read_in_place(harness, wide, copied):
    engine = await harness.load(wide, SHAPES, 4, lanes=1, audit=False)
    frames = harness.empty((4, WIDTH))
    frames[:] = row(0, 4)
    copied.clear()
    for x in (frames, frames[1:3], frames[3][None], frames.reshape(-1)[1 : WIDTH + 1][None]):
        assert_array_equal(await doubled(engine, x), x + x)
    assert_array_equal(await doubled(engine, await doubled(engine, frames)), 4 * frames)
    assert copied == []
    for x in (frames[::2], frames[::-1], np.broadcast_to(frames[0], (2, WIDTH))):
        assert_array_equal(await doubled(engine, x), x + x)
    assert len(copied) == 3


async def test_an_array_of_another_harness_is_copied_whether_that_is_open_or_not(
    harness, backend, wide, copied
):
    engine = await harness.load(wide, SHAPES, 4, lanes=1, audit=False)
    copied.clear()
    async with trt_async.open_harness(backend=backend) as other:
        x = other.empty((1, WIDTH))
        x[:] = row(0)
        assert_array_equal(await doubled(engine, x), 2 * row(0))
    x[:] = row(1)
    assert_array_equal(await doubled(engine, x), 2 * row(1))
    assert len(copied) == 2
    with pytest.raises(trt_async.Closed):
        other.empty(1)


# Outputs that are handed over


async def test_the_gpu_writes_a_large_output_into_the_callers_array(harness, wide, log):
    engine = await harness.load(wide, SHAPES, 4, lanes=1)
    results = await gather(*(doubled(engine, row(seed)) for seed in range(9)))
    written = {block for work in logged(harness, log, Submitted) for block in work.writes}
    blocks = {lease_of(y).id for y in results}
    assert len(blocks) == 9
    assert blocks <= written
    for seed, y in enumerate(results):
        assert_array_equal(y, 2 * row(seed), strict=True)


async def test_a_view_keeps_an_outputs_block_and_then_it_is_used_again(harness, wide):
    engine = await harness.load(wide, SHAPES, 4, lanes=1)
    view = (await doubled(engine, row(0)))[0, 5:9]
    for seed in range(1, 4):
        await doubled(engine, row(seed))
    size = harness.statistics().pinned_bytes
    for seed in range(4, 50):
        await doubled(engine, row(seed))
    assert_array_equal(view, 2 * row(0)[0, 5:9])
    assert harness.statistics().pinned_bytes <= size + 16 * HANDED_OVER  # For a slab of inputs.


async def test_an_output_is_like_any_array_after_the_close_and_when_pickled(backend, wide):
    async with trt_async.open_harness(backend=backend) as harness:
        y = await doubled(await harness.load(wide, SHAPES, 4, lanes=1), row(0))
        assert lease_of(y)
    assert harness.report().verdict == "passed"
    del harness
    gc.collect()
    y += 1
    for protocol in (4, 5):
        again = pickle.loads(pickle.dumps(y, protocol))
        assert_array_equal(again, 2 * row(0) + 1, strict=True)
        assert not lease_of(again)


@forks
async def test_a_forked_child_and_its_parent_do_not_see_each_others_writes(harness, wide):
    engine = await harness.load(wide, SHAPES, 4, lanes=1)
    dropped, kept = await doubled(engine, row(0)), await doubled(engine, row(1))
    block, expected, frame = lease_of(dropped).id, 2 * row(0), harness.empty((1, WIDTH))
    frame[:] = 7
    wait, go = os.pipe()
    if not (child := os.fork()):
        try:
            os.close(go)
            os.read(wait, 1)
            same = (dropped == expected).all() and (frame == 7).all()
            kept[:] = -1
            os._exit(0 if same else 1)
        finally:
            os._exit(2)
    try:
        del dropped
        frame[:] = row(2)
        later = [await doubled(engine, frame) for _ in range(32)]
    finally:
        os.close(go)
        os.close(wait)
        status = os.waitpid(child, 0)[1]
    assert status == 0
    assert block in {lease_of(y).id for y in later}
    assert_array_equal(later[-1], 2 * row(2))
    assert_array_equal(kept, 2 * row(1))


LATE_ARRAY = """
import os, threading

def fill():
    old[:] = 2
    late.append(harness.empty(1 << 20))
    late[0][:] = 3

def on_another_thread():
    (thread := threading.Thread(target=fill)).start()
    thread.join()

def try_to_reuse():
    late.clear()
    harness.empty(1 << 20)[:] = 4
    os.write(go, b".")

# Handlers that are registered first run nearest to the fork.
wait, go = os.pipe()
os.register_at_fork(
    before=on_another_thread, after_in_parent=try_to_reuse, after_in_child=lambda: os.read(wait, 1)
)
import trt_async

with trt_async.open_blocking(backend="dry-run") as harness:
    old, late = harness.empty(1 << 20), []
    old[:] = 1
    if not (child := os.fork()):
        os._exit(0 if (old == 2).all() and (late[0] == 3).all() else 1)
    old[:] = 5
    assert os.waitpid(child, 0)[1] == 0
"""


def test_a_child_sees_what_another_thread_wrote_just_before_the_fork():
    subprocess.run([sys.executable, "-c", LATE_ARRAY], check=True)


# The bound


async def test_empty_is_refused_at_the_limit_until_an_array_is_let_go(backend):
    async with trt_async.open_harness(backend=backend, pinned_limit=4 << 20) as harness:
        arrays = [harness.empty(1 << 20, np.uint8) for _ in range(4)]
        with pytest.raises(trt_async.OutOfMemory, match="pinned_limit=4,194,304"):
            harness.empty(1, np.uint8)
        arrays.clear()
        assert harness.empty(3 << 20, np.uint8).size == 3 << 20  # The idle slab makes way.
        assert harness.statistics().pinned_bytes <= 4 << 20
    assert harness.report().verdict != "failed"


@pytest.mark.parametrize("limit", [0, 8 << 20])
async def test_a_caller_who_keeps_every_output_gets_copies_past_half_the_limit(
    backend, wide, limit
):
    async with trt_async.open_harness(backend=backend, pinned_limit=limit) as harness:
        engine = await harness.load(wide, SHAPES, 4, lanes=1)
        lanes = harness.statistics().pinned_used_bytes
        hoard = await gather(*(doubled(engine, row(seed)) for seed in range(80)))
        for seed, y in enumerate(hoard):
            assert_array_equal(y, 2 * row(seed))
        assert limit // 8 <= sum(y.nbytes for y in hoard if lease_of(y)) <= limit // 2
        assert harness.statistics().pinned_bytes <= limit + lanes
    assert harness.report().verdict == "passed"


async def test_statistics_count_the_pool_and_trim_frees_what_is_idle(harness):
    def pinned():
        statistics = harness.statistics()
        return statistics.pinned_used_bytes >> 20, statistics.pinned_bytes >> 20

    assert pinned() == (0, 0)
    kept, dropped = harness.empty(4 << 20, np.uint8), harness.empty(8 << 20, np.uint8)
    assert pinned() == (12, 12)
    del dropped
    assert pinned() == (4, 12)
    kept[:] = 3
    await harness.trim()
    assert pinned() == (4, 4)
    assert (kept == 3).all()


async def test_a_closed_engine_leaves_nothing_pinned(harness, wide):
    async with await harness.load(wide, SHAPES, 4, lanes=1) as engine:
        await gather(*(doubled(engine, row(seed)) for seed in range(20)))
    gc.collect()
    await harness.trim()
    assert harness.statistics().pinned_bytes == 0


# One owner at a time


async def cancel_while_the_gpu_reads(harness, engine, log, x):
    block = lease_of(x).id
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(doubled, engine, x)
        await until(lambda: any(block in work.uses for work in logged(harness, log, Submitted)))
        tasks.cancel_scope.cancel()


async def test_a_cancelled_request_keeps_its_blocks_until_the_gpu_is_done(dry, wide, paused, log):
    engine = await dry.load(wide, SHAPES, 4, lanes=1, audit=False)
    with paused():
        await cancel_while_the_gpu_reads(dry, engine, log, dry.empty((1, WIDTH)))
        gc.collect()
        in_use = {event.block for event in logged(dry, log, Leased) if event.purpose == "array"}
        others = [dry.empty((1, WIDTH)) for _ in range(32)]
        assert not failed_checks(dry)
    assert not in_use & {lease_of(array).id for array in others}


async def test_to_reuse_a_block_that_the_gpu_reads_fails_the_ledger(wide, log):
    async with trt_async.open_harness(log, backend="dry-run") as harness:
        engine = await harness.load(wide, SHAPES, 4, lanes=1, audit=False)
        running = harness._device.backend.memory.running
        running.clear()
        try:
            await cancel_while_the_gpu_reads(harness, engine, log, x := harness.empty((1, WIDTH)))
            lease_of(x).end()
            harness.empty((1, WIDTH))
        finally:
            running.set()
    assert failed_checks(harness) == {"lease-order"}


async def test_to_reuse_a_block_that_an_output_owns_fails_the_ledger(wide):
    async with trt_async.open_harness(backend="dry-run") as harness:
        engine = await harness.load(wide, SHAPES, 4, lanes=1)
        y = await doubled(engine, row(0))
        harness._device.pool.returned.append((lease_of(y)._block, "output"))
        harness.empty((1, WIDTH))
    assert "lease" in failed_checks(harness)


async def test_a_job_that_goes_to_a_worker_forgets_the_blocks_of_its_first_try(
    dry, tmp_path, monkeypatch
):
    def lease(pool, size, purpose, *, may_pin, **options):
        """The caller gets one block of the two, which another thread has for a moment after."""
        tries.append(may_pin)
        if len(tries) == 2:
            return None
        _taken = may_pin and real(pool, size, "array", may_pin=True)
        return real(pool, size, purpose, may_pin=may_pin, **options)

    text = f"""two (float[1, {WIDTH}] x) => (float[1, {WIDTH}] y, float[1, {WIDTH}] z)
        {{ y = Add(x, x)  z = Neg(x) }}"""
    engine, x = await dry.load(save(tmp_path, text), lanes=1), dry.empty((1, WIDTH))
    x[:] = row(0)
    await until(lambda: not dry._device.driver_busy)
    tries, real = [], Pool.lease
    monkeypatch.setattr(Pool, "lease", lease)
    assert_array_equal(await doubled(engine, x), 2 * x)
    assert tries == [False, False, True, True]
    assert not failed_checks(dry)


async def test_a_request_that_fails_before_it_is_copied_is_not_kept(wide, monkeypatch):
    def fail(*arguments):
        raise trt_async.InferenceError("it cannot run")

    async with trt_async.open_harness(backend="dry-run", pinned_limit=0) as harness:
        engine = await harness.load(wide, SHAPES, lanes=1, graphs=0)
        monkeypatch.setattr(Instance, "enqueue", fail)
        kept = weakref.ref(x := row(0))
        with pytest.raises(trt_async.InferenceError):
            await doubled(engine, x)
        del x
        await until(lambda: (gc.collect(), kept())[1] is None)


def test_no_run_of_rows_can_span_two_slabs_on_the_dry_run_device():
    """It moves adjacent rows in one copy, which must lie within one piece of its memory."""
    backend = DryRunBackend()
    slabs = [backend.pin(1 << 20) for _ in range(16)]
    assert not {slab.address for slab in slabs} & {slab.address + (1 << 20) for slab in slabs}
