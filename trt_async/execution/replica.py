"""A model on one GPU, with its lanes: loading, growing and teardown, in order, on one thread."""

import os
import time
from contextlib import ExitStack
from typing import Any

from trt_async._outcome import Outcome
from trt_async.backends.base import Model
from trt_async.backends.files import identify
from trt_async.errors import InvalidInput, InvalidType
from trt_async.events import EngineClosed, EngineLoaded, EngineOpened, LaneOpened
from trt_async.execution.checks.samples import Arrays
from trt_async.execution.checks.trials import run_checks
from trt_async.execution.contexts import Loaded
from trt_async.execution.device import Device
from trt_async.execution.job import as_error
from trt_async.execution.lane import Lane
from trt_async.execution.options import Options
from trt_async.owners.algorithms import inspected
from trt_async.owners.blame import sources_of, writers_of
from trt_async.owners.journal import scrub
from trt_async.owners.scope import Scope
from trt_async.tensors.forms import Forms
from trt_async.tensors.inputs import values_of
from trt_async.tensors.layout import Placement


class Replica:
    """Owns everything native that belongs to one engine.

    Teardown is queued on the same worker as the load and the opening of lanes, so it needs no care
    about how far either had got.
    """

    loaded: Loaded

    def __init__(self, device: Device, name: str, options: Options) -> None:
        self.id = device.journal.new_id("engine")
        self.name = scrub(name)
        self.lanes: list[Lane] = []  # Only the worker changes this.
        self.metadata: dict[str, Any] = {}
        self.example: Arrays | None = None
        self.closed = Outcome()
        self._device = device
        self._options = options
        self._load_options = options.for_backend()
        self._model: Model | None = None
        self.worker = device.new_worker(f"engine {self.id}")
        device.journal.emit(EngineOpened(self.id, self.name))

    def close_soon(self) -> None:
        """From any thread, any number of times. No lane may be given more work afterwards."""
        self._load_options.cancel.set()
        self.worker.submit(self._close)
        self.worker.stop()

    # On the worker

    def load(self, path: str | os.PathLike[str]) -> None:
        device, options, started = self._device, self._options, time.perf_counter()
        file = identify(path)
        self.metadata = file.metadata
        device.outputs.flush()
        with device.occupying_driver(), Scope(self.id, "load") as scope:
            self._model = model = device.backend.load(file, self._load_options)
            debug = self._load_options.debug
            # The inspector holds the GIL for tens of milliseconds, so it runs only on request.
            layers = model.layers() if options.algorithms or debug is not None else []
        for layer in layers if options.algorithms is True else ():
            device.journal.emit(inspected(self.id, layer))
        weights, padding = device.allocator.still_live(scope.allocations), None
        if options.example is not None:
            self.example = self._checked_example(model, options.example)
        if options.max_batch or options.lengths or options.precision:
            bare = Loaded(self.id, model, weights)
            checked = run_checks(device, bare, options, self.example, file, self._load_options)
            checked.emit(device.journal, self.id)
            padding = checked.padding(options.lengths)
        batching = bool(options.max_batch)
        wiring = (writers_of(layers), sources_of(layers))
        self.loaded = Loaded(
            self.id, model, weights, batching, padding, options.profile, debug, *wiring
        )
        self.open_lane()
        device.outputs.engines.add(self.id)
        device.journal.emit(EngineLoaded(self.id, time.perf_counter() - started))
        device.sample()

    def _checked_example(self, model: Model, given: Any) -> Arrays:
        signature = model.signature
        try:
            example = self._device.importer.example(signature, given)
            extents = {
                name: values_of(spec, example[name])
                if spec.is_shape_tensor
                else example[name].shape
                for name, spec in signature.inputs.items()
            }
            Forms(signature, None, None).of(extents, Placement(frozenset(), (), ()))
        except (InvalidInput, InvalidType) as error:
            raise type(error)(f"in the example, {error}") from error
        return example

    def open_lane(self) -> Lane:
        lane = Lane(self._device, self.loaded)
        self.lanes.append(lane)
        try:
            lane.open(like=self.lanes[0] if self.lanes[1:] else None)
        except BaseException:
            self.close_lane(lane)
            raise
        self._device.journal.emit(LaneOpened(self.id, lane.id, lane.stream.id))
        return lane

    def close_lane(self, lane: Lane) -> None:
        self.lanes.remove(lane)
        with Scope(self.id, "close"):
            lane.close()

    def _close(self) -> None:
        """Wait for the lanes, then free the contexts, the engine and the runtime."""
        if self.closed.done:
            return
        device, error = self._device, None
        for lane in self.lanes:
            lane.worker.join()
        try:
            with device.occupying_driver(), Scope(self.id, "close"), ExitStack() as last_first:
                if self._model is not None:
                    last_first.callback(self._model.close)
                while self.lanes:
                    last_first.callback(self.lanes.pop().close)
                device.outputs.engines.discard(self.id)
                device.outputs.flush()
        except BaseException as exception:
            error = as_error(exception)
        device.journal.emit(EngineClosed(self.id))
        self.closed.set(error)
