import gc
import os
import signal

import anyio
import numpy as np
import pytest

from tests.serving.python.support import DOUBLE, ask, is_running, open_files, statistics
from tests.serving.support import logged
from tests.support import gather, until
from trt_async import Closed, InferenceError, InvalidModel, Unavailable
from trt_async.events import InstanceChanged
from trt_async.serving.interface import Inference
from trt_async.serving.python import instance

DECOUPLED = "model_transaction_policy { decoupled: true }"
FRAGILE = """
def initialize(self, args):
    assert not (SIGNALS / "broken").exists()
def execute(self, requests):
    x = x_of(requests[0])
    if x[0] < 0:
        __import__("ctypes").string_at(0)
    return [answer([x[0], os.getpid()])]
"""
#: It holds the GIL for good, and has a child.
STUCK = """
def stick(self):
    child = __import__("subprocess").Popen(["sleep", "1000"])
    (SIGNALS / "pids").write_text(f"{os.getpid()} {child.pid}")
    tell("stuck")
    __import__("ctypes").PyDLL(None).sleep(1000)
"""


def stuck(repository):
    return (repository.path.parent / "pids").read_text().split()


@pytest.mark.parametrize("size", [1, 20_000])
async def test_a_crash_fails_only_the_request_that_was_running(dry, repository, log, size):
    repository.add("m", FRAGILE)
    async with repository.serving(dry) as served:
        values = [*range(30), -1, *range(30, 60)]
        found = await gather(*[ask(served, np.full(size, value)) for value in values])
        error = found.pop(30)
        assert isinstance(error, InferenceError)
        assert "signal 11 (Segmentation fault) at m/1/model.py, line 16" in str(error)
        assert [value for value, _ in found] == list(range(60))
        assert len({pid for _, pid in found}) == 2
        assert await served.is_ready()
    await until(lambda: len(logged(log, InstanceChanged)) == 4)
    outcomes = [event.outcome for event in logged(log, InstanceChanged)]
    assert outcomes == ["ready", "crashed", "ready", "stopped"]


async def test_replacements_back_off_and_requests_do_not_wait_for_them(
    dry, repository, monkeypatch
):
    delays = []

    async def sleep(seconds):
        delays.append(seconds)

    monkeypatch.setattr("trt_async.serving.python.supervisor.clock", Timeless(sleep))
    repository.add("m", FRAGILE)
    async with repository.serving(dry) as served:
        repository.tell("broken")
        crashed, queued = await gather(ask(served, [-1]), ask(served))
        assert (type(crashed), type(queued)) == (InferenceError, Unavailable)
        with pytest.raises(Unavailable, match=r"started again: AssertionError.*line 12"):
            await ask(served)
        assert not await served.is_ready("m")
        await until(lambda: len(delays) > 2)
        (repository.path.parent / "broken").unlink()
        await until(lambda: statistics(served).lanes)
        assert (await ask(served))[0] == 1
        assert delays[:3] == [0.1, 0.2, 0.4]


class Timeless:
    def __init__(self, sleep):
        self.sleep, self.now = sleep, lambda: 0


async def test_killing_instances_under_load_gives_no_wrong_answer_and_leaks_nothing(
    dry, repository
):
    repository.add("m", FRAGILE, "instance_group { count: 2 }")
    repository.add("other")
    gc.collect()
    before, pids, killed, failures = open_files(), set(), set(), []

    async def client(number):
        while len(killed) < 4 or not pids - killed:
            assert await ask(served, [number], "other") == [2 * number]
            try:
                value, pid = await ask(served, np.full(1 + 9000 * (number % 2), number))
            except InferenceError as error:
                failures.append(str(error))
                continue
            assert value == number
            pids.add(pid)
            if not number and len(killed) < 4 and pid not in killed:
                killed.add(pid)
                os.kill(int(pid), signal.SIGKILL)

    async with repository.serving(dry) as served:
        assert await gather(*map(client, range(16))) == [None] * 16
    assert len(failures) <= 4
    assert all("signal 9" in failure for failure in failures)
    assert not any(map(is_running, pids))
    await until(lambda: open_files() <= before)


@pytest.mark.parametrize("method", ["execute", "finalize"])
async def test_one_that_hangs_cannot_block_a_stop(dry, repository, monkeypatch, method):
    monkeypatch.setattr(instance, "GRACE", 1)
    repository.add("m", f"{STUCK}{DOUBLE}def {method}(self, *_): self.stick()")
    errors = []

    async def send():
        errors.extend(await gather(ask(served), ask(served)))

    async with anyio.create_task_group() as tasks, repository.serving(dry) as served:
        if method == "execute":
            tasks.start_soon(send)
            await repository.wait("stuck")
    assert list(map(type, errors)) == [Closed] * 2 * (method == "execute")
    await until(lambda: not any(map(is_running, stuck(repository))))


def patient(seconds):
    value = f'value {{ string_value: "{seconds}" }}'
    return f'parameters {{ key: "EXECUTION_TIMEOUT_SECONDS" {value} }}'


async def test_one_that_hangs_fails_its_request_and_is_replaced(dry, repository):
    methods = """
def execute(self, requests):
    if x_of(requests[0])[0] < 0:
        self.stick()
    return [answer(x_of(requests[0]))]
"""
    repository.add("m", STUCK + methods, patient(2))
    async with repository.serving(dry) as served:
        error, behind = await gather(ask(served, [-1]), ask(served, [7]))
        assert isinstance(error, InferenceError)
        assert "was killed, because execute gave no response for 2 s" in str(error)
        assert behind == [7]
        await until(lambda: not any(map(is_running, stuck(repository))))


async def test_one_that_is_idle_or_keeps_responding_has_not_hung(dry, repository, log):
    talk = """
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        for number in range(30):
            sender.send(answer([number]), FINAL * (number == 29))
            time.sleep(0.1)
    """
    listen = """
    def execute(self, requests):
        return [answer([len(list(call("talk", x_of(requests[0])).exec(decoupled=True)))])]
    """
    repository.add("talk", talk, DECOUPLED + patient(2))
    repository.add("m", listen, patient(0))
    repository.add("idle", DOUBLE, patient(0.1))
    async with repository.serving(dry) as served:
        assert (await ask(served))[0] >= 30
    await until(lambda: len(logged(log, InstanceChanged)) >= 6)
    assert {event.outcome for event in logged(log, InstanceChanged)} == {"ready", "stopped"}


async def test_one_that_waits_for_a_model_that_hangs_is_not_killed(dry, repository):
    methods = """
    def execute(self, requests):
        return [pb.InferenceResponse(error=call("stuck", x_of(requests[0])).exec().error())]
    """
    repository.add("stuck", f"{STUCK}def execute(self, requests): self.stick()", patient(3))
    repository.add("m", methods, patient(1))
    async with repository.serving(dry) as served:
        with pytest.raises(InferenceError, match=r"model 'stuck'.* gave no response for 3 s"):
            await ask(served)


FLOOD = """
def execute(self, requests):
    sender = requests[0].get_response_sender()
    for number in range(8):
        sender.send(answer(np.zeros(1 << 16)))
    sender.send(flags=FINAL)
"""


async def test_one_that_waits_for_a_slow_client_is_not_killed(dry, repository):
    repository.add("m", FLOOD, DECOUPLED + patient(1))
    repository.add("stuck", f"{STUCK}def execute(self, requests): self.stick()", patient(3))
    responses = []

    async def respond(response):
        if not responses:  # This takes longer than the first model may.
            await gather(ask(served, model="stuck"))
        responses.append(response)

    async with repository.serving(dry) as served:
        await served.infer(Inference("m", 0, {"x": np.float32([1])}, respond=respond))
    assert len(responses) == 8


async def test_of_two_that_wait_for_each_other_the_one_that_does_not_read_is_killed(
    dry, repository
):
    methods = """
    def execute(self, requests):
        unread, behind = [call("flood", x_of(requests[0])).exec(decoupled=True) for _ in "12"]
        next(behind)
    """
    repository.add("m", methods, patient(3))
    repository.add("flood", FLOOD, DECOUPLED + patient(1))
    async with repository.serving(dry) as served:
        (flood,) = served.version("flood", 0).engines
        first = flood.supervisor.serving[0]
        with pytest.raises(InferenceError, match="gave no response for 3 s"):
            await ask(served)
        assert first.ending is None


@pytest.mark.parametrize("seconds", ["soon", "-1", "nan"])
async def test_the_time_that_execute_may_take_is_a_number(dry, repository, seconds):
    repository.add("m", DOUBLE, patient(seconds))
    with pytest.raises(InvalidModel, match="EXECUTION_TIMEOUT_SECONDS is a number of seconds"):
        async with repository.serving(dry):
            pass


async def test_a_load_that_hangs_can_be_cancelled(dry, repository):
    repository.add("m", f"{STUCK}{DOUBLE}def initialize(self, args): self.stick()")

    async def serve():
        async with repository.serving(dry):
            pytest.fail("it cannot have loaded")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(serve)
        await repository.wait("stuck")
        tasks.cancel_scope.cancel()
    await until(lambda: not any(map(is_running, stuck(repository))))


async def test_a_reload_loses_no_request(dry, repository):
    repository.add("m")
    found = []

    async def client():
        while found[-1:] != [3]:
            found.extend(await ask(served))

    async with repository.serving(dry, mode="explicit", load_models=["m"]) as served:
        old = served.version("m", 0).engines[0]
        repository.add("m", DOUBLE.replace("2", "3"))
        assert await gather(client(), client(), served.load("m")) == [None] * 3
        assert set(found) == {2, 3}
        await until(lambda: old.closed)
