import contextlib
import gc
from pathlib import Path

import anyio
import numpy as np
import pytest

from tests.serving.python.support import ask, statistics
from tests.support import gather, until
from trt_async import Closed, Expired, InferenceError, Overloaded
from trt_async.serving.interface import Inference
from trt_async.serving.python.backend import messages
from trt_async.serving.python.backend.senders import Senders

#: It waits at a negative value. It answers with the number of the execution, and its size.
COUNTING = """
executions = 0
def execute(self, requests):
    self.executions += 1
    if x_of(requests[0]).min() < 0:
        tell("held")
        wait("go")
        tell(f"cancelled {requests[0].is_cancelled()}")
    return [answer([[self.executions, len(requests)]]) for request in requests]
"""
BATCHED = "max_batch_size: 4 dynamic_batching {}"


@contextlib.asynccontextmanager
async def held(served, repository):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(ask, served, [[-1]])
        await repository.wait("held")
        yield tasks
        repository.tell("go")


async def once_queued(served, repository, *requests):
    async def release():
        await until(lambda: statistics(served).queued == len(requests))
        repository.tell("go")

    async with held(served, repository) as tasks:
        tasks.start_soon(release)
        return [found[0] for found in await gather(*requests)]


@pytest.mark.parametrize(
    ("config", "ragged", "expected"),
    [
        (BATCHED, False, [[2, 2], [2, 2], [3, 2], [3, 2], [4, 1]]),
        (BATCHED, True, [[2, 2], [2, 2], [3, 3], [3, 3], [3, 3]]),
        ("max_batch_size: 4", False, [[number, 1] for number in range(2, 7)]),
    ],
    ids=["batched", "ragged", "alone"],
)
async def test_a_batch_has_like_shapes_and_few_enough_rows(
    dry, repository, config, ragged, expected
):
    tensors = f"""input {{ name: "x" data_type: TYPE_FP32 dims: -1 allow_ragged_batch: {ragged} }}
                  output {{ name: "y" data_type: TYPE_FP32 dims: -1 }}"""
    repository.add("m", COUNTING, config, tensors)
    async with repository.serving(dry) as served:
        shapes = [(1, 1), (2, 1), (2, 1), (1, 1), (1, 2)]
        requests = [ask(served, np.ones(shape)) for shape in shapes]
        assert await once_queued(served, repository, *requests) == expected
        assert statistics(served).executions == expected[-1][0]


async def test_the_most_urgent_goes_first(dry, repository):
    config = "max_batch_size: 1 dynamic_batching { priority_levels: 3 default_priority_level: 2 }"
    repository.add("m", COUNTING, config)
    async with repository.serving(dry) as served:
        requests = [ask(served, [[1]], priority=level) for level in (3, 0, 1, 2)]
        found = await once_queued(served, repository, *requests)
        assert [number for number, _ in found] == [5, 3, 2, 4]


async def test_what_expires_or_is_cancelled_or_refused_never_runs(dry, repository):
    policy = "default_queue_policy { allow_timeout_override: true max_queue_size: 1 }"
    repository.add("m", COUNTING, f"max_batch_size: 1 dynamic_batching {{ {policy} }}")
    async with repository.serving(dry) as served:
        await ask(served, [[1]])  # It is now known to be quick, so requests are sent ahead.
        async with held(served, repository):
            with pytest.raises(Expired):
                await ask(served, [[1]], timeout_us=1000)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(ask, served, [[1]])
                await until(lambda: statistics(served).queued)
                with pytest.raises(Overloaded, match="max_queue_size"):
                    await ask(served, [[1]])
                tasks.cancel_scope.cancel()
        assert await ask(served, [[1]]) == [[3, 1]]
        counts = statistics(served)
        assert (counts.expired, counts.cancelled, counts.queued, counts.running) == (1, 1, 0, 0)


async def test_a_model_sees_that_its_request_is_cancelled(dry, repository):
    methods = """
    def execute(self, requests):
        tell("held")
        while x_of(requests[0]) < 0 and not requests[0].is_cancelled():
            time.sleep(0.001)
        return [answer(x_of(requests[0]))]
    """
    repository.add("m", methods, "max_batch_size: 1")
    async with repository.serving(dry) as served:
        async with held(served, repository) as tasks:
            tasks.cancel_scope.cancel()
        assert await ask(served, [[5]]) == [[5]]


def test_a_cancellation_may_overtake_its_request_on_the_other_socket():
    senders = Senders(messages.Initialize({}, False, 0, 0))
    senders._cancel(messages.Cancel(2), [])
    senders._cancel(messages.Cancel(4), [])
    assert senders.begin(range(1, 4), 0).cancelled == {2}
    assert senders.begin(range(4, 6), 0).cancelled == {4}


def mapped_blocks():
    return Path("/proc/self/maps").read_text().count("trt-async-block")


@pytest.mark.parametrize("size", [1, 20_000])
async def test_nothing_waits_behind_an_instance_that_is_stuck(dry, repository, monkeypatch, size):
    for module in ("connection", "backend.blocks"):
        monkeypatch.setattr(f"trt_async.serving.python.{module}.KEPT", 0.01)
    gc.collect()
    before = mapped_blocks()
    methods = """
    def execute(self, requests):
        if x_of(requests[0])[0] < 0:
            wait("go")
        return [answer(x_of(requests[0])[:1])]
    """
    repository.add("m", methods, "instance_group { count: 2 }")
    async with repository.serving(dry) as served:
        found = []

        async def send(value):
            found.extend(await ask(served, np.full(size, value)))

        async with anyio.create_task_group() as tasks:
            for value in [*range(50), -1, *range(50, 100)]:
                tasks.start_soon(send, value)
            await until(lambda: len(found) == 100)
            repository.tell("go")
        assert sorted(found) == list(range(-1, 100))
        assert statistics(served).executions == 101
        await until(lambda: mapped_blocks() <= before)  # Including those that were taken back.


CONTROLS = """
control_input { name: "start" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] } }
control_input { name: "ready" control { kind: CONTROL_SEQUENCE_READY int32_false_true: [5, 6] } }
max_sequence_idle_microseconds: 600000000
"""
#: It keeps a total for each place in the batch, as the direct strategy allows.
BY_PLACE = """
totals = {}
def execute(self, requests):
    for place, request in enumerate(requests):
        get = lambda name: pb.get_input_tensor_by_name(request, name).as_numpy().item()
        if get("x") < 0:
            os._exit(1)
        if get("ready") == 6:
            self.totals[place] = (0 if get("start") else self.totals[place]) + get("x")
    return [answer([[self.totals.get(place, 0)]]) for place in range(len(requests))]
"""


async def step(served, key, x, **flags):
    return (await ask(served, [[x]], sequence_id=key, **flags))[0][0]


async def test_a_sequence_keeps_its_process_and_its_place(dry, repository):
    config = f"max_batch_size: 2 instance_group {{ count: 2 }} sequence_batching {{ {CONTROLS} }}"
    repository.add("m", BY_PLACE, config)
    async with repository.serving(dry) as served:
        for key in (1, 2, 3, 4):
            assert await step(served, key, 100 * key, sequence_start=True) == 100 * key
        with pytest.raises(Overloaded):
            await step(served, 5, 0, sequence_start=True)
        assert await gather(*[step(served, key, 1) for key in (4, 3, 2, 1)]) == [401, 301, 201, 101]
        assert await step(served, 4, 1, sequence_end=True) == 402
        assert await step(served, 5, 7, sequence_start=True) == 7

        with pytest.raises(InferenceError, match="exited with status 1"):
            await step(served, 1, -1)
        for key in (1, 3):
            with pytest.raises(Closed, match="this sequence is over"):
                await step(served, key, 1)
        assert await step(served, 2, 1) == 202


async def test_implicit_state_and_an_id_of_text(dry, repository):
    methods = """
    def execute(self, requests):
        get = lambda name: pb.get_input_tensor_by_name(requests[0], name).as_numpy()
        total = get("before") + get("x") * len(get("id").item())
        return [pb.InferenceResponse([pb.Tensor("y", total), pb.Tensor("after", total)])]
    """
    config = """sequence_batching { oldest { max_candidate_sequences: 2 }
        max_sequence_idle_microseconds: 600000000
        control_input { name: "id"
                        control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING } }
        state { input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: 1 } }"""
    repository.add("m", methods, config)
    async with repository.serving(dry) as served:
        for first, expected in ((True, 1), (False, 2)):
            for key in ("a", "abc"):
                fields = {"sequence_id": key, "sequence_start": first}
                found = await served.infer(Inference("m", 0, {"x": np.float32([1])}, **fields))
                assert {n: y.tolist() for n, y in found.outputs.items()} == {
                    "y": [expected * len(key)]
                }
