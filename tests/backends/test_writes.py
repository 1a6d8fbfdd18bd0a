"""Copies into pinned pages that go on in the background."""

import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from trt_async.backends import writes
from trt_async.backends.pages import HostPages

SIZE = 1 << 20

pytestmark = pytest.mark.skipif(not writes.is_available(), reason="needs POSIX asynchronous I/O")


def noise(seed, size=SIZE):
    return np.random.default_rng(seed).integers(1, 256, size, np.uint8)


def test_each_array_lands_at_its_offset_whichever_threads_wait_for_it():
    pages, arrays = HostPages(33 * SIZE, joining=True), [noise(seed) for seed in range(32)]
    started = [pages.start_write(3 + n * SIZE, x, None) for n, x in enumerate(arrays)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: [write.wait() for write in started], range(4)))
    assert_array_equal(pages.array[3:][: 32 * SIZE], np.concatenate(arrays))
    assert not pages.array[:3].any()
    assert not pages.array[3 + 32 * SIZE :].any()


@pytest.mark.parametrize(
    ("array", "joining"), [(noise(0, 100), True), (noise(0)[::2], True), (noise(0), False)]
)
def test_what_cannot_go_on_in_the_background_or_need_not_is_copied_at_once(array, joining):
    pages = HostPages(SIZE, joining=joining)
    assert pages.start_write(0, array, None) is None
    assert_array_equal(pages.array[: array.size], array)


def test_a_write_keeps_its_array_its_owner_and_its_file_until_it_is_seen_to_end():
    pages, array, owner = HostPages(SIZE, joining=True), noise(0), np.zeros(1)
    file, kept = int(pages._file), [weakref.ref(array), weakref.ref(owner)]
    pages.start_write(0, array, owner)
    pages.close()
    del array, owner
    gc.collect()
    assert all(each() is not None for each in kept)
    assert "trt-async" in os.readlink(f"/proc/self/fd/{file}")

    for write in writes._unfinished.copy():
        write.wait()
    assert [each() for each in kept] == [None, None]
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(file)
    assert_array_equal(pages.array, noise(0))


@pytest.mark.parametrize("readable", [0, SIZE // 2, SIZE])
def test_a_write_fails_unless_all_of_its_array_can_be_read(tmp_path, readable):
    array = np.memmap(tmp_path / "array", np.uint8, "w+", shape=SIZE)
    os.truncate(tmp_path / "array", readable)
    write = HostPages(SIZE, joining=True).start_write(0, array, None)
    write.wait()
    assert write.failed == (readable < SIZE)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_none():
    if not (child := os.fork()):
        os._exit(writes.is_available())
    assert os.waitpid(child, 0)[1] == 0


def test_a_write_that_cannot_begin_is_made_at_once(monkeypatch):
    refusing = writes._library()._replace(write=lambda control: -1)
    monkeypatch.setattr(writes, "_library", lambda: refusing)
    pages = HostPages(SIZE, joining=True)
    assert pages.start_write(0, noise(0), None) is None
    assert_array_equal(pages.array, noise(0))
