"""The harness: one backend, one record, one memory pool, and any number of engines."""

import atexit
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread

from trt_async._arguments import check_count
from trt_async._worker import Worker
from trt_async.backends import open_backend
from trt_async.backends.signature import Shapes
from trt_async.errors import Closed, Error, InvalidType
from trt_async.events import LoadFailed
from trt_async.events.writer import LogTarget
from trt_async.execution.device import Resources
from trt_async.execution.options import Options
from trt_async.execution.replica import Holding
from trt_async.gates import Report
from trt_async.owners import AllocatorOwner, LoggerOwner
from trt_async.owners.algorithms import AlgorithmHandler
from trt_async.owners.allocator import AllocationHandler
from trt_async.owners.journal import scrub
from trt_async.recording.recording import Recording
from trt_async.recording.subscription import Subscription
from trt_async.runtime.engine import Engine, EngineStatistics
from trt_async.runtime.loop import Loop, Outcome, twin
from trt_async.tensors.device_array import finish_releases
from trt_async.tensors.padding import LengthBuckets


def open_harness(
    log: LogTarget | None = None,
    logger: Any = None,
    backend: str = "tensorrt",
    device: int = 0,
    memory_limit: int | None = None,
    *,
    on_allocate: AllocationHandler | None = None,
) -> AbstractAsyncContextManager["Harness"]:
    """Open a harness, for ``async with``. Leaving the block closes every engine that is left.

    ``log`` is a file to append events to, and ``logger`` a structlog logger that gets them all.
    ``backend="dry-run"`` needs no GPU. ``memory_limit`` is in bytes of device memory, and
    ``on_allocate`` may veto any allocation by returning False.
    """
    check_count("device", device, 0)
    check_count("memory_limit", memory_limit, 1, optional=True)
    return _Opening(partial(Harness, log, logger, backend, device, memory_limit, on_allocate))


@dataclass(frozen=True)
class HarnessStatistics:
    """Device bytes by the ledger and by the driver, and each open engine's figures by its name."""

    live_bytes: int
    pool_used_bytes: int | None
    pool_reserved_bytes: int | None
    unattributed_bytes: int | None
    engines: dict[str, EngineStatistics]


class Harness:
    """Made by ``open_harness``."""

    def __init__(
        self,
        log: LogTarget | None,
        logger: Any,
        backend: str,
        device: int,
        memory_limit: int | None,
        on_allocate: AllocationHandler | None,
    ) -> None:
        self.backend = backend
        self._loop = Loop()
        self._worker = Worker("harness")
        self._engines: dict[Holding, Engine | None] = {}  # None while it loads.
        self._closing = False
        self._failure: BaseException | None = None
        self._opened = Outcome()
        opening = partial(self._open, log, logger, device, memory_limit, on_allocate)
        self._loop.offload(self._worker, opening, self._opened)
        atexit.register(self._close_at_exit)

    def __repr__(self) -> str:
        return f"<Harness {self.backend}, {len(self._engines)} engines>"

    @property
    def healthy(self) -> bool:
        """False once it is closing, or the GPU has failed. For the gates, see ``report``."""
        return not self._closing and self._shared.fault is None

    async def load(
        self,
        model: str | os.PathLike[str],
        shapes: Shapes | Sequence[Shapes] | None = None,
        max_batch: int | None = None,
        *,
        name: str | None = None,
        lengths: LengthBuckets | None = None,
        example: Mapping[str, Any] | None = None,
        lanes: int | None = None,
        graphs: int | None = None,
        max_queue: int = 4096,
        debug: bool | Sequence[str] = False,
        profile: bool = False,
        algorithms: bool | AlgorithmHandler = False,
        plugins: Sequence[str | os.PathLike[str]] = (),
        allow_host_code: bool = False,
    ) -> Engine:
        """Load a plan, or build and load an ONNX file. Cancelling the task cancels the build."""
        self._check_healthy()
        if not isinstance(model, str | os.PathLike):
            raise InvalidType(f"the model is a path, got {type(model).__name__}")
        options = Options(
            *(shapes, max_batch, lengths, lanes, graphs, max_queue),
            *(debug, profile, algorithms, plugins, allow_host_code, example),
        )
        name = str(name or Path(model).name)
        attempt = partial(self._load, model, name, options)
        try:
            return await self._shared.room.insist(attempt, self._check_healthy)
        except Error as error:
            if not isinstance(error, Closed):
                self._shared.journal.emit(LoadFailed(scrub(name), scrub(str(error))))
            raise

    async def _load(self, model: str | os.PathLike[str], name: str, options: Options) -> Engine:
        holding = Holding(self._shared, name, options)
        self._engines[holding] = None
        loaded, forget = Outcome(), partial(self._forget, holding)
        self._loop.offload(holding.worker, partial(holding.load, model), loaded)
        try:
            await loaded.wait()
            self._check_healthy()
        except BaseException as error:
            closed = Outcome()
            holding.close_soon(lambda error: forget())
            holding.close_soon(lambda error: closed())
            if isinstance(error, Error):  # Unless cancelled, leave nothing behind on return.
                self._shared.note(error)
                await closed.wait()
            raise
        engine = self._engines[holding] = Engine(self._shared, holding, options, forget)
        return engine

    def events(self, capacity: int = 10_000) -> Subscription:
        """Live events from now on: ``async with harness.events() as events: async for …``."""
        check_count("capacity", capacity, 1)
        return self._recording.subscription(capacity)

    def report(self) -> Report:
        """The gates' verdicts so far or, once the harness has closed, on the whole run."""
        return self._recording.report()

    def statistics(self) -> HarnessStatistics:
        memory = self._shared.measure()
        engines: dict[str, EngineStatistics] = {}
        for holding, engine in self._engines.items():
            if engine is not None:
                taken = engine.name in engines
                engines[f"{engine.name}#{holding.id}" if taken else engine.name] = (
                    engine.statistics()
                )
        return HarnessStatistics(
            memory.live, memory.pool_used, memory.pool_reserved, memory.unattributed, engines
        )

    async def trim(self) -> None:
        """Give the pool's free memory back to the driver."""
        self._check_healthy()
        trimmed = Outcome()
        self._loop.offload(self._worker, finish_releases, lambda error: None)
        self._loop.offload(
            self._worker,
            self._shared.trim,
            lambda error: trimmed(error and self._shared.note(error)),
        )
        await trimmed.wait()

    def _check_healthy(self) -> None:
        if self._shared.fault is not None:
            raise twin(self._shared.fault)
        if self._closing:
            raise Closed("the harness is closed")
        self._loop.check_current()

    def _forget(self, holding: Holding) -> None:
        self._engines.pop(holding, None)

    def _open(
        self,
        log: LogTarget | None,
        logger: Any,
        device: int,
        memory_limit: int | None,
        on_allocate: AllocationHandler | None,
    ) -> None:
        backend = open_backend(self.backend, device)
        self._recording = Recording(self._loop, backend.header, log, logger)
        journal = self._recording.journal
        allocator = AllocatorOwner(
            journal, backend.memory, limit=memory_limit, handler=on_allocate, settle=True
        )
        self._shared = Resources(self._loop, backend, allocator, LoggerOwner(journal))

    async def _close(self, *, drain: bool) -> None:
        self._closing = True
        engines = [engine for engine in self._engines.values() if engine is not None]
        errors: list[BaseException] = []
        try:
            for closing in [engine._begin_closing() for engine in engines] if drain else ():
                try:
                    await closing.wait()
                except Error as error:  # The other engines still get to finish.
                    errors.append(error)
        finally:
            for engine in engines:
                engine._abort()
            self._begin_teardown()
            # Should a native cancellation pierce this, teardown goes on, and exit waits for it.
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(self._worker.join, limiter=anyio.CapacityLimiter(1))
        if drain and (failure := errors[0] if errors else self._failure):
            raise failure

    def _close_at_exit(self) -> None:
        self._closing = True
        self._begin_teardown()
        self._worker.join()

    def _begin_teardown(self) -> None:
        self._worker.submit(partial(self._tear_down, list(self._engines)))
        self._worker.stop()

    def _tear_down(self, holdings: list[Holding]) -> None:
        """All of teardown, in one function that needs no loop."""
        try:
            with ExitStack() as afterwards:  # Last in, first out, whatever raises.
                afterwards.callback(atexit.unregister, self._close_at_exit)
                if hasattr(self, "_recording"):
                    afterwards.callback(self._recording.close)
                if hasattr(self, "_shared"):
                    afterwards.callback(self._shared.close)
                afterwards.callback(finish_releases)
                for holding in holdings:
                    holding.close_soon(lambda error: None)
                    afterwards.callback(holding.worker.join)
        except BaseException as error:
            self._failure = error


class _Opening:
    """Not a generator, which the event loop would finalize behind a harness never closed."""

    def __init__(self, make: Callable[[], Harness]) -> None:
        self._make = make

    async def __aenter__(self) -> Harness:
        self._harness = harness = self._make()
        try:
            await harness._opened.wait()
        except BaseException:
            await harness._close(drain=False)
            raise
        return harness

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # An ordinary exception lets accepted requests finish. Cancellation and Ctrl-C do not.
        try:
            await self._harness._close(drain=error is None or isinstance(error, Exception))
        except Error:
            if error is None:  # Otherwise the body's exception matters more, and the log has this.
                raise
