"""One model's mistakes, and the other models."""

import os
import signal
from unittest.mock import Mock

import anyio
import numpy as np
import pytest

from tests.serving.python.support import DOUBLE, ask, open_files, statistics
from tests.support import gather, until
from trt_async import InferenceError, InvalidInput, InvalidModel
from trt_async.serving.interface import Inference
from trt_async.serving.python import metrics


def relaying(callee, before="pass"):
    """It passes its own sequence on."""
    return f"""
    def execute(self, requests):
        {before}
        response = pb.InferenceRequest(
            "", requests[0].correlation_id(), requests[0].inputs(), [], {callee!r}, flags=1
        ).exec()
        return [pb.InferenceResponse(response.output_tensors(), response.error())]
    """


async def test_a_cycle_of_sequences_is_an_error(dry, repository):
    for name, callee in ("ab", "ba"):
        repository.add(name, relaying(callee), "sequence_batching {}")
    async with repository.serving(dry) as served:
        with anyio.fail_after(60), pytest.raises(InvalidInput, match="'b' -> 'a' -> 'b' form a"):
            await ask(served, model="a", sequence_id=7, sequence_start=True)


async def test_a_model_cannot_unload_one_that_waits_for_it(dry, repository):
    repository.add("m", relaying("inner"))
    repository.add("inner", relaying("absent", "pb.unload_model('m')"))
    async with repository.serving(dry, mode="explicit", load_models=["*"]) as served:
        with anyio.fail_after(60), pytest.raises(InferenceError, match="form a cycle"):
            await ask(served)
        assert await served.is_ready("m")


async def test_models_that_load_each_other_as_they_start_do_not_hang(dry, repository):
    for name, other in ("ab", "ba"):
        repository.add(name, f"def initialize(self, args): pb.load_model({other!r}){DOUBLE}")
    async with repository.serving(dry, mode="explicit") as served:
        with anyio.fail_after(60), pytest.raises(InvalidModel, match="form a cycle"):
            await served.load("a")


async def test_answers_that_are_kept_hold_few_descriptors(dry, repository):
    repository.add("m")
    async with repository.serving(dry) as served:
        before = open_files()
        requests = [Inference("m", 0, {"x": np.full(9000, value, "f")}) for value in range(400)]
        kept = [await served.infer(request) for request in requests]
        assert open_files() - before < 200
        assert all((each.outputs["y"] == 2 * value).all() for value, each in enumerate(kept))


async def test_replies_that_are_not_read_hold_few_descriptors(dry, repository):
    methods = """
    async def execute(self, requests):
        calls = [call("large", np.float32([value])).async_exec() for value in range(1500)]
        (SIGNALS / "pid").write_text(str(os.getpid()))
        tell("stopping")
        os.kill(os.getpid(), __import__("signal").SIGSTOP)
        found = [pb.get_output_tensor_by_name(await each, "y").as_numpy() for each in calls]
        return [answer([y[-1] for y in found])]
    """
    large = "def execute(self, r): wait('stopping'); return [answer(np.full(9000, x_of(r[0])))]"
    repository.add("m", methods)
    repository.add("large", large)

    async def count():
        await until(lambda: statistics(served, "large").requests == 1500)
        files = open_files()
        os.kill(int((repository.path.parent / "pid").read_text()), signal.SIGCONT)
        return files

    async with repository.serving(dry) as served:
        before = open_files()
        found, files = await gather(ask(served), count())
        assert found == list(range(1500))
        assert files - before < 1000


async def test_a_model_that_makes_too_many_series_leaves_room_for_others(
    dry, repository, monkeypatch
):
    monkeypatch.setattr(metrics, "MAX_SERIES", 20)
    methods = """
    def execute(self, requests):
        family = pb.MetricFamily(requests[0].request_id(), "", pb.MetricFamily.COUNTER)
        for number in range(int(x_of(requests[0])[0])):
            family.Metric(labels={"n": number}).increment(1)
        return [answer([0])]
    """
    repository.add("m", methods)
    repository.add("other", methods)
    async with repository.serving(dry) as served:
        with pytest.raises(InferenceError, match="20 series"):
            await ask(served, [20], id="many")
        await ask(served, [19], id="many")  # It has these already.
        await ask(served, [19], "other", id="_total")
        assert b'\n_total{n="18"} 1.0' in await served.metrics()


async def test_a_replacement_is_tried_again_whatever_kept_it_from_starting(
    dry, repository, monkeypatch
):
    repository.add("m", "def execute(self, r): return [answer(x_of(r[0]) or os._exit(1))]")
    async with repository.serving(dry) as served:
        with monkeypatch.context() as exhausted:
            thread = Mock(side_effect=RuntimeError("can't start new thread"))
            exhausted.setattr("trt_async.serving.python.processes.threading", Mock(Thread=thread))
            with pytest.raises(InferenceError):
                await ask(served, [0])
            await until(lambda: not served.version("m", 0).ready)
        await until(lambda: statistics(served).lanes)
        assert await ask(served) == [1]
