"""A real server's memory, while clients stall in mid-message."""

import sys
from contextlib import AsyncExitStack

import anyio
import numpy as np
import pytest
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests import models
from tests.serving.grpc.support import MIB, channel_to, relayed, request, upload
from tests.serving.processes import started

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's TCP_INFO")

BUDGET = 128 * MIB
LARGEST = "largest (float[1, n] x) => (float[1, 1] y) { y = ReduceMax(x) }"


@pytest.mark.parametrize("streamed", [False, True])
async def test_200_stalled_clients_harm_nobody_and_leave_no_buffers(
    streamed, tmp_path, monkeypatch
):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")  # Or what it keeps would depend on the cores.
    path = models.save(tmp_path, LARGEST)
    flags = ["--grpc-port=0", "--workers=1", f"--budget={BUDGET}", f"--axes=n:1,4,{2 * MIB}"]
    with started(f"FP32={path}", *flags) as server, anyio.fail_after(200):
        async with channel_to(server.grpc_port) as channel, AsyncExitStack() as stack:
            healthy, stalled, peaks = GRPCInferenceServiceStub(channel), [], []
            await healthy.ModelInfer(request())
            resident = server.resident_bytes()
            for number in range(200):
                client = await stack.enter_async_context(relayed(server.grpc_port, 6 * MIB))
                stalled.append(call := upload(client, streamed, 8 * MIB))
                while True:
                    answer = await healthy.ModelInfer(request(np.full((1, 4), number, np.float32)))
                    assert np.frombuffer(answer.raw_output_contents[0], np.float32) == number
                    peaks.append((server.held(1), server.resident_bytes() - resident))
                    sent = call.done() or client.sizes["up"] >= 6 * MIB
                    if sent and sum(not each.done() for each in stalled) <= 20:
                        break
    held, grown = np.max(peaks, axis=0)
    assert BUDGET / 4 < held <= BUDGET
    assert grown < 1.75 * BUDGET  # They sent 1,200 MiB. Malloc keeps some of what is freed.
