"""A served model's audit, for requests that lie in a front end's shared memory."""

from numpy.testing import assert_array_equal

import trt_async
from tests.audited import leaky, mixed
from tests.serving.frontends.support import ask, linked, pinned
from tests.serving.models.support import engine_of, serving
from tests.support import gather, logged
from trt_async.events import Inferred
from trt_async.runtime.auditor import Auditor
from trt_async.serving.models import ModelSpec


async def test_a_bundle_gets_no_wrong_answer(log, tmp_path, monkeypatch):
    spec = ModelSpec("m", 1, leaky(tmp_path), {"max_batch": 4})
    counts, audit, inputs = [], Auditor.audit, mixed(4)

    def counting(auditor, instance, layout, parts, runs):
        counts.extend(call.count for call, _, _ in parts)
        return audit(auditor, instance, layout, parts, runs)

    monkeypatch.setattr(Auditor, "audit", counting)
    async with (
        trt_async.open_harness(log, backend="dry-run") as harness,
        serving(harness, spec) as served,
        linked(served) as ends,
    ):
        await pinned(ends, inputs[0])
        before = engine_of(harness).statistics().requests
        for _ in range(3):
            answers = await gather(*(ask(ends, x) for x in inputs))
            assert_array_equal([outputs["y"] for outputs in answers], inputs)
            del answers
        assert counts == [4]
        assert {len(event.requests) for event in logged(harness, log, Inferred)} == {1}
        (statistics,) = await served.statistics()
        assert statistics["inference_count"] == statistics["execution_count"] == before + 12
    assert [finding.check for finding in trt_async.check(log).findings] == ["mismatch"]
