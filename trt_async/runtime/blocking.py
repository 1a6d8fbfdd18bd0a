"""The same harness and engines, for threads. There is no event loop behind them."""

import functools
import os
from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator, Mapping
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from trt_async.errors import Error, InvalidType
from trt_async.events import Event, Shape
from trt_async.events.writer import LogTarget
from trt_async.gates import Report
from trt_async.models.signature import Profile, TensorSpec
from trt_async.owners.allocator import AllocationHandler
from trt_async.recording.subscription import Subscription
from trt_async.runtime import interrupts, reentry
from trt_async.runtime.engine import Engine, EngineStatistics
from trt_async.runtime.generation import Generation
from trt_async.runtime.harness import Harness, HarnessStatistics, Opening, Settings
from trt_async.runtime.map import Results
from trt_async.runtime.sequence import Sequence
from trt_async.runtime.waiters import ThreadWaiters

P = ParamSpec("P")
T = TypeVar("T")


def _finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run one of the runtime's coroutines, whose every wait blocks this thread."""
    thread = reentry.thread
    if thread.busy:
        coroutine.close()
        raise reentry.refusal()
    held = interrupts.hold()
    try:
        thread.busy = True
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    finally:
        thread.busy = False
        if held:
            interrupts.release()
    raise AssertionError("a blocking call was suspended")


def _whole(function: Callable[[], T]) -> T:
    """Call something that Ctrl-C should not cut short."""

    async def call() -> T:
        return function()

    return _finish(call())


def _should_drain(error: BaseException | None) -> bool:
    return isinstance(error, Exception | None)


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """A method with the same arguments and documentation, and no ``await``."""

    @functools.wraps(method)
    def blocking(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _finish(method(self._inner, *args, **kwargs))

    return blocking


def _was_interrupted(sequence: Sequence, before: int, error: BaseException) -> bool:
    """Ctrl-C that was held back until a step was over loses its outputs, and so its sequence."""
    if lost := sequence.steps != before and not isinstance(error, Error):
        sequence._end(f"ended when step {sequence.steps} was interrupted")
    return lost


def _blocking_step(
    infer: Callable[Concatenate[Sequence, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(infer)
    def blocking(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        before = (sequence := self._inner).steps
        try:
            return _finish(infer(sequence, *args, **kwargs))
        except BaseException as error:
            _was_interrupted(sequence, before, error)
            raise

    return blocking


class BlockingGeneration:
    """Made by ``BlockingSequence.generate``. Use it in ``for``, on one thread."""

    def __init__(self, sequence: Sequence, generation: Generation) -> None:
        self._sequence = sequence
        self._inner = generation

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        before = self._sequence.steps
        try:
            return _finish(self._inner.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None
        except BaseException as error:
            if _was_interrupted(self._sequence, before, error):
                self._inner.leave()
            raise

    def close(self) -> None:
        """Leave it now, as dropping it would."""
        self._inner.leave()


def _blocking_generate(
    generate: Callable[Concatenate[Sequence, P], Generation],
) -> Callable[Concatenate[Any, P], BlockingGeneration]:
    @functools.wraps(generate)
    def blocking(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> BlockingGeneration:
        return BlockingGeneration(self._inner, generate(self._inner, *args, **kwargs))

    return blocking


class BlockingSequence:
    """Made by ``BlockingEngine.sequence``. Use it in ``with``, or call ``close``."""

    def __init__(self, sequence: Sequence) -> None:
        self._inner = sequence
        self.id = sequence.id
        self.max_length = sequence.max_length

    def __repr__(self) -> str:
        return repr(self._inner).replace("<", "<Blocking", 1)

    @property
    def steps(self) -> int:
        return self._inner.steps

    @property
    def length(self) -> int:
        return self._inner.length

    @property
    def closed(self) -> bool:
        return self._inner.closed

    infer = _blocking_step(Sequence.infer)
    generate = _blocking_generate(Sequence.generate)

    def close(self) -> None:
        """Give up its slot. This never waits, and a step that is under way still ends."""
        self._inner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class BlockingResults:
    """Made by ``BlockingEngine.map``. Use it in ``with``, and then in ``for``, on one thread."""

    def __init__(self, results: Results) -> None:
        self._inner = results

    def __enter__(self) -> Self:
        _finish(self._inner.__aenter__())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if reentry.thread.busy:  # The collector is closing a generator, inside another call.
            self._inner._cancel(soon=True)
        else:
            _finish(self._inner.__aexit__(kind, error, traceback))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        if (outputs := self._inner.take_nowait()) is not None:
            return outputs
        try:
            return _finish(self._inner.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None


class _OutsideCall(Iterator[T]):
    """The caller's iterable may block, be interrupted, and use the harness itself.

    This is no generator, which Ctrl-C would end as though there were no more requests.
    """

    def __init__(self, requests: Iterable[T]) -> None:
        self._read = iter(requests).__next__

    def __next__(self) -> T:
        reentry.thread.busy = False
        try:
            return interrupts.interruptibly(self._read)
        finally:
            reentry.thread.busy = True


class BlockingEngine:
    """Made by ``BlockingHarness.load``. Safe from any number of threads, which share batches."""

    def __init__(self, engine: Engine) -> None:
        self._inner = engine
        self.id: int = engine.id
        self.name: str = engine.name
        self.inputs: Mapping[str, TensorSpec] = engine.inputs
        self.outputs: Mapping[str, TensorSpec] = engine.outputs
        self.profiles: tuple[Profile, ...] = engine.profiles
        self.metadata: Mapping[str, Any] = engine.metadata

    def __repr__(self) -> str:
        return repr(self._inner).replace("<", "<Blocking", 1)

    @property
    def ready(self) -> bool:
        """False once it is closing, or the GPU has failed."""
        return self._inner.ready

    infer = _blocking(Engine.infer)
    trace = _blocking(Engine.trace)
    warmup = _blocking(Engine.warmup)

    def map(
        self,
        requests: Iterable[Mapping[str, Any]],
        *,
        outputs: Collection[str] | None = None,
        device_outputs: bool | Collection[str] = False,
        priority: int = 0,
        timeout: float | None = None,
    ) -> BlockingResults:
        """As ``Engine.map``, for ``with`` and ``for``."""
        if isinstance(requests, Mapping) or not isinstance(requests, Iterable):
            raise InvalidType(f"map takes an iterable of inputs, got {type(requests).__name__}")
        return BlockingResults(
            self._inner.map(
                _OutsideCall(requests),
                outputs=outputs,
                device_outputs=device_outputs,
                priority=priority,
                timeout=timeout,
            )
        )

    def sequence(self, initial: Mapping[str, Any] | None = None) -> BlockingSequence:
        """As ``Engine.sequence``."""
        return BlockingSequence(_whole(lambda: self._inner.sequence(initial)))

    def statistics(self) -> EngineStatistics:
        return _whole(self._inner.statistics)

    def close(self) -> None:
        """Refuse new requests, answer the accepted ones, then free everything."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if reentry.may_wait_for_close():
            _finish(self._inner.__aexit__(kind, error, traceback))
        else:
            self._inner._close_soon(drain=_should_drain(error))


class BlockingSubscription:
    """A context manager and iterator, which ends when the harness closes."""

    def __init__(self, subscription: Subscription) -> None:
        self._inner = subscription

    def __enter__(self) -> Self:
        _finish(self._inner.__aenter__())
        return self

    def __exit__(self, *exception: object) -> None:
        _finish(self._inner.__aexit__())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        try:
            return _finish(self._inner.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None


def _blocking_load(
    load: Callable[Concatenate[Harness, P], Coroutine[Any, Any, Engine]],
) -> Callable[Concatenate[Any, P], BlockingEngine]:
    @functools.wraps(load)
    def blocking(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> BlockingEngine:
        return BlockingEngine(_finish(load(self._inner, *args, **kwargs)))

    return blocking


class BlockingHarness:
    """Made by ``open_blocking``. Safe from any number of threads."""

    def __init__(self, settings: Settings) -> None:
        self._opening = Opening(settings, ThreadWaiters)
        self._inner = _finish(self._opening.__aenter__())
        self.backend = self._inner.backend

    def __repr__(self) -> str:
        return repr(self._inner).replace("<", "<Blocking", 1)

    @property
    def healthy(self) -> bool:
        """False once it is closing, or the GPU has failed. For the gates, see ``report``."""
        return self._inner.healthy

    load = _blocking_load(Harness.load)
    trim = _blocking(Harness.trim)

    def empty(self, shape: int | Shape, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """As ``Harness.empty``."""
        return _whole(lambda: self._inner.empty(shape, dtype))

    def events(self, capacity: int = 10_000) -> BlockingSubscription:
        """Live events from now on: ``with harness.events() as events: for event in events``."""
        return BlockingSubscription(self._inner.events(capacity))

    def report(self) -> Report:
        """The gates' verdicts so far or, once the harness has closed, on the whole run."""
        return _whole(self._inner.report)

    def statistics(self) -> HarnessStatistics:
        return _whole(self._inner.statistics)

    def close(self) -> None:
        """Answer the accepted requests, free everything and end the log."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if reentry.may_wait_for_close():
            _finish(self._opening.__aexit__(kind, error, traceback))
        else:
            self._inner._close_soon(drain=_should_drain(error))


def open_blocking(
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
) -> BlockingHarness:
    """Open a harness whose methods block, with the arguments of ``open_harness``.

    Use it in ``with``, or call ``close()``. One that is never closed is torn down at exit.
    """
    settings = Settings(
        log, logger, backend, device, memory_limit, on_allocate, cache, nvtx, pinned_limit
    )
    return BlockingHarness(settings)
