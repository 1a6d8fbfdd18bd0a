"""200 clients of one model misbehave at once, on a real server with the dry-run backend."""

import asyncio
import contextlib
import gzip
import re
import socket
from collections import Counter

import anyio
import numpy as np
import pytest

from tests import models
from tests.serving.processes import started
from tests.serving.support import JSON_SIZE, as_json, in_binary
from tests.serving.wire import LIVE, Client, binary, chunked, head, post
from tests.support import gather

MIB = 1 << 20
BUDGET = 128 * MIB
CROWD = 200
BUSY, IDLE = "/v2/models/busy/infer", "/v2/models/idle/infer"
#: Its answer has 1 MiB for each row, and a row may have 4 bytes or up to 1 MiB.
WIDEN = f"""widen (float[n, w] x) => (float[n, {MIB // 4}] y)
    {{ most = ReduceMax <axes = [1]> (x)  y = Expand(most, shape) }}"""

ROW = np.zeros((1, MIB // 4), np.float32)
UPLOAD, DOWNLOAD = binary(ROW, path=BUSY), binary(ROW[:, :1], path=BUSY)
BODY, SIZE = in_binary(ROW.tobytes(), ROW.shape, parameters={"binary_data_output": True})
SPLIT = binary(np.tile(ROW, (3, 1)), path=BUSY)
LONG = [post(bytes(size * MIB), path=BUSY) for size in (1, 3)]  # JSON may be this long.
STALLED = [
    b"",
    head(BUSY, {"Cookie": "a" * 60_000})[:-2],
    UPLOAD[:-1],
    SPLIT,
    post(bytes(8 * MIB), path=BUSY)[:-1],
    head(BUSY, {"Transfer-Encoding": "chunked"}) + chunked(bytes(1 << 16), 2)[:-5],
    DOWNLOAD * 16,
]
GREEDY = [
    UPLOAD,
    SPLIT,
    DOWNLOAD,
    post(gzip.compress(BODY), {JSON_SIZE: SIZE, "Content-Encoding": "gzip"}, BUSY),
    post(as_json(ROW[:, :1]), path=BUSY),
]


async def stalled(client, number):
    """It sends something, and then neither sends nor reads."""
    client.writer.transport.pause_reading()
    client.writer.write(STALLED[number % len(STALLED)])
    await anyio.sleep_forever()


async def slow(client, number):
    """It keeps its upload or its download moving, but only just."""
    client.writer.write(DOWNLOAD * 16 if number % 2 else LONG[number // 2 % 2][:-100_000])
    while True:
        await anyio.sleep(0.2)
        if number % 2:
            await client.reader.readexactly(100)
        else:
            client.writer.write(bytes(100))
            await client.writer.drain()


async def greedy(client, number):
    """It asks for as much as it can get, and takes no notice of a 503."""
    while True:
        assert (await client.ask(GREEDY[number % len(GREEDY)])).status in (200, 408, 503)


@contextlib.asynccontextmanager
async def connected(port):
    own = socket.socket()
    own.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    own.connect(("127.0.0.1", port))
    client = Client(*await asyncio.open_connection(sock=own))
    try:
        yield client
    finally:
        client.writer.transport.abort()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("behave", [stalled, slow, greedy])
async def test_memory_stays_bounded_and_another_model_is_answered(
    double, tmp_path, behave, workers
):
    async def misbehave(number):
        while True:
            with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
                async with connected(server.port) as client:
                    await behave(client, number)

    async def ask_once(request):
        async with connected(server.port) as client:
            return (await client.ask(request)).status

    async def ask_politely(client, seed):
        x = models.rows(1 + seed % 16, seed)
        np.testing.assert_array_equal((await client.ask(binary(x, path=IDLE))).y, 2 * x)
        for probe in (LIVE, head("/v2/health/ready", method="GET")):
            assert (await client.ask(probe)).status == 200
        page = (await client.ask(head("/metrics", method="GET"))).body
        found = re.findall(rb'seconds_count{model="busy",status="(\d+)"} (\d+)', page)
        return Counter({int(status): int(count) for status, count in found})

    widen = models.save(tmp_path, WIDEN, "widen.onnx", 17, shape=np.array([1, MIB // 4]))
    flags = ["--minShapes=busy=x:1x1", "--optShapes=busy=x:1x1", f"--maxShapes=busy=x:1x{MIB // 4}"]
    flags += ["--max-batch=busy=1", "--max-batch=idle=16", f"--budget={BUDGET}"]
    with started(f"busy={widen}", f"idle={double}", *flags, f"--workers={workers}") as server:
        async with connected(server.port) as polite, anyio.create_task_group() as crowd:
            # The dry-run's device memory is on the host, and a lane touches it when it first runs.
            assert await gather(*map(ask_once, [*GREEDY, *[UPLOAD] * 4])) == [200] * 9
            await ask_politely(polite, 0)
            sizes = [server.proportional_bytes()]
            for number in range(CROWD):
                crowd.start_soon(misbehave, number)
            ended = Counter()
            while len(sizes) < 30 or ended.total() < CROWD // 4 or not ended[408] + ended[503]:
                await anyio.sleep(0.05)
                sizes.append(server.proportional_bytes())
                ended = await ask_politely(polite, len(sizes))
            crowd.cancel_scope.cancel()
    assert max(sizes) - sizes[0] <= 1.5 * BUDGET
