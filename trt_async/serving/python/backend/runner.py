"""The instance's main thread, which takes a ``TritonPythonModel`` through its life."""

import asyncio
import contextlib
import faulthandler
import importlib
import inspect
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import cache, partial
from importlib.machinery import (
    EXTENSION_SUFFIXES,
    SOURCE_SUFFIXES,
    ExtensionFileLoader,
    FileFinder,
    SourceFileLoader,
)
from typing import Any

from . import calls, messages, requests, responses, utils
from .channel import Buffer, Outgoing
from .config import ModelConfig
from .errors import Explainer, TritonModelException
from .link import end_with_server, link
from .logger import Logger
from .responses import InferenceResponse
from .senders import Execution, Senders

READINESS_INTERVAL = 1.0  # Seconds.
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def main(work_file: int, control_file: int, crash_file: int, verbose: int) -> None:
    # A service manager signals every process, but the server drains before it stops this one.
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=_restore_signals)
    faulthandler.enable(crash_file, all_threads=False)
    for file in (work_file, control_file, crash_file):
        os.set_inheritable(file, False)
    sys.argv[1:] = []  # Some libraries parse it as they are imported.
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # For its children. See ``_Uncached``.
    Logger._verbose = bool(verbose)
    _keep_heap_warm()
    link.open(control_file)
    try:
        _serve(socket.socket(fileno=work_file))
    except (EOFError, ConnectionError):
        end_with_server()


def _serve(work: socket.socket) -> None:
    order, _ = link.receive(work)
    runner = Runner(order.file)
    runner.prepare(partial(runner.import_model, order.config))
    while True:
        order, buffers = link.receive(work)
        if isinstance(order, messages.Execute):
            runner.execute(order.requests, buffers)
        elif isinstance(order, messages.Initialize):
            runner.prepare(partial(runner.initialize, order))
        else:
            runner.finalize()
            return
        del order, buffers


def _keep_heap_warm() -> None:
    """glibc would give a batch's arrays back to the kernel, and fault them in again for the next.

    It keeps twice the largest block that it has seen freed, for blocks of up to 32 MiB.
    """
    bytes(30 << 20)


def _restore_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)


class _Uncached(SourceFileLoader):
    """Bytecode would look like a change to the repository, and could hide a quick edit to it."""

    def path_stats(self, path: str) -> dict[str, Any]:
        raise OSError


def _finder_within(folder: str, path: str) -> FileFinder:
    is_within = f"{path}/".startswith(f"{folder}/") and os.path.isdir(path)
    if not is_within or "/lib/python" in path.removeprefix(folder):
        raise ImportError  # The usual hooks take it. A model's folder may hold its environment.
    loaders = [(ExtensionFileLoader, EXTENSION_SUFFIXES), (_Uncached, SOURCE_SUFFIXES)]
    return FileFinder(path, *loaders)


class Runner:
    def __init__(self, file: str) -> None:
        self._folder, self._file = os.path.split(file)
        self._explain = Explainer(os.path.dirname(self._folder)).explain
        self._model: Any = None

    def prepare(self, step: Any) -> None:
        try:
            reply = messages.Prepared("", step() or "")
        except BaseException as error:
            reply = messages.Prepared(self._explain(error))
        link.send(reply)

    def import_model(self, config: str) -> str:
        above, version = os.path.split(self._folder)
        Logger._source = os.path.basename(above)
        os.environ[utils._MODEL_DIR] = self._folder
        sys.path += [self._folder, above]
        sys.path_hooks.insert(0, partial(_finder_within, above))
        module = importlib.import_module(f"{version}.{self._file.removesuffix('.py')}")
        if not hasattr(module, "TritonPythonModel"):
            raise TritonModelException(f"{self._file} has no class TritonPythonModel")
        self._kind = module.TritonPythonModel
        if not (config and hasattr(self._kind, "auto_complete_config")):
            return ""
        completed = self._kind.auto_complete_config(ModelConfig(config))
        if not isinstance(completed, ModelConfig):
            raise TritonModelException("auto_complete_config must return the config that it got")
        return json.dumps(completed.as_dict())

    def initialize(self, order: messages.Initialize) -> None:
        arguments = order.arguments
        self._senders = Senders(order)
        self._decoupled = order.decoupled
        self._name = (arguments["model_name"], int(arguments["model_version"]))
        model = self._kind()
        if not hasattr(model, "execute"):
            raise TritonModelException("TritonPythonModel has no method execute")
        if hasattr(model, "initialize"):
            _awaited(model.initialize(dict(arguments)))
        self._model = model
        if hasattr(model, "is_ready"):
            self._report_readiness()
            threading.Thread(target=self._keep_reporting, name="trt-async", daemon=True).start()

    def finalize(self) -> None:
        model, self._model = self._model, None
        try:
            if hasattr(model, "finalize"):
                _awaited(model.finalize())
        except BaseException as error:
            self._explain(error)

    def execute(self, packed: list[messages.Request], buffers: list[Buffer]) -> None:
        numbers = range(packed[0][0], packed[-1][0] + len(packed[-1][3]))
        execution = self._senders.begin(numbers, started := time.perf_counter())
        calls.callers.set(numbers)
        try:
            given = []
            for request in packed:
                given += requests.unpack(request, buffers, execution, self._name)
            if self._decoupled:  # So that the server is told of any that the model lets go of.
                for each in given:
                    each.get_response_sender()
            result = self._model.execute(given)
            if self._decoupled and inspect.iscoroutine(result):
                _start(result).add_done_callback(partial(self._ended, execution))
                returned = []
            else:
                returned = self._checked(_awaited(result), execution)
            answers: list[messages.Response] = []
            outputs: list[Outgoing] = []
            for number, _, wanted, ids, *_ in packed:
                own = returned[number - numbers.start : number - numbers.start + len(ids)]
                answers += responses.pack_all(own, number, wanted, outputs)
            link.send(messages.Responded(started, answers, time.perf_counter() - started), outputs)
        except BaseException as error:
            self._fail(execution, error, time.perf_counter() - started)

    def _checked(self, result: Any, execution: Execution) -> list[InferenceResponse | None]:
        numbers = execution.numbers
        if self._decoupled:
            if result is not None:
                raise TritonModelException("a decoupled model's execute must return None")
            execution.end()
            return []
        if result is None:
            result = [None] * len(numbers)
        if not isinstance(result, list) or len(result) != len(numbers):
            got = f"{len(result)}" if isinstance(result, list) else f"a {type(result).__name__}"
            raise TritonModelException(
                f"execute must return a list with a response for each of its {len(numbers)} "
                f"requests, got {got}"
            )
        lent = execution.end()
        for number, response in zip(numbers, result, strict=True):
            sender = lent.get(number)
            if isinstance(response, InferenceResponse) and not (sender and sender.has_sent):
                if sender:
                    sender.closed = True
            elif response is not None or not sender:
                raise TritonModelException(
                    "execute must return an InferenceResponse for each request, or None if its "
                    f"sender answers it, got {type(response).__name__}"
                )
        return result

    def _ended(self, execution: Execution, task: "Future[Any]") -> None:
        try:
            self._checked(task.result(), execution)
        except BaseException as error:
            self._fail(execution, error, None)

    def _fail(self, execution: Execution, error: BaseException, seconds: float | None) -> None:
        """The server ignores the failure of a request that has been answered."""
        text = self._explain(error)
        execution.abandon()
        failures = [responses.failure(number, text) for number in execution.numbers]
        link.send(messages.Responded(execution.started, failures, seconds))

    def _keep_reporting(self) -> None:
        while self._model is not None:
            time.sleep(READINESS_INTERVAL)
            self._report_readiness()

    def _report_readiness(self) -> None:
        try:
            ready = self._model is not None and _awaited(self._model.is_ready()) is True
        except BaseException as error:
            self._explain(error)
            ready = False
        link.send(messages.Readiness(ready))


def _awaited(result: Any) -> Any:
    return _start(result).result() if inspect.iscoroutine(result) else result


def _start(coroutine: Coroutine[Any, Any, Any]) -> "Future[Any]":
    return asyncio.run_coroutine_threadsafe(coroutine, _loop())


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """It has a thread of its own, so that a model's tasks go on between executions."""
    loop = asyncio.new_event_loop()

    def keep_running() -> None:
        while True:  # A task may stop it, or exit.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=keep_running, name="trt-async", daemon=True).start()
    return loop
