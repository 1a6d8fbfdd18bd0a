"""When RTX's kernels are serialised, which leaks a little, against objects shaped like its own."""

import sys
from unittest.mock import MagicMock

import numpy as np

from trt_async.backends.nvidia import leaks
from trt_async.backends.nvidia.kernels import Kernels
from trt_async.cache.entries import Entry


class Kept(Entry):
    data = None

    def read(self):
        return self.data

    def write(self, data):
        self.data = bytes(data)


def load(entry, *shapes, other=None, tuned=True):
    """Run these shapes, save, and return the kernels with their runtime cache."""
    kernels, engine = Kernels(entry), MagicMock()
    cache = engine.create_runtime_config().create_runtime_cache()
    cache.serialize.return_value = b"\0kernels\n"
    kernels.open(MagicMock(), engine, tuned=tuned, other=other or Kernels(Entry()))
    for shape in shapes:
        kernels.ran((shape,))
    kernels.save()
    return kernels, cache


def test_only_a_load_that_meets_a_new_shape_serialises():
    entry = Kept()
    loads = [[(np.int64(1), 4), ()], [(1, 4), ()], [(2, 4)], [(1, 4), (2, 4)]]
    caches = [load(entry, *shapes)[1] for shapes in loads]
    assert [cache.serialize.call_count for cache in caches] == [1, 0, 1, 0]
    assert bytes(caches[-1].deserialize.call_args.args[0]) == b"\0kernels\n"


def test_tuned_kernels_cover_an_untuned_shape_but_not_the_other_way_round():
    for tuned in (False, True):
        other, _ = load(Entry(), (1, 4), tuned=not tuned)
        _, cache = load(entry := Kept(), (1, 4), other=other, tuned=tuned)
        assert cache.deserialize.call_count == 1
        assert (entry.data is not None) == tuned


def test_closed_engines_leave_only_so_much_behind_and_open_ones_do_not_count():
    entry, calls = Kept(), 0
    assert all(load(entry, (n,))[1].serialize.called for n in range(leaks.ALLOWANCE))
    for _ in range(2 * leaks.ALLOWANCE):
        kernels, cache = load(entry, (1,))
        kernels.close()
        calls += cache.deserialize.call_count + cache.serialize.call_count
    assert calls == leaks.ALLOWANCE


def test_a_library_that_may_wait_for_the_whole_gpu_is_noticed(monkeypatch):
    for name in leaks._NEIGHBOURS:
        monkeypatch.delitem(sys.modules, name, raising=False)
    assert not leaks.has_neighbours()
    monkeypatch.setitem(sys.modules, "torch", MagicMock())
    assert leaks.has_neighbours()


def test_capturing_apart_stops_once_closed_graphs_have_leaked_enough(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", MagicMock())
    for _ in range(2 * leaks.GRAPH_ALLOWANCE):
        assert leaks.may_capture_apart() == (len(leaks.closed_graphs) < leaks.GRAPH_ALLOWANCE)
        leaks.graph_closed()
    assert (leaks.may_capture_apart(), len(leaks.closed_graphs)) == (False, leaks.GRAPH_ALLOWANCE)
