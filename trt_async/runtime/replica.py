"""A model on one GPU, with its instances: loading, growing and teardown, all on one thread."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trt_async import _heap
from trt_async._outcome import Outcome
from trt_async.backends.base import Model
from trt_async.backends.preloaded import preloaded_plugins
from trt_async.cache.entries import Entries, Kind, StoredEntries
from trt_async.cache.entries import Outcome as CacheOutcome
from trt_async.checks.first_inputs import first_inputs, first_steps
from trt_async.checks.samples import Arrays
from trt_async.checks.trials import Checked, run_checks
from trt_async.errors import Error, InvalidInput, InvalidType, OutOfMemory
from trt_async.events import (
    CacheUsed,
    Declined,
    EngineClosed,
    EngineLoaded,
    EngineOpened,
    LaneOpened,
    Unbatched,
)
from trt_async.execution.capture import Replay
from trt_async.execution.contexts import Loaded
from trt_async.execution.device import Device
from trt_async.execution.draft import Draft
from trt_async.execution.instance import Instance
from trt_async.execution.job import as_error
from trt_async.execution.lane import Lanes, size_class
from trt_async.execution.options import Options
from trt_async.execution.weights import Weights
from trt_async.models.conversion import converter_version
from trt_async.models.files import ModelFile, identify
from trt_async.models.signature import Signature
from trt_async.owners.algorithms import inspected
from trt_async.owners.blame import sources_of, writers_of
from trt_async.owners.journal import scrub
from trt_async.owners.scope import Scope
from trt_async.runtime.auditor import Auditor
from trt_async.runtime.room import Room
from trt_async.scheduling.actions import LaneKey, Page
from trt_async.sequences.slots import SlotLayout
from trt_async.sequences.state import pairs_of, step_signature
from trt_async.tensors.call import Call
from trt_async.tensors.forms import Forms
from trt_async.tensors.layout import Layout


class Replica:
    """Owns everything native that belongs to one engine.

    Teardown is queued on the same worker as the load and the opening of lanes, so it needs no care
    about how far either had got.
    """

    loaded: Loaded
    weights: Weights
    auditor: Auditor

    def __init__(self, device: Device, lanes: Lanes, name: str, options: Options) -> None:
        self.id = device.journal.new_id("engine")
        self.name = scrub(name)
        self.instances: list[Instance] = []  # Only the worker changes this.
        self.metadata: dict[str, Any] = {}
        self.example: Arrays | None = None
        self.first_inputs: list[list[Arrays]] = []
        self._opened = time.perf_counter()
        self._loose: set[Draft | Replay] = set()  # What belongs to no lane, and has to be closed.
        self.closed = Outcome()
        self._device = device
        self._lanes = lanes
        self._torn = False
        self._options = options
        self._load_options = options.for_backend()
        self.cancel = self._load_options.cancel
        #: Where it has plugins from, other than TensorRT's own.
        self.foreign_code = [*self._load_options.plugins, *preloaded_plugins()]
        self.foreign_code += ["the plan's own host code"] * bool(options.allow_host_code)
        self._model: Model | None = None
        self.worker = device.new_worker(f"engine {self.id}")
        device.journal.emit(EngineOpened(self.id, self.name))

    def close_soon(self, *, torn: bool = False) -> None:
        """From any thread, any number of times. No instance may be given more work afterwards.

        ``torn`` says that an interrupt may have left some of its batches running.
        """
        self._torn |= torn
        self.cancel.set()
        self.worker.submit(self._close)
        self.worker.stop()

    def join(self) -> None:
        """Block until it has been torn down, which may have to wait for its running batches."""
        self.closed.add_callback((closed := threading.Event()).set)
        closed.wait()
        self.worker.join()

    def end_load(self) -> None:
        self.first_inputs = []
        self._device.journal.emit(EngineLoaded(self.id, time.perf_counter() - self._opened))
        self.worker.submit(self._device.sample)
        self.trim_soon()

    def trim_soon(self) -> None:
        """Building and compiling leave much freed memory with malloc."""
        self.worker.submit(_heap.trim)

    def keep(self, thing: Draft | Replay) -> None:
        """From any thread. Teardown closes it, unless ``discard_soon`` has."""
        self._loose.add(thing)

    def discard_soon(self, thing: Draft | Replay) -> None:
        """To destroy a context is slow, so no lane does it."""
        self.worker.submit(partial(self._discard, thing))

    # On the worker

    def load(self, path: str | os.PathLike[str], with_room: Room) -> None:
        device, options = self._device, self._options
        file = identify(path)
        self.metadata = file.metadata
        load_options = replace(
            self._load_options, cache=self._cache_entries(file), with_room=with_room
        )
        device.outputs.flush()
        with device.occupying_driver(), Scope(self.id, "load", pageable=True) as scope:
            self._model = model = device.backend.load(file, load_options)
            debug = self._load_options.debug
            # The inspector holds the GIL for tens of milliseconds, so it runs only on request.
            layers = model.layers() if options.algorithms or debug is not None else []
        for layer in layers if options.algorithms is True else ():
            device.journal.emit(inspected(self.id, layer))
        weights, checked = device.allocator.still_live(scope.allocations), Checked()
        self.weights = Weights(device, weights)
        signature = model.signature  # As callers see it, and so as the example has it.
        if options.state:
            pairs = pairs_of(signature, options.state, options.mask)
            signature = step_signature(signature, pairs, options.mask)
        if options.example is not None:
            self.example = self._checked_example(signature, options.example)
        if options.max_batch or options.lengths or options.precision or options.has_sequences:
            bare = Loaded(self.id, model, weights)
            checked = run_checks(device, bare, options, self.example, file, load_options)
            if checked.short_of_memory and with_room.was_crowded:  # It is tried again, alone.
                raise OutOfMemory("other loads had the memory that the checks at load needed")
            checked.emit(device.journal, self.id)
        max_batch, splittable = checked.batching or (None, True)
        if max_batch != options.max_batch:
            why = f"there was no memory to check batches of more than {max_batch} rows"
            device.journal.emit(Declined(self.id, "graph", why))
        self.loaded = Loaded(
            self.id,
            model,
            weights,
            max_batch=max_batch,
            lengths=checked.padding(options.lengths),
            profile=options.profile,
            debug=debug,
            writers=writers_of(layers),
            sources=sources_of(layers),
            splittable=splittable,
            slot_layout=SlotLayout(model.signature, checked.state) if checked.state else None,
        )
        self.auditor = Auditor(device, self.loaded, checked.scales)
        model.end_trials()
        if checked.state:
            # The example has constants for the trials' sake, and no step takes them.
            signature = step_signature(signature, {}, *(t.input for t in checked.state.supplied))
            self.example = self.example and {n: self.example[n] for n in signature.inputs}
            self.first_inputs = first_steps(signature, checked.state, options, self.example)
            if (max_batch or 1) > 1:
                for reason in checked.state.why_steps_run_apart():
                    device.journal.emit(Unbatched(self.id, scrub(reason)))
        else:
            self.first_inputs = first_inputs(signature, options, self.example)
        instance = with_room(partial(self.open_instance, (size_class(model.scratch_size), 0), None))
        if not self.first_inputs:
            with_room(partial(instance.prepare, {}))
        device.outputs.engines.add(self.id)

    def _cache_entries(self, file: ModelFile) -> Entries:
        device, options = self._device, self._load_options
        if device.cache is None:
            return Entries()

        def report(what: Kind, outcome: CacheOutcome, why: str) -> None:
            device.journal.emit(CacheUsed(self.id, what, outcome, scrub(why)))

        machine = [*device.backend.machine, converter_version() if options.precision else ""]
        files = [file.path, *file.weights, *map(Path, options.plugins)]
        return StoredEntries(device.cache, machine, files, options.cancel, report)

    def _checked_example(self, signature: Signature, given: Any) -> Arrays:
        try:
            example = self._device.importer.example(signature, given)
            Forms(signature, None, None).of_arrays(example)
        except (InvalidInput, InvalidType) as error:
            raise type(error)(f"in the example, {error}") from error
        return example

    def page(self, page: Page, mapped: Callable[[], None]) -> Error | None:
        try:
            if page.out:
                # A graph only reads its weights, but nothing is known of what a plugin does.
                save = page.save or self.auditor.has_enqueued or bool(self.foreign_code)
                self.weights.page_out(save=save)
                self.auditor.has_enqueued = False
            else:
                self.weights.page_in(mapped)
        except BaseException as exception:
            return as_error(exception)
        return None

    def compile(self, draft: Draft) -> None:
        if not self.cancel.is_set():
            draft.compile()

    def _discard(self, thing: Draft | Replay) -> None:
        if thing not in self._loose:  # Teardown was ahead of it.
            return
        self._loose.remove(thing)
        # Nobody waits for this, and what went wrong is on record.
        with suppress(Error), self._device.occupying_driver(), Scope(self.id, "graph"):
            thing.close()
            self.loaded.model.save_kernels()

    def open_instance(self, key: LaneKey, graphs: Mapping[Layout, Call] | None) -> Instance:
        instance = Instance(self._device, self.loaded)
        self.instances.append(instance)
        try:
            instance.open(self._lanes, key, like=self.instances[0] if self.instances[1:] else None)
            if graphs is not None:
                instance.prepare(graphs)
        except BaseException:
            self.close_instance(instance)
            raise
        self._device.journal.emit(LaneOpened(self.id, instance.lane.id, instance.lane.stream.id))
        return instance

    def close_instance(self, instance: Instance) -> None:
        self.instances.remove(instance)
        with Scope(self.id, "close"):
            instance.close()

    def _close(self) -> None:
        """Wait for the instances, then free the contexts, the engine and the runtime."""
        if self.closed.done:
            return
        device, error = self._device, None
        for instance in self.instances:
            instance.stop()
        if self._torn:
            with suppress(Error):
                device.drain()
        try:
            with device.occupying_driver(), Scope(self.id, "close"), ExitStack() as last_first:
                last_first.callback(device.pool.trim)
                if hasattr(self, "weights"):
                    last_first.callback(self.weights.close)
                if self._model is not None:
                    last_first.callback(self._model.close)
                    last_first.callback(self._model.save_kernels)
                while self.instances:
                    last_first.callback(self.instances.pop().close)
                while self._loose:
                    last_first.callback(self._loose.pop().close)
                device.outputs.end_engine(self.id)
        except BaseException as exception:
            error = as_error(exception)
        device.journal.emit(EngineClosed(self.id))
        self.closed.set(error)
