"""What a front end expects an answer to be, before the request runs."""

import asyncio

import pytest
from numpy.testing import assert_array_equal

from tests.serving.frontends.support import ask, filled, linked
from tests.serving.models.support import Shelf, engine_of, serving, spec_of
from tests.support import logged, until
from trt_async import Expired
from trt_async.events import Inferred
from trt_async.execution.instance import Instance
from trt_async.serving.interface import Inference

OUTER = """m (float[n, t] x) => (float[n, a, b] y) <int64[1] one = {1}, int64[1] two = {2}> {
    row = Unsqueeze(x, one)  column = Unsqueeze(x, two)  y = Mul(row, column) }"""
ONE_LANE = {"joined": True, "options": {"lanes": 1}}


@pytest.mark.parametrize("joined", [True, False])
async def test_the_engine_says_how_large_an_answer_will_be(harness, log, tmp_path, joined):
    spec = spec_of(tmp_path, OUTER, joined=joined)
    async with serving(harness, spec) as served, linked(served) as ends:
        for rows, length in [(1, 3), (3, 7), (4, 4), (2, 4)]:
            request = Inference("m", 0, {"x": filled(0, rows, length)})
            assert (await ends.proxy.expect(request)).shapes == {"y": (rows, length, length)}
    assert not logged(harness, log, Inferred)


async def test_a_request_for_the_latest_is_answered_though_news_of_a_swap_is_late(dry, tmp_path):
    shelf = Shelf(m=[spec_of(tmp_path, OUTER)])
    options = {"source": shelf, "mode": "explicit", "load_models": ["m"]}
    async with serving(dry, **options) as served, linked(served) as ends:
        ends.proxy._transport.pause_reading()
        shelf["m"] = [spec_of(tmp_path, OUTER, 2)]
        await served.load("m")
        task = asyncio.create_task(ask(ends, x := filled(0, 1, 5)))
        await asyncio.sleep(0)
        ends.proxy._transport.resume_reading()
        assert_array_equal((await task)["y"], x[:, None] * x[:, :, None])


async def test_new_shapes_keep_their_timeouts_and_pile_up_no_tasks(
    dry, tmp_path, paused, monkeypatch
):
    measured, measure = [], Instance.output_shapes
    async with serving(dry, spec_of(tmp_path, OUTER, **ONE_LANE)) as served, linked(served) as ends:
        monkeypatch.setattr(Instance, "output_shapes", lambda *a: measured.append(0) or measure(*a))
        with paused():
            first = asyncio.create_task(ask(ends, filled(0)))
            await until(lambda: engine_of(dry).statistics().running)
            late = [ask(ends, filled(0, 1, 5 + n % 4), timeout_us=10_000) for n in range(40)]
            errors = await asyncio.gather(*late, return_exceptions=True)
            assert set(map(type, errors)) == {Expired}
        await first
        await ask(ends, filled(0))
        assert len(measured) == 1
