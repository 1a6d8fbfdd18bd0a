"""An ONNX axis with no range gets one from the requests, and its engine is rebuilt to widen it."""

import anyio
import numpy as np
import pytest
from tritonclient import grpc, http

from tests.serving.models.support import ask, serving
from tests.serving.processes import started
from tests.serving.repository.support import parameters, tensor, write
from tests.serving.repository.test_config import warmup
from tests.serving.test_check import check
from tests.support import gather, until
from trt_async import Expired, InvalidInput, InvalidModel, Overloaded, Unavailable, open_harness
from trt_async.serving import clock as server_clock
from trt_async.serving.interface import Inference
from trt_async.serving.models.widening import FAILURE_SECONDS, MOST_FAILURES

NEGATE = "g (float[n, length] x) => (float[n, length] y) { y = Neg(x) }"
OPEN = "max_batch_size: 2 " + tensor("input", "x", -1) + tensor("output", "y", -1)
FOUR = warmup("zero_data: true")


class Builds:
    """Stands in for ``Harness.load``, to note the length's range, and to hold up or fail builds."""

    def __init__(self):
        self.ranges, self.longest = [], None
        self.started, self.allowed = anyio.Event(), anyio.Event()
        self.allowed.set()

    def hold(self):
        self.started, self.allowed = anyio.Event(), anyio.Event()

    async def __call__(self, harness, file, **options):
        low, _, high = options["shapes"]["x"]
        self.ranges.append((low[1], high[1]))
        self.started.set()
        await self.allowed.wait()
        if self.longest and high[1] > self.longest:
            raise InvalidModel("the table is too short")
        return await harness.load(file, **options)


@pytest.fixture
async def builds():
    return Builds()


async def negates(served, length, **fields):
    x = np.arange(length, dtype="f")[None]
    np.testing.assert_array_equal(await ask(served, x, **fields), -x)


async def test_the_range_begins_with_the_first_request_and_doubles(harness, tmp_path, builds):
    async with serving(harness, source=write(tmp_path, OPEN, NEGATE), load=builds) as served:
        assert await served.is_ready("m")
        assert b"trt_async_model_ready" in await served.metrics()
        assert (builds.ranges, (await served.statistics())[0]["inference_count"]) == ([], 0)
        before = served.find("m")
        for length in 5, 5, 700, 6, 1024, 3, 2:
            await negates(served, length)
        assert served.find("m") == before
    assert builds.ranges == [(5, 5), (5, 1024), (2, 1024)]


async def test_a_warm_up_sample_gives_the_first_range(dry, tmp_path, builds):
    async with serving(dry, source=write(tmp_path, OPEN + FOUR, NEGATE), load=builds):
        assert builds.ranges == [(4, 4)]


async def test_a_model_with_no_configuration_may_have_open_axes(dry, tmp_path):
    async with serving(dry, source=write(tmp_path, None, NEGATE)) as served:
        assert served.find("m").inputs["x"].shape == (-1, -1)
        await negates(served, 3)


async def test_others_go_on_during_a_rebuild_and_none_is_lost(dry, tmp_path, builds):
    async def keep_asking():
        while not first.is_retired:
            await gather(*(negates(served, 4) for _ in range(8)))

    async with serving(dry, source=write(tmp_path, OPEN + FOUR, NEGATE), load=builds) as served:
        first = served.version("m", 1)
        builds.hold()
        async with anyio.create_task_group() as tasks:
            for length in 9, 10, 16:
                tasks.start_soon(negates, served, length)
            await builds.started.wait()
            await negates(served, 4)
            tasks.start_soon(keep_asking)
            builds.allowed.set()
        await negates(served, 4)
        await until(lambda: first.engines[0].closed)
    assert builds.ranges == [(4, 4), (4, 16)]


async def test_a_request_waits_only_for_its_timeout_but_the_build_goes_on(dry, tmp_path, builds):
    async with serving(dry, source=write(tmp_path, OPEN, NEGATE), load=builds) as served:
        builds.hold()
        with pytest.raises(Expired, match="being built"):
            await negates(served, 5, timeout_us=1000)
        builds.allowed.set()
        await negates(served, 5, timeout_us=60_000_000)
    assert builds.ranges == [(5, 5)]


async def test_a_failed_rebuild_fails_only_the_requests_that_needed_it(dry, tmp_path, builds):
    async def fails():
        with pytest.raises(InvalidModel, match=r"no engine could be built.*table is too short"):
            await negates(served, 100)

    builds.longest = 8
    async with serving(dry, source=write(tmp_path, OPEN + FOUR, NEGATE), load=builds) as served:
        await gather(fails(), fails(), negates(served, 4))
        await fails()
        assert builds.ranges == [(4, 4), (4, 128)]
        await negates(served, 7)
        assert await served.index() == [{"name": "m", "version": "1", "state": "READY"}]


async def test_failed_builds_are_bounded_and_then_forgotten(dry, tmp_path, builds, monkeypatch):
    builds.longest = 1
    async with serving(dry, source=write(tmp_path, OPEN, NEGATE), load=builds) as served:
        for length in range(2, 2 + MOST_FAILURES):
            with pytest.raises(InvalidModel, match="too short"):
                await negates(served, length)
        with pytest.raises(Overloaded, match=r"8 builds have failed.*too short"):
            await negates(served, 1)
        assert len(builds.ranges) == MOST_FAILURES
        later = server_clock.now() + FAILURE_SECONDS
        monkeypatch.setattr(server_clock, "now", lambda: later)
        await negates(served, 1)


@pytest.mark.parametrize(
    ("limit", "most"), [({"max-axis": "100"}, 100), ({"max-range-bytes": "512"}, 64)]
)
async def test_a_request_past_a_limit_builds_nothing(dry, tmp_path, builds, limit, most):
    source = write(tmp_path, OPEN + FOUR + parameters(limit), NEGATE)
    async with serving(dry, source=source, load=builds) as served:
        assert served.find("m").max_input_bytes == 2 * most * 4
        with pytest.raises(InvalidInput, match=f"parameter '{next(iter(limit))}'"):
            await negates(served, most + 1)
        await negates(served, most)
    assert builds.ranges == [(4, 4), (4, most)]


async def test_open_axes_of_one_name_may_differ(harness, tmp_path):
    graph = "g (float[n, w] x, float[n, w] z) => (float[n, ?] y) { y = Concat<axis=1>(x, z) }"
    async with serving(harness, source=write(tmp_path, None, graph)) as served:
        for x, z in (1, 1), (4, 4), (2, 3), (3, 3):
            inputs = {"x": np.ones((1, x), "f"), "z": np.ones((1, z), "f")}
            assert (await served.infer(Inference("m", 0, inputs))).outputs["y"].shape == (1, x + z)


async def test_a_file_that_has_changed_is_not_built_until_it_is_loaded(dry, tmp_path, builds):
    source = write(tmp_path, OPEN, NEGATE)
    options = {"mode": "explicit", "load_models": ["m"], "load": builds}
    async with serving(dry, source=source, **options) as served:
        await negates(served, 5)
        write(tmp_path, OPEN, NEGATE.replace("Neg", "Identity"))
        with pytest.raises(Unavailable, match="its files have changed"):
            await negates(served, 6)
        await served.load("m")
        assert builds.ranges == [(5, 5), (5, 5)]
        assert (await ask(served, np.ones((1, 6), "f"))).tolist() == [[1] * 6]


async def test_a_restart_asks_for_the_last_ranges_if_they_can_be_built(tmp_path, builds):
    source = write(tmp_path / "models", OPEN, NEGATE)

    async def run(*lengths):
        builds.ranges.clear()
        async with (
            open_harness(backend="dry-run", cache=tmp_path / "cache") as harness,
            serving(harness, source=source, load=builds) as served,
        ):
            for length in lengths:
                await negates(served, length)
        return builds.ranges

    assert await run(5, 20) == [(5, 5), (5, 32)]
    assert await run(9, 32) == [(5, 32)]
    builds.longest = 8
    assert await run(3) == [(5, 32), (3, 3)]


def test_the_check_accepts_an_open_axis(tmp_path):
    status, said = check(f"--model-repository={write(tmp_path, OPEN, NEGATE).path}")
    assert (status, "ok: model 'm'" in said) == (0, True)


@pytest.mark.parametrize("workers", [0, 1])
def test_both_transports_admit_requests_up_to_the_limit(tmp_path, workers):
    longest = 1 << 19  # With this budget, that is over the least limit on a message.
    source = write(tmp_path, OPEN + parameters({"max-axis": str(longest)}), NEGATE)
    flags = (f"--workers={workers}", "--grpc-port=0", "--budget=24MiB")
    with started(f"--model-repository={source.path}", *flags) as server:
        for module, port, lengths in (
            (grpc, server.grpc_port, (5, 5, longest, 700)),
            (http, server.port, (2, longest, 5)),
        ):
            with module.InferenceServerClient(f"127.0.0.1:{port}") as client:
                for length in lengths:
                    x = np.arange(length, dtype="f")[None]
                    given = module.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
                    np.testing.assert_array_equal(client.infer("m", [given]).as_numpy("y"), -x)
