"""Pinned memory that another library made, or writes to."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import trt_async
from tests.models import save
from tests.support import gather
from trt_async.backends.pages import HostPages
from trt_async.execution.table import BY_COPY

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("width", [5, BY_COPY // 4 + 1], ids=["kernel", "copy engine"])
async def test_pytorchs_pinned_tensors_are_read_in_place(tmp_path, monkeypatch, width):
    torch = pytest.importorskip("torch")
    text = f"wide (float[n, {width}] x) => (float[n, {width}] y) {{ y = Add(x, x) }}"
    shapes = {"x": ((1, width), (4, width), (4, width))}
    copies, write = [], HostPages.write

    def counting(*arguments, **options):
        copies.append(None)
        write(*arguments, **options)

    async with trt_async.open_harness() as harness:
        engine = await harness.load(save(tmp_path, text), shapes, 4, lanes=1, audit=False)
        monkeypatch.setattr(HostPages, "write", counting)
        whole, ours = torch.rand(6, width).pin_memory(), harness.empty((1, width))
        torch.from_numpy(ours).copy_(whole[:1])
        parts = [whole[:1], whole[1:2], whole[2:5], whole, ours]
        results = await gather(*(engine.infer({"x": x}) for x in parts))
        assert not copies
        for x in (whole[::2], torch.rand(2, width)):
            parts.append(x)
            results.append(await engine.infer({"x": x}))
        assert len(copies) == 2
    for x, outputs in zip(parts, results, strict=True):
        assert_array_equal(outputs["y"], 2 * np.asarray(x))
    assert harness.report().verdict == "passed"
