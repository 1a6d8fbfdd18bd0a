"""Wraps the few methods of TensorRT's classes through which memory is taken and work is done."""

import functools
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from trt_async.events import EngineLoaded, EngineOpened
from trt_async.owners import Owner
from trt_async.owners.scope import Scope, active_scope
from trt_async.watching.origins import origin
from trt_async.watching.session import Session


class Patches:
    """The classes themselves are changed, so names imported earlier are watched too.

    ``session`` is first called when the program first needs the GPU, and so after it has had its
    chance to set ``CUDA_VISIBLE_DEVICES``, or to fork.
    """

    def __init__(self, trt: Any, session: Callable[[], Session], undo: ExitStack) -> None:
        self._session = session
        self._undo = undo
        self._equipped: WeakSet[Any] = WeakSet()
        self._engine_of: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # Also of contexts.
        self._set_allocator = trt.Runtime.gpu_allocator.fset
        self._replace(trt.Runtime, "gpu_allocator", property(None, self._equip))
        self._wrap(trt.Runtime, "deserialize_cuda_engine", self._deserialize)
        for name in ("create_execution_context", "create_execution_context_without_device_memory"):
            self._wrap(trt.ICudaEngine, name, self._create_context)
        for name in ("execute_async_v3", "execute_v2"):
            self._wrap(trt.IExecutionContext, name, self._execute)

    def _replace(self, kind: type, name: str, replacement: object) -> None:
        self._undo.callback(setattr, kind, name, vars(kind)[name])
        setattr(kind, name, replacement)

    def _wrap(self, kind: type, name: str, wrapper: Callable[..., Any]) -> None:
        if name in vars(kind):
            original = getattr(kind, name)

            @functools.wraps(original)
            def method(target: Any, /, *args: Any, **kwargs: Any) -> Any:
                if active_scope() is not None:  # A harness's own call, and on its own record.
                    return original(target, *args, **kwargs)
                return wrapper(original, target, *args, **kwargs)

            self._replace(kind, name, method)

    def _equip(self, runtime: Any, theirs: Any) -> None:
        if not isinstance(getattr(theirs, "owner", None), Owner):  # Else it is on record already.
            session = self._session()
            if theirs is not None or session.has_gpu:
                theirs = session.allocator_for(theirs)
        self._set_allocator(runtime, theirs)
        self._equipped.add(runtime)

    def _deserialize(self, original: Any, runtime: Any, /, *args: Any, **kwargs: Any) -> Any:
        if runtime not in self._equipped:
            self._equip(runtime, None)
        journal, started = self._session().journal, time.perf_counter()
        engine_id = journal.new_id("engine")
        journal.emit(EngineOpened(engine_id, f"engine of {os.path.basename(origin())}"))
        with _Call(engine_id, "load"):
            engine = original(runtime, *args, **kwargs)
        if engine is not None:
            self._engine_of[engine] = engine_id
            journal.emit(EngineLoaded(engine_id, time.perf_counter() - started))
        return engine

    def _create_context(self, original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        engine_id = self._engine_of.get(engine, 0)
        with _Call(engine_id, "context"):
            context = original(engine, *args, **kwargs)
        if context is not None:
            self._engine_of[context] = engine_id
        return context

    def _execute(self, original: Any, context: Any, /, *args: Any, **kwargs: Any) -> Any:
        engine_id, started = self._engine_of.get(context, 0), time.perf_counter()
        stream: Any = kwargs.get("stream_handle", args[0] if args else None)
        own = int(stream) if hasattr(stream, "__int__") else None  # execute_v2 has a list there.
        with _Call(engine_id, "infer", stream=own):
            succeeded = original(context, *args, **kwargs)
        self._session().count_inference(engine_id, time.perf_counter() - started, succeeded)
        return succeeded


class _Call(Scope):
    """A call that the program makes: it must end as it would have unwatched."""

    def __exit__(self, *exception: Any) -> None:
        self.exceptions.clear()
        super().__exit__(*exception)
