"""Instances that are killed, that hang and that flood, all at once in a real server."""

import contextlib
import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2_grpc

from tests import models
from tests.serving.processes import started
from tests.serving.python.support import DOUBLE, is_running
from tests.serving.python.test_calls import DECOUPLED
from tests.serving.python.test_transports import MIB, TALK, talk
from tests.serving.support import JSON_SIZE, connect, fetch, in_binary, wait_for

BUDGET = 64 * MIB
SIZE = 20_000  # Values, which need a block of shared memory.

#: Each instance has a child, and leaves both of their numbers.
PARENT = """
def initialize(self, args):
    tell(f"{__import__('subprocess').Popen(['sleep', '1000']).pid}.child")
    tell(f"{os.getpid()}.{args['model_name']}")
"""
HANG = "def execute(self, requests): __import__('ctypes').PyDLL(None).sleep(1000)"


@pytest.mark.parametrize("workers", [0, 1])
def test_no_other_model_is_harmed_and_nothing_is_left(repository, workers):
    repository.add("killed", PARENT + DOUBLE, "instance_group { count: 2 }")
    repository.add("hung", PARENT + HANG)
    repository.add("talk", PARENT + TALK, DECOUPLED)
    repository.add("python", PARENT + DOUBLE)
    (folder := repository.path / "engine" / "1").mkdir(parents=True)
    models.save(
        folder, f"g (float[{SIZE}] x) => (float[{SIZE}] y) {{ y = Add(x, x) }}", "model.onnx"
    )
    signals, over, answered, failures = repository.path.parent, Event(), Counter(), []

    def pids(suffix):
        return {int(file.stem) for file in signals.glob(f"[0-9]*.{suffix}")}

    def message(model, value):
        body, size = in_binary(np.full(SIZE, value, "f").tobytes(), [SIZE])
        return f"/v2/models/{model}/infer", body, {JSON_SIZE: size}

    def client(model):
        while not over.is_set():
            answer = fetch(server.port, *message(model, value := answered[model]))
            if answer.status == 200:
                assert answer.json["outputs"][0]["data"] == [2 * value] * SIZE
                answered[model] += 1
            else:
                failures.append(answer.json["error"])

    def let_each_be_answered(times):
        before = answered.copy()
        wait_for(lambda: all(answered[model] >= before[model] + times for model in callees))

    options = (f"--model-repository={repository.path}", "--allow-python-models", "--grpc-port=0")
    callees, killed = ["killed", "killed", "python", "engine"], set()
    with started(*options, f"--workers={workers}", f"--budget={BUDGET}") as server:
        with contextlib.ExitStack() as stack:
            pool = stack.enter_context(ThreadPoolExecutor(len(callees)))
            stack.callback(over.set)
            clients = [pool.submit(client, model) for model in callees]
            let_each_be_answered(5)
            before = server.proportional_bytes()

            address = f"127.0.0.1:{server.grpc_port}"
            channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
            stub = service_pb2_grpc.GRPCInferenceServiceStub(stack.enter_context(channel))
            for number in range(20):  # Nothing reads these streams.
                stack.callback(stub.ModelStreamInfer(iter([talk(f"flood{number}")])).cancel)
            wait_for(lambda: len(list(signals.glob("flood*"))) == 20)
            for _ in range(150):  # These ask for more than the whole budget.
                stack.enter_context(connect(server.port)).request("POST", *message("hung", 0))

            for _ in range(3):
                wait_for(lambda: len(pids("killed") - killed) == 2)
                killed.add(victim := min(pids("killed") - killed))
                os.kill(victim, signal.SIGKILL)
                let_each_be_answered(20)
            wait_for(lambda: len(pids("killed") - killed) == 2)
            assert server.proportional_bytes() - before < BUDGET
            assert fetch(server.port, "/v2/health/ready").status == 200

        assert [each.result() for each in clients] == [None] * len(callees)
        assert len(failures) <= len(killed)
        assert all("'killed'" in each and "signal 9" in each for each in failures)
        wait_for(lambda: len(list(signals.glob("ended flood*"))) == 20)
        server.process.terminate()
        server.process.wait(60)
    assert len(pids("*")) == 2 * (5 + len(killed))
    wait_for(lambda: not any(map(is_running, pids("*"))))
