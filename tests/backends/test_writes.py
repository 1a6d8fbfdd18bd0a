"""Copies into pinned pages that go on in the background."""

import gc
import itertools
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


def start(pages, *pieces, offset=0, owner=None):
    return pages.start_write(offset, list(pieces), sum(x.nbytes for x in pieces), owner)


def test_pieces_of_any_kind_land_end_to_end_whichever_threads_wait_for_them():
    sizes = itertools.islice(itertools.cycle([300_001, 7, 0, 5 * SIZE + 1, SIZE - 11]), 16)
    pieces = [noise(seed, size) for seed, size in enumerate(sizes)] + [noise(0)[::2], noise(1)]
    pages, whole = HostPages(23 * SIZE + 5, striped=True), np.concatenate(pieces)
    write = start(pages, *pieces, offset=3)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: write.wait(), range(4)))
    assert not write.failed
    assert_array_equal(pages.array[3:][: whole.size], whole)
    assert not pages.array[:3].any()
    assert not pages.array[3 + whole.size :].any()


@pytest.mark.parametrize(
    ("array", "striped"), [(noise(0, 100), True), (noise(0)[::2], True), (noise(0), False)]
)
def test_what_cannot_go_on_in_the_background_or_need_not_is_copied_at_once(array, striped):
    pages = HostPages(SIZE, striped=striped)
    assert not pages.writes_in_background(array)
    assert start(pages, array) is None
    assert_array_equal(pages.array[: array.size], array)


def test_a_piece_that_has_grown_is_refused_before_anything_is_written():
    pages = HostPages(2 * SIZE, striped=True)
    with pytest.raises(ValueError, match="changed its size"):
        pages.start_write(0, [noise(0)], SIZE - 1, None)
    assert not pages.array.any()


def test_a_write_keeps_its_array_its_owner_and_its_file_until_it_is_seen_to_end():
    pages, array, owner = HostPages(SIZE, striped=True), noise(0), np.zeros(1)
    (file,), kept = map(int, pages._files), [weakref.ref(array), weakref.ref(owner)]
    start(pages, array, owner=owner)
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


def test_the_stripes_go_with_the_pages():
    def stripes():
        with open("/proc/self/maps") as maps:
            return maps.read().count("trt-async staging")

    gc.collect()
    before, pages = stripes(), HostPages(9 * SIZE, striped=True)
    assert stripes() > before
    del pages
    assert stripes() == before


@pytest.mark.parametrize("readable", [0, SIZE // 2, 2 * SIZE, 3 * SIZE])
def test_a_write_fails_unless_all_of_its_array_can_be_read(tmp_path, readable):
    array = np.memmap(tmp_path / "array", np.uint8, "w+", shape=3 * SIZE)
    os.truncate(tmp_path / "array", readable)
    write = start(HostPages(3 * SIZE, striped=True), array)
    write.wait()
    assert write.failed == (readable < 3 * SIZE)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_none():
    if not (child := os.fork()):
        os._exit(writes.is_available())
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("begun", [0, 1])
def test_a_write_that_cannot_wholly_begin_is_made_at_once(monkeypatch, begun):
    real = writes._library()

    def begin(mode, listed, count, signal):
        real.begin(mode, listed, begun, signal)
        return -1

    monkeypatch.setattr(writes, "_library", lambda: real._replace(begin=begin))
    pages = HostPages(2 * SIZE, striped=True)
    assert start(pages, noise(0), noise(1)) is None
    assert_array_equal(pages.array, np.concatenate([noise(0), noise(1)]))
    assert not writes._unfinished


def test_pages_that_can_have_no_files_are_still_written(monkeypatch):
    def refuse(name):
        raise OSError("Too many open files")

    monkeypatch.setattr(os, "memfd_create", refuse)
    pages = HostPages(SIZE, striped=True)
    assert start(pages, noise(0)) is None
    assert_array_equal(pages.array, noise(0))
