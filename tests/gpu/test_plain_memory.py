"""A real GPU that is made to say that it has no memory pools."""

import numpy as np
import pytest

import trt_async
from tests.support import gather
from trt_async.backends import open_backend
from trt_async.models.sample import perceptron, save_perceptron

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def no_pools(monkeypatch):
    from trt_async.backends.nvidia import driver

    def refuse(*arguments):
        raise AssertionError("a pool was made")

    monkeypatch.setattr(driver.Device, "has_pools", lambda device: False)
    monkeypatch.setattr("trt_async.backends.nvidia.pool.Pool", refuse)


async def test_every_kind_of_request_is_answered_with_plain_allocations(tmp_path, log):
    save_perceptron(model := tmp_path / "model.onnx")
    async with trt_async.open_harness(log) as harness:
        engine = await harness.load(model, {"x": ((1, 256), (4, 256), (64, 256))}, lanes=2)
        await engine.warmup({"x": (1, 256)})

        async def caller(seed):
            for rows in (1, 1, 2, 64, 1, 33):
                x = np.random.default_rng(seed).random((rows, 256), np.float32)
                y = (await engine.infer({"x": x}, device_outputs=bool(seed % 2)))["y"]
                np.testing.assert_allclose(np.asarray(y), perceptron(x), atol=0.02)

        assert await gather(*map(caller, range(16))) == [None] * 16
        assert engine.statistics().replays
        await harness.trim()
        memory = harness.statistics()
        assert 0 < memory.pool_used_bytes <= memory.pool_reserved_bytes
    report = trt_async.check(log)
    assert (report.verdict, report.runtime_proof) == ("passed", True), str(report)


def test_a_block_is_not_used_again_while_its_stream_may_still_write_to_it():
    from cuda.bindings import driver as cu

    from trt_async.backends.nvidia.driver import check

    backend = open_backend("tensorrt")
    memory = backend.memory
    with memory.device.current():
        stream, gate = backend.stream(), backend.pin(4096)
        first, second = (memory.allocate(4096, 256, stream.handle) for _ in range(2))
        memory.free(second, stream.handle)
        memory._reaper.flush()  # So that nothing below has to ask the driver for memory.
        stream.fill(first, b"\0", 4096)
        stream.wait()
        flag = check(cu.cuMemHostGetDevicePointer(gate.address, 0))
        check(cu.cuStreamWaitValue32(stream.handle, flag, 1, 0))
        try:
            stream.fill(first, b"\7", 4096)
            memory.free(first, stream.handle)
            assert memory.allocate(4096, 256, 0) == second
            assert not stream.done()
        finally:
            gate.array[0] = 1
        memory._reaper.flush()
        assert stream.done()
        assert memory.allocate(4096, 256, 0) == first
        assert set(memory.read(first, 4096, 0)) == {7}
        for address in (first, second):
            memory.free(address, None)
        memory.trim()
        assert memory.usage()[:2] == (0, 0)
        stream.close()
        gate.close()
