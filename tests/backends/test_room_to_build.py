"""TensorRT's builder does not ask our allocator, so room is made before it starts."""

import sys
from types import SimpleNamespace

import pytest

from trt_async import OutOfMemory
from trt_async.backends.nvidia import building
from trt_async.models.options import LoadOptions

GIB = 1 << 30


@pytest.mark.parametrize(
    ("free", "pageable", "shortfalls", "workspace"),
    [(3 * GIB, GIB, [], 3 * GIB // 2), (GIB, 3 * GIB, [GIB], 2 * GIB), (GIB, 0, [GIB], GIB // 2)],
    ids=["there is room", "weights make way", "none can"],
)
def test_a_build_asks_for_the_room_that_it_lacks(
    monkeypatch, free, pageable, shortfalls, workspace
):
    asked, device = [], SimpleNamespace(available=lambda: free)
    driver = SimpleNamespace(Device=lambda _: device, current_ordinal=lambda: 0)
    monkeypatch.setitem(sys.modules, "trt_async.backends.nvidia.driver", driver)

    def with_room(attempt):
        nonlocal free
        with pytest.raises(OutOfMemory) as refusal:
            attempt()
        asked.append(refusal.value.shortfall)
        free += pageable
        return attempt()

    assert building._workspace(LoadOptions(with_room=with_room)) == workspace
    assert asked == shortfalls
