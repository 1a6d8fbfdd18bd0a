"""What goes wrong for some requests of a bundle reaches no others, and leaves nothing behind."""

import anyio
import numpy as np
import pytest

from tests import models
from tests.runtime.conftest import paused  # noqa: F401
from tests.serving.ensembles.support import ROWS, XY, chain
from tests.serving.frontends.support import ask, filled, linked, pinned, taken
from tests.serving.python.support import DOUBLE, statistics
from tests.serving.python.test_bundles import (
    BATCHED,
    add_chain,
    add_engine,
    add_ensemble,
    check,
    configure,
    send,
    serving,  # noqa: F401
    singly,  # noqa: F401
)
from tests.serving.repository.support import tensor
from tests.support import gather, logged, until
from trt_async import Error
from trt_async.events import InstanceChanged, PipelineEnded
from trt_async.serving.interface import TooLarge

# ruff: noqa: F811


def out_of_memory(*arguments, **options):
    raise MemoryError


@pytest.mark.parametrize(
    "place",
    [
        "serving.models.ensembles.run.Tensors.copy",
        "serving.models.ensembles.run.Tensors.put",
        "serving.models.adapter.Adapter.reshape_outputs",
        "serving.python.tensors.pack",
        "serving.python.tensors.unpack",
        "tensors.stack.Stack.concatenated",
        "tensors.call.Call.take_outputs",
        "serving.frontends.submissions.pack_part",
        "serving.models.trips.tensor_of",
    ],
)
async def test_an_unexpected_exception_fails_only_its_own_requests(
    serving, repository, dry, log, monkeypatch, place
):
    add_chain(repository)
    if place.endswith("tensor_of"):  # Requests go on alone to a step that may refuse some.
        policy = "dynamic_batching { default_queue_policy { max_queue_size: 3 } }"
        repository.add("last", DOUBLE, ROWS + policy, XY)
    async with serving() as ends:
        with monkeypatch.context() as patch, anyio.fail_after(10):
            patch.setattr(f"trt_async.{place}", out_of_memory)
            found = await gather(*send(ends, *range(4)))
        if place.endswith("copy"):  # Their bundle was declined, and one request makes no copy.
            assert {type(each) for each in found} == {dict}
        else:
            for each in found:
                assert isinstance(each, Error)
                assert "MemoryError" in str(each)
        await check(send(ends, *range(3)), -4)
        admission = ends.served.version("m", 0).engines[0]._admission
        assert admission.free == admission._size
        assert statistics(ends.served).running == 0
    assert len(logged(dry, log, PipelineEnded)) == 7
    assert "crashed" not in {event.outcome for event in logged(dry, log, InstanceChanged)}


async def test_a_request_runs_if_there_is_no_memory_to_withdraw_it(
    serving, repository, paused, monkeypatch
):
    add_engine(repository)
    add_ensemble(repository, chain("engine"))
    async with serving() as ends:
        with paused():
            running = send(ends, "a")
            await until(lambda: statistics(ends.served, "engine").running)
            waiting = send(ends, *range(4))
            await until(lambda: statistics(ends.served, "engine").queued == 4)
            monkeypatch.setattr(np, "delete", out_of_memory)
            waiting[2].cancel()
            with anyio.fail_after(10):
                await until(lambda: taken(ends) == 4)
        await check(running, -1)
        await check(waiting, -1, but=[2])


async def test_an_engines_bundle_gets_its_replies_if_its_outputs_cannot_be_copied(
    serving, repository, monkeypatch
):
    graph = "g (float[n, 4] x) => (int64[2, found] y) { y = NonZero(x) }"
    models.save(configure(repository, "m", ""), graph, "model.onnx")
    async with serving() as ends:
        # The first request gives the open axis a range, and does not count towards pinning.
        await ask(ends, filled(1))
        await pinned(ends, filled(1))
        for place in "frontends.submissions.Submission._place", "models.bundles.Gathering._misfits":
            with monkeypatch.context() as patch, anyio.fail_after(10):
                patch.setattr(f"trt_async.serving.{place}", out_of_memory)
                with pytest.raises(Error, match="MemoryError"):
                    await ask(ends, filled(0))
            assert (await ask(ends, filled(0)))["y"].shape == (2, 3)


async def test_an_answer_that_is_too_large_fails_no_other_of_its_bundle(dry, repository):
    methods = """
    def execute(self, requests):
        text = lambda each: np.array([[b"a" * int(each.request_id())]], object)
        return [pb.InferenceResponse([pb.Tensor("y", text(each))]) for each in requests]
    """
    output = 'output { name: "y" data_type: TYPE_STRING dims: 1 }'
    repository.add("m", methods, BATCHED, tensor("input", "x", 4) + output)
    async with repository.serving(dry) as served, linked(served, 1 << 20) as ends:
        found = await gather(*send(ends, 1, 2 << 20, 3))
    assert [type(each) for each in found] == [dict, TooLarge, dict]


@pytest.mark.parametrize("place", ["Visit.stage", "PipelineEnded"])
async def test_requests_have_their_replies_even_if_they_cannot_be_put_on_record(
    serving, repository, monkeypatch, place
):
    add_engine(repository)
    add_ensemble(repository, chain("engine"))
    async with serving() as ends:
        with monkeypatch.context() as patch, anyio.fail_after(10):
            patch.setattr(f"trt_async.serving.models.stages.{place}", out_of_memory)
            await gather(*send(ends, *range(4)))
        await check(send(ends, *range(4)), -1)


async def test_a_request_whose_model_has_become_an_engine_is_no_pipeline(
    serving, repository, dry, log
):
    """Its front end has yet to hear of the change."""
    repository.add("m", DOUBLE, BATCHED, XY)
    async with serving(mode="explicit", load_models=["m"]) as ends:
        ends.served.on_change.pop()
        (repository.path / "m" / "1" / "model.py").unlink()
        add_engine(repository)
        for name in "config.pbtxt", "1/model.onnx":
            (repository.path / "engine" / name).rename(repository.path / "m" / name)
        await ends.served.load("m")
        await check(send(ends, 0, 1), -1)
        assert ends.served.report().requests.total == 2
    assert not logged(dry, log, PipelineEnded)
