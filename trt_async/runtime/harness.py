"""The harness: one backend, one record, one memory pool, and any number of engines."""

import atexit
import ctypes
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from trt_async._arguments import check_count, listed
from trt_async._outcome import Outcome
from trt_async._worker import Worker
from trt_async.backends import open_backend
from trt_async.cache.store import Store, default_folder, size_limit
from trt_async.errors import Closed, Error, InvalidInput, InvalidType, OutOfMemory, copy_of
from trt_async.events import Declined, LoadFailed
from trt_async.events.writer import LogTarget
from trt_async.execution.device import Device
from trt_async.execution.job import as_error
from trt_async.execution.lane import Lanes
from trt_async.execution.options import Options
from trt_async.gates import Report
from trt_async.models.options import Precision
from trt_async.models.signature import Axes, Shapes
from trt_async.owners import AllocatorOwner, LoggerOwner
from trt_async.owners.algorithms import AlgorithmHandler
from trt_async.owners.allocator import AllocationHandler
from trt_async.owners.journal import scrub
from trt_async.recording.recording import Recording
from trt_async.recording.subscription import Subscription
from trt_async.runtime.dispatcher import Dispatcher
from trt_async.runtime.engine import Engine, EngineStatistics
from trt_async.runtime.nvtx import Ranges
from trt_async.runtime.replica import Replica
from trt_async.runtime.retry import with_spare_lanes
from trt_async.runtime.room import Room
from trt_async.runtime.waiters import Waiters, of_running_loop
from trt_async.tensors.padding import LengthBuckets


def open_harness(
    log: LogTarget | None = None,
    logger: Any = None,
    backend: str = "tensorrt",
    device: int = 0,
    memory_limit: int | None = None,
    *,
    on_allocate: AllocationHandler | None = None,
    cache: bool | str | os.PathLike[str] = True,
    nvtx: bool = False,
    pinned_limit: int = 1 << 30,
) -> AbstractAsyncContextManager["Harness"]:
    """Open a harness, for ``async with``. Leaving the block closes every engine that is left.

    ``log`` is a file to append events to, and ``logger`` a structlog logger that gets them all.
    ``backend="dry-run"`` needs no GPU. ``memory_limit`` is in bytes of device memory, and
    ``on_allocate`` may veto any allocation by returning False. ``cache`` is the folder for plans
    and kernels: True for the user's own, and False for none. ``nvtx`` marks requests and batches
    for Nsight Systems. ``pinned_limit`` is in bytes of pinned host memory.
    """
    settings = Settings(
        log, logger, backend, device, memory_limit, on_allocate, cache, nvtx, pinned_limit
    )
    return Opening(settings, of_running_loop)


@dataclass(frozen=True)
class Settings:
    log: LogTarget | None
    logger: Any
    backend: str
    device: int
    memory_limit: int | None
    on_allocate: AllocationHandler | None
    cache: bool | str | os.PathLike[str]
    nvtx: bool
    pinned_limit: int

    def __post_init__(self) -> None:
        check_count("device", self.device, 0)
        check_count("memory_limit", self.memory_limit, 1, optional=True)
        check_count("pinned_limit", self.pinned_limit, 0)
        if not isinstance(self.cache, bool | str | os.PathLike) or self.cache == "":
            raise InvalidType(f"cache is True, False or a folder, got {self.cache!r}")

    def open_cache(self) -> Store | None:
        if self.cache is False:
            return None
        folder = default_folder() if self.cache is True else Path(self.cache)
        return None if folder is None else Store(folder, size_limit())


@dataclass(frozen=True)
class HarnessStatistics:
    """Device bytes by the ledger and by the driver, and each open engine's figures.

    Those are under its name or, if an older engine that is open has that too, under ``NAME#ID``.
    """

    live_bytes: int
    pool_used_bytes: int | None
    pool_reserved_bytes: int | None
    unattributed_bytes: int | None
    engines: dict[str, EngineStatistics]
    pinned_bytes: int  # Of host memory, in the pinned pool.
    pinned_used_bytes: int


class Harness:
    """Made by ``open_harness``."""

    def __init__(self, settings: Settings, waiters: Waiters) -> None:
        self.backend = settings.backend
        self._waiters = waiters
        self._worker = Worker("harness")
        self._replicas: dict[Replica, Engine | None] = {}  # None while it loads.
        self._closing = False
        #: Held to add a replica or an engine, and to begin to close, so that teardown misses none.
        self._lock = threading.RLock()
        self._closed = Outcome()
        self._opened = _offload(self._worker, partial(self._open, settings))
        atexit.register(self._close_at_exit)

    def __repr__(self) -> str:
        return f"<Harness {self.backend}, {len(self._replicas)} engines>"

    @property
    def healthy(self) -> bool:
        """False once it is closing, or the GPU has failed. For the gates, see ``report``."""
        return not (self._closing or self._dispatcher.scheduler.fault or self._waiters.forked)

    async def load(
        self,
        model: str | os.PathLike[str],
        shapes: Shapes | Sequence[Shapes] | None = None,
        max_batch: int | None = None,
        *,
        name: str | None = None,
        axes: Axes | None = None,
        precision: Precision | None = None,
        max_error: float | None = None,
        lengths: LengthBuckets | None = None,
        example: Mapping[str, Any] | None = None,
        audit: bool = True,
        state: Mapping[str, str] | None = None,
        mask: str | None = None,
        constants: Sequence[str] = (),
        max_sequences: int = 256,
        lanes: int | None = None,
        graphs: int | None = None,
        max_queue: int = 4096,
        max_queue_bytes: int = 4 << 30,
        debug: bool | Sequence[str] = False,
        profile: bool = False,
        algorithms: bool | AlgorithmHandler = False,
        plugins: Sequence[str | os.PathLike[str]] = (),
        allow_host_code: bool = False,
        max_workspace: int | None = None,
    ) -> Engine:
        """Load a plan, or build and load an ONNX file. Cancelling the task cancels the build."""
        self._check_healthy()
        if not isinstance(model, str | os.PathLike):
            raise InvalidType(f"the model is a path, got {type(model).__name__}")
        options = Options(
            shapes=shapes,
            max_batch=max_batch,
            lengths=lengths,
            lanes=lanes,
            graphs=graphs,
            max_queue=max_queue,
            max_queue_bytes=max_queue_bytes,
            debug=debug,
            profile=profile,
            algorithms=algorithms,
            plugins=plugins,
            allow_host_code=allow_host_code,
            example=example,
            axes=axes,
            precision=precision,
            max_error=max_error,
            state=state,
            mask=mask,
            constants=listed("constants", constants, str),
            max_sequences=max_sequences,
            max_workspace=max_workspace,
            audit=audit,
        )
        name = str(name or Path(model).name)
        attempt = partial(self._load, model, name, options)
        try:
            return await with_spare_lanes(
                self._dispatcher, self._waiters, attempt, self._check_healthy
            )
        except Error as error:
            if not isinstance(error, Closed):
                self._device.journal.emit(LoadFailed(scrub(name), scrub(str(error))))
            raise

    async def _load(self, model: str | os.PathLike[str], name: str, options: Options) -> Engine:
        device, dispatcher = self._device, self._dispatcher
        with self._lock:
            self._check_healthy()
            replica = Replica(device, self._lanes, name, options)
            self._replicas[replica] = None
            loaded = _offload(replica.worker, partial(self._load_on_worker, replica, model))
        forget = partial(self._replicas.pop, replica, None)
        try:
            await self._waiters.wait(loaded)
            with self._lock:
                self._check_healthy()
                served = dispatcher.serve(replica, options)
                engine = Engine(
                    device, dispatcher, self._waiters, served, options, self._recording.run
                )
                self._replicas[replica] = engine
                served.closed.add_callback(forget)
        except BaseException as error:
            replica.close_soon()
            replica.closed.add_callback(forget)
            if isinstance(error, Error):  # Unless cancelled, leave nothing behind on return.
                dispatcher.step(dispatcher.scheduler.failed, error)
                with suppress(Error):
                    await self._waiters.wait(replica.closed)
            raise
        if options.why_no_graphs:
            device.journal.emit(Declined(replica.id, "graph", options.why_no_graphs))
        try:
            await engine._get_ready()
            self._check_healthy()
        except BaseException as error:
            engine._close_soon(drain=False)
            if isinstance(error, Error):
                with suppress(Error):
                    await self._waiters.wait(served.closed)
            raise
        replica.end_load()
        return engine

    def _load_on_worker(self, replica: Replica, model: str | os.PathLike[str]) -> None:
        dispatcher, scheduler = self._dispatcher, self._dispatcher.scheduler
        replica.closed.add_callback(partial(dispatcher.step, scheduler.load_ended, replica.id))
        replica.load(model, Room(dispatcher.step, scheduler, replica.id, replica.cancel))

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """An ordinary array in pinned memory, whose values are not set.

        The GPU reads it, or any contiguous part of it, where it is. This blocks while memory is
        pinned, unless an earlier array of about its size has been let go.
        """
        self._check_healthy()
        try:
            like = np.broadcast_to(np.empty((), dtype), shape)
        except (TypeError, ValueError) as error:
            raise InvalidInput(f"no array has the shape {shape!r} and type {dtype!r}") from error
        if like.dtype.kind not in "biufV" or like.itemsize not in (1, 2, 4, 8) or like.dtype.names:
            raise InvalidType(f"no tensor has the type {like.dtype}")
        pool = self._device.pool
        if (lease := pool.lease(like.nbytes, "array", may_pin=True)) is None:
            self._check_healthy()
            raise OutOfMemory(
                f"{like.nbytes:,} bytes on top of {pool.leased():,} that are in use would pass "
                f"pinned_limit={pool.limit:,}"
            )
        return lease.array(like.dtype, like.shape, like.nbytes)

    def events(self, capacity: int = 10_000) -> Subscription:
        """Live events from now on: ``async with harness.events() as events: async for …``."""
        self._waiters.check_process()
        check_count("capacity", capacity, 1)
        return self._recording.subscription(capacity)

    def report(self) -> Report:
        """The gates' verdicts so far or, once the harness has closed, on the whole run."""
        self._waiters.check_process()
        return self._recording.report()

    def statistics(self) -> HarnessStatistics:
        self._waiters.check_process()
        memory, pool = self._device.measure(), self._device.pool
        engines: dict[str, EngineStatistics] = {}
        for engine in self._engines():
            name = engine.name
            while name in engines:
                name = f"{name}#{engine.id}"
            engines[name] = engine.statistics()
        return HarnessStatistics(
            memory.live,
            memory.pool_used,
            memory.pool_reserved,
            memory.unattributed,
            engines,
            pool.size,
            pool.leased(),
        )

    async def trim(self) -> None:
        """Give the free memory of the device's pool, and of the pinned pool, back to the driver."""
        with self._lock:
            self._check_healthy()
            trimmed = _offload(self._worker, self._device.trim)
            self._check_healthy()  # A signal handler may have stopped the worker, despite the lock.
        try:
            await self._waiters.wait(trimmed)
        except Error as error:
            self._dispatcher.step(self._dispatcher.scheduler.failed, error)
            raise

    def _engines(self) -> list[Engine]:
        return [engine for engine in self._replicas.copy().values() if engine is not None]

    def _check_healthy(self) -> None:
        self._waiters.check_process()
        if self._dispatcher.scheduler.fault is not None:
            raise copy_of(self._dispatcher.scheduler.fault)
        if self._closing:
            raise Closed("the harness is closed")
        self._waiters.check_current()

    def _open(self, settings: Settings) -> None:
        cache, ranges = settings.open_cache(), Ranges() if settings.nvtx else None
        backend = open_backend(self.backend, settings.device)
        self._recording = Recording(self._waiters, backend.header, settings.log, settings.logger)
        journal, limit = self._recording.journal, settings.memory_limit
        allocator = AllocatorOwner(
            journal,
            backend.memory,
            limit=limit,
            handler=settings.on_allocate,
            settle=True,
            virtual=backend.virtual_memory,
        )
        self._device = Device(
            backend, allocator, LoggerOwner(journal), cache, settings.pinned_limit
        )
        self._lanes = Lanes(self._device)
        self._dispatcher = Dispatcher(self._device, self._waiters, self._recording, ranges)

    async def _close(self, *, drain: bool) -> None:
        if self._waiters.forked:  # A child has nothing of it to close.
            return
        with self._lock:
            self._closing = True
        errors: list[Error] = []
        try:
            engines = self._engines() if drain else []
            for engine in engines:
                self._dispatcher.close(engine._served, drain=True)
            for engine in engines:
                try:
                    await self._waiters.wait(engine._served.closed)
                except Error as error:  # The other engines still get to finish.
                    errors.append(error)
        finally:
            self._begin_teardown()
            # Should a native cancellation pierce this, teardown goes on, and exit waits for it.
            with self._waiters.shielded(), suppress(Error):
                await self._waiters.wait(self._closed)
        self._worker.join()
        if drain and (failure := errors[0] if errors else self._closed.error):
            raise failure

    def _close_soon(self, *, drain: bool) -> None:
        """For a thread that may hold any of our locks. It takes none, and does not wait."""
        if not self._waiters.forked:
            self._closing = True
            self._worker.submit(partial(self._close_engines, drain))
            self._worker.submit(self._tear_down)
            self._worker.stop()

    def _close_engines(self, drain: bool) -> None:
        engines, closed = self._engines(), threading.Semaphore(0)
        for engine in engines:
            self._dispatcher.close(engine._served, drain=drain)
            engine._served.closed.add_callback(closed.release)
        for _ in engines:
            closed.acquire()

    def _close_at_exit(self) -> None:
        if self._waiters.forked:
            # Its native objects are the parent's, and to destroy them here would call CUDA.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        else:
            self._closing = True
            self._begin_teardown()
            self._worker.join()

    def _begin_teardown(self) -> None:
        for engine in self._engines():  # At once, for the worker may be busy.
            self._dispatcher.close(engine._served, drain=False)
        self._worker.submit(self._tear_down)
        self._worker.stop()

    def _tear_down(self) -> None:
        """All the rest of teardown, in one function that needs no loop."""
        if self._closed.done:
            return
        error = None
        try:
            with ExitStack() as last_first:  # Each runs, whatever raises.
                last_first.callback(atexit.unregister, self._close_at_exit)
                if hasattr(self, "_recording"):
                    last_first.callback(self._recording.close)
                if hasattr(self, "_device"):
                    last_first.callback(self._device.close)
                with self._lock:
                    replicas = self._replicas.copy()
                for replica, engine in replicas.items():
                    if engine is None:
                        replica.close_soon()
                    else:
                        self._dispatcher.close(engine._served, drain=False)
                    last_first.callback(replica.join)
        except BaseException as exception:
            error = as_error(exception)
        self._closed.set(error)


def _offload(worker: Worker, job: Callable[[], object]) -> Outcome:
    def run() -> None:
        try:
            job()
        except BaseException as exception:
            outcome.set(as_error(exception))
        else:
            outcome.set()

    outcome = Outcome()
    worker.submit(run)
    return outcome


class Opening:
    """Not a generator, which the event loop would finalize behind a harness never closed."""

    def __init__(self, settings: Settings, make_waiters: Callable[[], Waiters]) -> None:
        self._settings = settings
        self._make_waiters = make_waiters

    async def __aenter__(self) -> Harness:
        self._harness = harness = Harness(self._settings, self._make_waiters())
        try:
            await harness._waiters.wait(harness._opened)
        except BaseException:
            await harness._close(drain=False)
            raise
        return harness

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, GeneratorExit):  # The task was abandoned, and is being collected.
            self._harness._close_soon(drain=False)
            return
        # An ordinary exception lets accepted requests finish. Cancellation and Ctrl-C do not.
        try:
            await self._harness._close(drain=error is None or isinstance(error, Exception))
        except Error:
            if error is None:  # Otherwise the body's exception matters more, and the log has this.
                raise
