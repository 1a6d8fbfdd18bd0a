import functools
import gc

import pytest
from hypothesis import settings

import trt_async
from tests import models
from tests.support import settled
from trt_async.backends import why_no_gpu
from trt_async.backends.nvidia import leaks

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

no_gpu = functools.cache(why_no_gpu)


def pytest_collection_finish():
    """Otherwise each full collection would visit every test and library, and stall every thread."""
    gc.collect()
    gc.freeze()


def pytest_generate_tests(metafunc):
    marked = metafunc.definition.get_closest_marker("both_loops")
    if marked and "anyio_backend" in metafunc.fixturenames:
        metafunc.parametrize("anyio_backend", ["asyncio", "trio"])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and no_gpu():
        pytest.skip("needs a GPU: " + no_gpu().split(" (")[0])


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    """For the fixtures that outlive a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRT_ASYNC_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Each test has an empty cache of its own, and so do the programs that it starts."""
    monkeypatch.setenv("TRT_ASYNC_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    leaks.left_behind.clear()  # Or it would not read kernels from there for long.
    leaks.closed_graphs.clear()
    return folder


@pytest.fixture
def anyio_backend():
    """A test runs on asyncio alone, unless it is marked ``both_loops``."""
    return "asyncio"


@pytest.fixture(params=["dry-run", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def backend(request):
    """A test that asks for this, or for ``harness``, is part of both backends' contract."""
    return request.param


@pytest.fixture
def log(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.fixture
def double(tmp_path):
    return models.save(tmp_path, models.DOUBLE, "double.onnx")


async def _judged(backend, log):
    async with trt_async.open_harness(log, backend=backend) as harness:
        yield harness
    stored, live = trt_async.check(log), harness.report()
    assert stored == live
    assert stored.verdict != "failed", str(stored)
    assert stored.runs[0].live_bytes == 0 or "held" in stored.runs[0].gates["ledger"].notes[0]


@pytest.fixture
async def harness(backend, log):
    """Whatever the test did, the stored log must agree with the live gates, and not fail."""
    async for harness in _judged(backend, log):
        yield harness


@pytest.fixture
async def dry(log):
    """The same, on the dry-run backend alone."""
    async for harness in _judged("dry-run", log):
        yield harness


@pytest.fixture
def patient(monkeypatch):
    """Each ``infer`` also waits for any graph that is being made, so the next one can replay it."""
    infer = trt_async.Engine.infer

    async def patiently(engine, *arguments, **options):
        outputs = await infer(engine, *arguments, **options)
        await settled(engine)
        return outputs

    monkeypatch.setattr(trt_async.Engine, "infer", patiently)
