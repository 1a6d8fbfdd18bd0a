"""The audit of an engine that takes bundles as a step of an ensemble."""

import pytest
from numpy.testing import assert_array_equal

import trt_async
from tests.audited import ROW_FAULTS, answer_to, leaky, mixed, text, unmasked
from tests.serving.ensembles.support import ROWS, XY, chain, step
from tests.serving.frontends.support import ask
from tests.serving.python.support import DOUBLE, statistics
from tests.serving.python.test_bundles import (
    BATCHED,
    ECHO,
    add_ensemble,
    configure,
    serving,  # noqa: F401
    singly,  # noqa: F401
)
from tests.serving.repository.support import parameters, tensor
from tests.support import gather, logged
from trt_async.events import Audited, Inferred, Mismatched

# ruff: noqa: F811


@pytest.fixture
async def dry(log):
    """Its log may fail."""
    async with trt_async.open_harness(log, backend="dry-run") as harness:
        yield harness


@pytest.mark.parametrize("fault", [None, *ROW_FAULTS])
async def test_an_engine_in_a_chain_is_audited(serving, repository, dry, log, singly, fault):
    repository.add("first", ECHO, BATCHED, XY)
    folder = configure(repository, "engine", BATCHED)
    leaky(folder, fault or "others").rename(folder / "model.onnx")
    repository.add("last", DOUBLE, BATCHED, XY)
    add_ensemble(repository, chain("first", "engine", "last"))
    inputs = mixed(11, (1, 6) if fault else ())
    async with serving() as ends:
        for _ in range(8):
            found = await gather(*[ask(ends, x) for x in inputs])
            assert_array_equal([each["y"] for each in found], [2 * x for x in inputs])
        del found
        assert statistics(ends.served, "engine").requests == 88
    sizes = [len(event.requests) for event in logged(dry, log, Inferred)]
    if fault:
        assert logged(dry, log, Mismatched)
        assert set(sizes) == {1}
    else:
        assert len(logged(dry, log, Audited)) >= 3
        assert max(sizes[-4:]) == 4
        assert singly == []


async def test_a_padded_bundle_that_fails_its_audit_runs_unpadded(serving, repository, dry, log):
    lengths = '{"axis": 1, "sizes": [8, 16, 32], "fill": {"x": 0}}'
    config = BATCHED + parameters({"lengths": lengths, "axes": "t:1,8,32"})
    unmasked(folder := configure(repository, "engine", config)).rename(folder / "model.onnx")
    ids = 'input { name: "x" data_type: TYPE_INT64 dims: -1 }'
    outputs = tensor("output", "y", 1) + tensor("output", "each", -1)
    add_ensemble(repository, [step("engine", "x", "y each=each")], ROWS + ids + outputs)
    inputs = [text(5, 2 if at == 1 else None) + 100 * (at > 1) * at for at in range(7)]
    async with serving() as ends:
        for _ in range(2):
            found = await gather(*[ask(ends, x) for x in inputs])
            assert [each["y"].tolist() for each in found] == [answer_to(x) for x in inputs]
            assert [each["each"].tolist() for each in found] == [x.tolist() for x in inputs]
    assert logged(dry, log, Mismatched)
