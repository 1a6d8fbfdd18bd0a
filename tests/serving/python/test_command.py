"""Python models in a real server."""

import json
import os
import signal
import threading
from contextlib import suppress

from tests.serving.processes import started
from tests.serving.python.support import DOUBLE, is_running
from tests.serving.python.test_faults import STUCK, stuck
from tests.serving.support import connect, fetch, tensor, wait_for

BODY = json.dumps({"inputs": [tensor([1], (1,))]})


def serving(repository, *more):
    options = (f"--model-repository={repository.path}", "--allow-python-models", "--no-grpc")
    return started(*options, "--workers=1", *more)


def test_no_process_outlives_a_server_that_is_killed(repository):
    repository.add("m", f"{STUCK}def execute(self, requests): self.stick()")

    def send():
        with suppress(OSError):
            fetch(server.port, "/v2/models/m/infer", BODY)

    with serving(repository) as server:
        (client := threading.Thread(target=send)).start()
        wait_for((repository.path.parent / "stuck").exists)
        server.process.kill()
        wait_for(lambda: not any(map(is_running, stuck(repository))))
        client.join()


def test_a_signal_to_every_process_lets_requests_finish(repository):
    held = (
        "    (SIGNALS / 'pid').write_text(str(os.getpid())); tell('held'); wait('go')\n    return"
    )
    repository.add("m", DOUBLE.replace("    return", held))
    answers = []
    with serving(repository) as server:
        client = threading.Thread(
            target=lambda: answers.append(fetch(server.port, "/v2/models/m/infer", BODY))
        )
        client.start()
        wait_for((repository.path.parent / "held").exists)
        os.kill(pid := int((repository.path.parent / "pid").read_text()), signal.SIGTERM)
        server.process.terminate()
        repository.tell("go")
        client.join()
        assert answers[0].json["outputs"][0]["data"] == [2]
        assert server.process.wait(60) == 0
        assert not is_running(pid)


def test_a_standard_error_that_nobody_reads_holds_up_only_those_that_print(repository):
    chatty = "def execute(self, requests):\n    while True: print('.' * 99999)"
    repository.add("chatty", chatty)
    repository.add("m", "def execute(self, requests): pb.Logger.log_info('.' * 99999); 1 / 0")
    with serving(repository) as server, connect(server.port) as held:
        held.request("POST", "/v2/models/chatty/infer", BODY)
        for _ in range(20):
            assert (
                "ZeroDivisionError" in fetch(server.port, "/v2/models/m/infer", BODY).json["error"]
            )
        server.process.kill()
