"""What a model may do to its own process: finalizers, signals, threads and children."""

import asyncio
import mmap
import platform
import zipfile

import anyio
import numpy as np
import pytest

from tests.serving.python.support import DOUBLE, ask, is_running
from tests.serving.python.test_calls import DECOUPLED, stream
from tests.support import until
from trt_async import InferenceError
from trt_async.serving.python.processes import Process


@pytest.fixture
def anyio_backend():
    """The server's loop plays no part in these."""
    return "asyncio"


async def test_a_finalizer_may_reach_the_server_wherever_it_runs(dry, repository):
    methods = """
    def initialize(self, args):
        self.gauge = gauge = pb.MetricFamily("g", "", pb.MetricFamily.GAUGE).Metric(labels={})
        class Litter:
            def __init__(self): self.cycle = self
            def __del__(self):
                if not (SIGNALS / "over").exists():
                    Litter()
                    gauge.increment(1)
                    try: gauge.value()
                    except pb.TritonModelException: pass
        Litter()
        __import__("gc").set_threshold(1, 1, 10**9)
    def execute(self, requests):
        return [answer(2 * x_of(requests[0]))]
    """
    repository.add("m", methods)
    with anyio.fail_after(60):
        async with repository.serving(dry) as served:
            for value in range(10):
                assert await ask(served, np.full(10_000, value)) == [2 * value] * 10_000
            repository.tell("over")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's malloc")
async def test_the_memory_of_one_batch_is_not_faulted_in_again_for_the_next(dry, repository):
    methods = """
    def execute(self, requests):
        faults = lambda: __import__("resource").getrusage(0).ru_minflt
        before, images = faults(), [np.ones(300_000, "B") for _ in range(16)]
        return [answer([faults() - before])]
    """
    repository.add("m", methods)
    async with repository.serving(dry) as served:
        faults = [(await ask(served))[0] for _ in range(4)]
    assert faults[-1] < 300_000 / mmap.PAGESIZE


async def test_a_sender_that_is_asked_for_after_the_answer_is_closed(dry, repository):
    methods = """
    kept = None
    def execute(self, requests):
        try: self.kept and self.kept.get_response_sender().send(answer([5]))
        except pb.TritonModelException as error: return [answer(["closed" in str(error)])]
        self.kept = requests[0]
        return [answer([0])]
    """
    repository.add("m", methods)
    async with repository.serving(dry) as served:
        assert [await ask(served), await ask(served)] == [[0], [1]]


async def test_threads_send_large_responses_together(dry, repository):
    methods = """
    def execute(self, requests):
        __import__("sys").setswitchinterval(1e-6)
        threading.Thread(target=self.talk, args=[requests[0]]).start()
    def talk(self, request):
        sender, x = request.get_response_sender(), x_of(request)[0]
        for number in range(100):
            sender.send(answer(np.full(9000 << number % 3, 100 * x + number)))
        sender.send(flags=FINAL)
    """
    repository.add("m", methods, DECOUPLED)
    found = []

    async def check(response):
        (value,) = np.unique(response.outputs["y"])
        found.append(value)

    async with repository.serving(dry) as served:
        await asyncio.gather(*[stream(served, [x], respond=check) for x in range(8)])
    assert sorted(found) == list(range(800))


async def test_a_thread_that_is_sending_is_let_go_when_execute_raises(dry, repository):
    methods = """
    def execute(self, requests):
        threading.Thread(target=self.talk, args=[requests[0].get_response_sender()]).start()
        wait("full")
        1 / 0
    def talk(self, sender):
        sender.send(answer(np.zeros(1 << 20)))
        tell("full")
        try:
            while True: sender.send(answer([0]))
        except pb.TritonModelException:
            tell("refused")
    """
    repository.add("m", methods, DECOUPLED)
    async with repository.serving(dry) as served:
        with pytest.raises(InferenceError, match="ZeroDivisionError"):
            await stream(served, [0], respond=lambda _: repository.wait("refused"))


@pytest.mark.parametrize("code", ["__import__('sys').exit()", "asyncio.get_running_loop().stop()"])
async def test_a_task_cannot_stop_the_instances_loop(dry, repository, code):
    methods = f"""
    async def stop(self): {code}
    async def execute(self, requests):
        await asyncio.wait([asyncio.create_task(self.stop())])
        if x_of(requests[0]) < 0: await self.stop(); 1 / 0
        return [answer([2])]
    """
    repository.add("m", methods)
    async with repository.serving(dry) as served:
        with anyio.fail_after(60):
            with pytest.raises(InferenceError, match=r"model\.py, line 1[14]"):
                await ask(served, [-1])
            assert await ask(served) == [2]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
async def test_a_model_may_have_a_pool_of_processes(dry, repository, method):
    methods = f"""
    @staticmethod
    def work(tensor):
        try: pb.is_model_ready("m")
        except pb.TritonModelException: return 2 * tensor.as_numpy(), os.getpid()
    def initialize(self, args):
        import concurrent.futures, multiprocessing
        context = multiprocessing.get_context({method!r})
        self.pool = concurrent.futures.ProcessPoolExecutor(1, context)
    def execute(self, requests):
        y, pid = self.pool.submit(self.work, *requests[0].inputs()).result()
        return [answer([*y, pid])]
    """
    repository.add("m", methods)
    async with repository.serving(dry) as served:
        y, pid = await ask(served)
        assert y == 2
    await until(lambda: not is_running(pid))
    assert not list(repository.path.rglob("*.pyc"))


async def test_a_model_may_import_from_an_archive_in_its_folder(dry, repository):
    add = "__import__('sys').path.append(pb.get_model_dir() + '/more.zip')\nimport gain\n"
    folder = repository.add("m", add + DOUBLE.replace("2 *", "self.gain.GAIN *"))
    with zipfile.ZipFile(folder / "more.zip", "w") as archive:
        archive.writestr("gain.py", "GAIN = 3")
    async with repository.serving(dry) as served:
        assert await ask(served) == [3]


@pytest.mark.parametrize("socket", ["work", "control"])
async def test_children_end_whichever_of_a_dying_servers_files_closes_first(
    dry, repository, monkeypatch, socket
):
    methods = """
    def execute(self, requests):
        return [answer([__import__("subprocess").Popen(["sleep", "100"]).pid])]
    """
    repository.add("m", methods)
    async with repository.serving(dry) as served:
        (child,) = await ask(served)
        (instance,) = served.version("m", 0).engines[0].supervisor.serving.values()
        with monkeypatch.context() as dead:  # A server that has been killed kills nothing.
            dead.setattr(Process, "kill", lambda self: None)
            getattr(instance._process, socket).shutdown(1)
            await until(lambda: instance.ending and not is_running(child))
