"""Calls to other models, and decoupled responses."""

import anyio
import numpy as np
import pytest

from tests import models
from tests.serving.python.support import ask, statistics
from tests.support import gather, until
from trt_async import InferenceError, InvalidInput, read
from trt_async.events import Leased, Submitted
from trt_async.serving.interface import RESPONSE_OVERHEAD, RESPONSE_WINDOW, Inference

DECOUPLED = "model_transaction_policy { decoupled: true }"

#: It counts up to its input.
COUNTER = """
def execute(self, requests):
    sender = requests[0].get_response_sender()
    for number in range(int(x_of(requests[0])[0])):
        with (SIGNALS / "sent").open("a") as file: file.write(".")
        if sender.is_cancelled():
            tell("cancelled")
            break
        sender.send(answer([number]))
    sender.send(flags=FINAL)
"""


def forwarding(callee, before="pass"):
    return f"""
    def execute(self, requests):
        {before}
        response = call({callee!r}, x_of(requests[0])).exec()
        return [pb.InferenceResponse(response.output_tensors(), response.error())]
    """


async def stream(served, x, model="m", respond=None):
    found = []

    async def keep(response):
        found.append(str(response) if isinstance(response, Exception) else response.outputs["y"][0])

    last = await served.infer(Inference(model, 0, {"x": np.float32(x)}, respond=respond or keep))
    return found + [y[0] for y in last.outputs.values()]


async def test_calls_overlap_and_a_failure_is_a_response(dry, repository):
    methods = """
    async def execute(self, requests):
        x = x_of(requests[0])
        calls = [call("double", x), call("absent", x), call("double", np.int8(x))]
        good, *bad = await asyncio.gather(*[each.async_exec() for each in calls])
        codes = [pb.TritonError.NOT_FOUND, pb.TritonError.INVALID_ARG]
        assert [each.error().code() for each in bad] == codes and not good.has_error()
        assert pb.is_model_ready("double") and not pb.is_model_ready("double", "2")
        return [answer(np.from_dlpack(pb.get_output_tensor_by_name(good, "y")) + 1)]
    """
    repository.add("m", methods)
    repository.add("double")
    async with repository.serving(dry) as served:
        assert await ask(served, [1, 2]) == [3, 5]
        assert await ask(served, np.arange(50_000)) == list(range(1, 100_000, 2))


async def test_an_engine_reads_a_large_tensor_where_the_instance_wrote_it(harness, repository, log):
    (folder := repository.path / "engine" / "1").mkdir(parents=True)
    models.save(folder, "g (float[30000] x) => (float[30000] y) { y = Neg(x) }", "model.onnx")
    repository.add("m", forwarding("engine"))

    def is_read_in_place():
        events = list(read(log))
        shared = {e.block for e in events if isinstance(e, Leased) and e.purpose == "shared"}
        return any(isinstance(e, Submitted) and shared.intersection(e.uses) for e in events)

    async with repository.serving(harness) as served:
        with anyio.fail_after(60):
            for value in range(10**6):
                assert await ask(served, np.full(30_000, value)) == [-value] * 30_000
                if value > 8 and is_read_in_place():
                    break


async def test_an_instance_may_have_only_so_many_calls_open(dry, repository, monkeypatch):
    monkeypatch.setattr("trt_async.serving.python.calls.MAX_CALLS", 2)
    methods = """
    async def execute(self, requests):
        *held, refused = [call("held", x_of(requests[0])).async_exec() for _ in range(3)]
        assert (await refused).error().message() == "this instance has 2 calls open"
        tell("go")
        return [answer([(await each).has_error() for each in held])]
    """
    repository.add("m", methods)
    repository.add("held", "def execute(self, requests): return [wait('go') or answer([0])]")
    async with repository.serving(dry) as served:
        with anyio.fail_after(60):
            assert await ask(served) == [0, 0]


async def test_a_cycle_is_an_error(dry, repository):
    for name, callee in {"a": "b", "b": "a", "m": "m"}.items():
        repository.add(name, forwarding(callee, f"tell({name!r}); wait({callee!r})"))
    async with repository.serving(dry) as served:
        with pytest.raises(InvalidInput, match="'m' -> 'm' form a cycle"):
            await ask(served)
        # Each is executing before the other calls it, so neither call is behind its own caller.
        for error in await gather(ask(served, model="a"), ask(served, model="b")):
            assert "form a cycle" in str(error)
        with pytest.raises(InvalidInput, match="'b' -> 'a' -> 'b' form a cycle"):
            await ask(served, model="a")


async def test_a_model_may_load_another_but_not_itself(dry, repository):
    repository.add("m", forwarding("double", "pb.load_model(requests[0].request_id())"))
    repository.add("double")
    async with repository.serving(dry, mode="explicit", load_models=["m"]) as served:
        assert await ask(served, id="double") == [2]
        with pytest.raises(InferenceError, match="'m' -> 'm' form a cycle"):
            await ask(served, id="m")


async def test_any_number_of_responses_come_in_order(dry, repository):
    repository.add("m", COUNTER, DECOUPLED)
    async with repository.serving(dry) as served:
        counts = [0, 1, 700]
        found = await gather(*[stream(served, [count]) for count in counts])
        assert found == [list(range(count)) for count in counts]
        with pytest.raises(InvalidInput, match="decoupled"):
            await ask(served)


async def test_coroutines_answer_together_and_may_fail(dry, repository):
    methods = """
    met = None
    async def execute(self, requests):
        sender, x = requests[0].get_response_sender(), x_of(requests[0])
        self.met = self.met or asyncio.Barrier(3)
        await self.met.wait()
        sender.send(pb.InferenceResponse(error=pb.TritonError("not yet")))
        if x:
            sender.send(answer([1 / int(x[0] - 1)]), FINAL)
    """
    repository.add("m", methods, DECOUPLED)
    async with repository.serving(dry) as served:
        forgotten, raised, answered = await gather(*[stream(served, [x]) for x in range(3)])
        assert "had not sent TRITONSERVER_RESPONSE_COMPLETE_FINAL" in str(forgotten)
        assert "ZeroDivisionError" in str(raised)
        assert answered == ["model 'm': not yet", 1]


def sent(repository):
    path = repository.path.parent / "sent"
    return path.stat().st_size if path.exists() else 0


@pytest.mark.parametrize("model", ["m", "relay"])
async def test_a_model_waits_for_a_slow_reader_until_that_leaves(dry, repository, model):
    relay = """
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        for response in call("m", x_of(requests[0])).exec(decoupled=True):
            if sender.is_cancelled():
                break
            if response.output_tensors():
                sender.send(response)
        sender.send(flags=FINAL)
    """
    repository.add("m", COUNTER, DECOUPLED)
    repository.add("relay", relay, DECOUPLED)
    repository.add("other")
    window = RESPONSE_WINDOW // RESPONSE_OVERHEAD
    async with repository.serving(dry) as served:
        assert await stream(served, [600], model) == list(range(600))
        (repository.path.parent / "sent").unlink()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(stream, served, [10**9], model, lambda _: anyio.sleep_forever())
            await until(lambda: sent(repository) >= window - 2)
            for _ in range(300):
                assert await ask(served, model="other") == [2]
            assert sent(repository) <= (3 if model == "relay" else 1) * (window + 1)
            tasks.cancel_scope.cancel()
        await repository.wait("cancelled")
        assert await stream(served, [2], model) == [0, 1]
        assert statistics(served).running == 0
