"""The blocking ends of an engine's life: load and teardown, in order, on one thread."""

import os
import re
import threading
import time
from functools import partial
from typing import Any

from trt_async.backends.base import Model
from trt_async.backends.files import identify
from trt_async.errors import Closed
from trt_async.events import EngineClosed, EngineLoaded, EngineOpened
from trt_async.execution.checks.fill import check_fill
from trt_async.execution.checks.probing import Probe
from trt_async.execution.checks.rows import check_rows
from trt_async.execution.checks.samples import Arrays
from trt_async.execution.contexts import Loaded
from trt_async.execution.device import Resources
from trt_async.execution.lane import Lane
from trt_async.execution.options import Options
from trt_async.owners.algorithms import inspected
from trt_async.owners.journal import scrub
from trt_async.owners.scope import Scope
from trt_async.runtime.loop import Then, as_error
from trt_async.runtime.requests import Admission
from trt_async.tensors.padding import Padding

_ONNX_LAYER = re.compile(r"\[ONNX Layer: (.*?)\]")


class Holding:
    """Owns everything native that belongs to one engine.

    Teardown is queued behind the load on the same worker, so it needs no care about how far a
    cancelled load had got.
    """

    def __init__(self, shared: Resources, name: str, options: Options) -> None:
        self.id = shared.journal.new_id("engine")
        self.name = scrub(name)
        self.lanes: list[Lane] = []
        self.metadata: dict[str, Any] = {}
        self._shared = shared
        self._options = options
        self._load_options = options.for_backend()
        self._model: Model | None = None
        self.closed = False
        self._waiting: list[Then] = []
        self._asking = threading.Lock()
        self.worker = shared.new_worker(f"engine {self.id}")
        shared.journal.emit(EngineOpened(self.id, self.name))

    def load(self, path: str | os.PathLike[str]) -> None:
        shared, options, started = self._shared, self._options, time.perf_counter()
        file = identify(path)
        self.metadata = file.metadata
        with shared.occupying_driver(), Scope(self.id, "load") as scope:
            self._model = model = shared.backend.load(file, self._load_options)
            debug = self._load_options.debug
            # The inspector holds the GIL for tens of milliseconds, so it runs only on request.
            layers = model.layers() if options.algorithms or debug is not None else []
        for layer in layers if options.algorithms is True else ():
            shared.journal.emit(inspected(self.id, layer))
        weights = shared.allocator.still_live(scope.allocations)
        self.example = None
        if options.example is not None:
            self.example = Admission(shared, model.signature, None, None).example(options.example)
        padding = None
        if options.max_batch or options.lengths:
            padding = self._check(Loaded(self.id, model, weights, None, profile=False, debug=None))
        self.loaded = Loaded(
            self.id, model, weights, padding, options.profile, debug, _writers(layers)
        )
        self.lanes.append(lane := Lane(shared, self.loaded))
        lane.open()
        shared.journal.emit(EngineLoaded(self.id, time.perf_counter() - started))
        shared.sample()

    def _check(self, bare: Loaded) -> Padding | None:
        """Show that batching and padding are safe, on a lane that is gone again afterwards."""
        options, model = self._options, bare.model
        lane = Lane(self._shared, bare)

        def run(inputs: Arrays) -> Arrays:
            if self._load_options.cancel.is_set():
                raise Closed("the load was cancelled")
            return lane.try_out(inputs)

        try:
            lane.open(trial=True)
            probe = Probe(model.signature, model.epsilon, run, lane.output_shapes, self.example)
            if options.max_batch:
                check_rows(probe, options.max_batch)
            if options.lengths:
                return check_fill(probe, options.lengths, batched=bool(options.max_batch))
            return None
        finally:
            lane.worker.join()
            with Scope(self.id, "load"):
                lane.close()

    def close_soon(self, then: Then) -> None:
        """From any thread, any number of times. ``then`` runs on the loop, if there is one."""
        self._load_options.cancel.set()
        with self._asking:
            if self.closed:
                self._shared.loop.soon(lambda: then(None))
                return
            self._waiting.append(then)
            self.worker.submit(self._close_and_tell)  # Only the first comes before the stop.
            self.worker.stop()

    def _close_and_tell(self) -> None:
        error = None
        try:
            self._close()
        except BaseException as exception:
            error = as_error(exception)
        with self._asking:
            self.closed = True
        for then in self._waiting:
            self._shared.loop.soon(partial(then, error))

    def _close(self) -> None:
        """Drain, then contexts, engine and runtime."""
        lanes = self.lanes.copy()
        for lane in lanes:
            lane.worker.join()
        try:
            with self._shared.occupying_driver(), Scope(self.id, "close"):
                for lane in lanes:
                    lane.close()
                if self._model is not None:
                    self._model.close()
        finally:
            self._shared.journal.emit(EngineClosed(self.id))


def _writers(layers: list[dict[str, Any]]) -> dict[str, str]:
    """For each tensor, the ONNX nodes that were fused to write it, or else TensorRT's layer."""
    return {
        tensor["Name"]: scrub(
            " + ".join(_ONNX_LAYER.findall(layer.get("Metadata", ""))) or layer["Name"]
        )
        for layer in layers
        for tensor in layer.get("Outputs", ())
    }
