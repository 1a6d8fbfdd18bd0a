"""Requests to a model that generates, and to one with constants, with no transport."""

import contextlib

import anyio
import numpy as np
import pytest

from tests.serving.generation.support import (
    COUNTER,
    ENDLESS,
    LONGEST,
    STEPPED,
    generated,
    inputs,
    open_sequences,
    repository,
    tokens,
    with_ensemble,
)
from tests.serving.models.support import serving
from tests.support import gather, until
from trt_async import InvalidInput, Overloaded
from trt_async.serving.interface import Inference

PROMPTS = [([5], 1), ([1, 2, 3], 40), ([9] * 8, 0), ([7, 7], 96), ([5], 2)]


async def test_concurrent_requests_each_get_their_own_steps(harness, tmp_path):
    stop = tokens(*PROMPTS[0])[3], tokens(*PROMPTS[1])[0]
    source = repository(tmp_path, stop="next:{},{}".format(*stop))
    async with serving(harness, source=source) as served:
        found = await gather(*(generated(served, inputs(*each)) for each in PROMPTS))
        assert found == [tokens(*each, stop=stop) for each in PROMPTS]
        assert {1, 4, 12} <= set(map(len, found))
        assert open_sequences(served.version("m", 0)) == 0
        (statistics,) = await served.statistics("m")
        assert statistics["inference_stats"]["success"]["count"] == len(PROMPTS)


async def test_a_request_may_ask_for_fewer_steps_and_outputs(dry, tmp_path):
    places = []

    async def respond(answer):
        places.append({name: x.tolist() for name, x in answer.outputs.items()})

    async with serving(dry, source=repository(tmp_path)) as served:
        fields = {"parameters": {"steps": 2}, "respond": respond}
        await served.infer(Inference("m", 0, inputs([1, 2], 3), ("place",), **fields))
    assert places == [{"place": [[1]]}, {"place": [[2]]}]


@pytest.mark.parametrize(
    ("changes", "steps", "cause"),
    [
        ({}, 13, "'steps' must be from 1 to 12, got 13"),
        ({}, 0, "'steps' must be from 1 to 12, got 0"),
        ({}, True, "'steps' must be int"),
        ({"bias": None}, 1, "expected .*'bias'"),
        ({"bias": np.int64([[1, 2]])}, 1, "'bias'"),
        (inputs([1] * 9, 0), 1, "'ids'"),
    ],
)
async def test_a_bad_request_is_refused_once_and_leaves_nothing_open(
    dry, tmp_path, changes, steps, cause
):
    given = {name: x for name, x in (inputs([1], 1) | changes).items() if x is not None}
    async with serving(dry, source=repository(tmp_path)) as served:
        with pytest.raises(InvalidInput, match=f"model 'm': .*{cause}"):
            await generated(served, given, parameters={"steps": steps})
        assert open_sequences(served.version("m", 0)) == 0
        page = (await served.metrics()).decode()
        assert 'trt_async_refused_total{reason="invalid"} 1.0' in page


async def test_the_end_of_the_cache_is_an_error_after_the_steps_that_fit(dry, tmp_path):
    async with serving(dry, source=repository(tmp_path, steps="100")) as served:
        with pytest.raises(InvalidInput, match=str(LONGEST)):
            await generated(served, inputs([1, 2], 3), found := [])
        assert found == tokens([1, 2], 3, LONGEST - 1)
        assert open_sequences(served.version("m", 0)) == 0


class Reader:
    """It takes one response of the counter, and no other until it is told to go on."""

    def __init__(self):
        self.counts, self.go, self.scope = [], anyio.Event(), anyio.CancelScope()

    async def read(self, served, steps):
        async def respond(answer):
            self.counts.append(answer.outputs["y"][0, -1])
            await self.go.wait()

        fields = {"parameters": {"steps": steps}, "respond": respond}
        with self.scope:
            await served.infer(Inference("m", 0, {"x": np.float32([[1]])}, **fields))


@contextlib.asynccontextmanager
async def stalled(served, steps=10**9):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon((reader := Reader()).read, served, steps)
        await until(lambda: reader.counts)
        yield reader


async def test_a_stalled_reader_holds_back_only_its_own_sequence(dry, tmp_path):
    async with serving(dry, source=repository(tmp_path, ENDLESS, COUNTER)) as served:
        version = served.version("m", 0)
        async with stalled(served) as slow:
            async with stalled(served, 200) as quick:
                with pytest.raises(Overloaded, match="max_sequences"):
                    await Reader().read(served, 1)
                quick.go.set()
            assert (quick.counts, slow.counts) == ([*range(1, 201)], [1])
            assert version.engines[0].statistics().requests < 300
            slow.scope.cancel()
        assert open_sequences(version) == 0
        assert version.tally.failed == {"REJECTED": 1, "CANCELED": 1}


@pytest.mark.parametrize("leaves", [False, True])
@pytest.mark.parametrize("change", ["unload", "load"])
async def test_a_retired_version_closes_once_its_requests_have_ended(dry, tmp_path, change, leaves):
    options = {"mode": "explicit", "load_models": ["m"]}
    async with serving(dry, source=repository(tmp_path, ENDLESS, COUNTER), **options) as served:
        old = served.version("m", 0)
        async with stalled(served, 100) as reader:
            repository(tmp_path, ENDLESS, COUNTER, steps="5")
            await getattr(served, change)("m")
            assert (old.is_retired, open_sequences(old)) == (True, 1)
            (reader.scope.cancel if leaves else reader.go.set)()
        assert reader.counts == ([1] if leaves else [*range(1, 101)])
        await until(lambda: old.engines[0].closed)
        assert open_sequences(old) == 0


async def test_an_ensemble_gives_an_encoders_output_to_a_decoder(harness, tmp_path):
    given = inputs([1, 2], 3)
    given["seed"] = given.pop("bias")
    async with serving(harness, source=with_ensemble(tmp_path)) as served:
        found = await generated(served, given, model="both", parameters={"steps": 5})
    assert found == tokens([1, 2], 6, 5)


async def test_a_sequence_gets_its_constants_from_the_request_that_starts_it(dry, tmp_path):
    async def step(key, token, at, bias=None, start=False):
        given = {"ids": [token], "at": [at]} | ({} if bias is None else {"bias": [bias]})
        arrays = {name: np.int64([x]) for name, x in given.items()}
        answer = await served.infer(
            Inference("m", 0, arrays, sequence_id=key, sequence_start=start)
        )
        return answer.outputs["next"].item()

    idle = "sequence_batching { max_sequence_idle_microseconds: 600000000 }"
    async with serving(dry, source=repository(tmp_path, STEPPED, config=idle)) as served:
        with pytest.raises(InvalidInput, match="'bias'"):
            await step(1, 5, 0, start=True)
        firsts = {bias: await step(bias, 5, 0, bias, start=True) for bias in (10, 20)}
        with pytest.raises(InvalidInput, match="'bias' is a constant"):
            await step(10, 5, 1, 10)
        for bias, first in firsts.items():
            assert [first, await step(bias, first, 1)] == tokens([5], bias, 2)
