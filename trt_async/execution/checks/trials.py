"""Runs the checks on lanes of their own, which are gone again before any request comes."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

import msgspec
from msgspec import Struct

from trt_async.backends.base import LoadOptions, Model
from trt_async.backends.files import ModelFile
from trt_async.cache.entries import Entries
from trt_async.errors import Closed
from trt_async.events import Shape
from trt_async.execution.checks.fill import check_fill
from trt_async.execution.checks.precision import OutputError, check_precision
from trt_async.execution.checks.probing import Probe
from trt_async.execution.checks.rows import check_rows
from trt_async.execution.checks.samples import Arrays
from trt_async.execution.checks.state import find_state
from trt_async.execution.checks.steps import Stepper
from trt_async.execution.contexts import Loaded
from trt_async.execution.device import Device
from trt_async.execution.lane import Lane
from trt_async.execution.options import Options
from trt_async.owners import Journal, Trace
from trt_async.owners.blame import sources_of, writers_of
from trt_async.owners.scope import Scope
from trt_async.tensors.call import Call
from trt_async.tensors.forms import Forms
from trt_async.tensors.layout import Layout
from trt_async.tensors.padding import LengthBuckets, Padding
from trt_async.tensors.slots import SlotLayout
from trt_async.tensors.state import State, pairs_of

_MOST_STATE = 64 << 20  # Bytes in a trial's batch, whose state passes through the host.


class Checked(Struct, frozen=True):
    """What the checks found out about a model that passed them. It round-trips through JSON.

    It holds only the padding's cuts. The rest is in the options, and JSON has no infinite fill.
    """

    cuts: dict[str, tuple[int, ...]]
    errors: tuple[OutputError, ...]
    splittable: bool  # Any of a request's rows can be run without the others.
    state: State | None = None

    def padding(self, lengths: LengthBuckets | None) -> Padding | None:
        if lengths is None:
            return None
        return Padding(lengths.axis, tuple(lengths.sizes), dict(lengths.fill), self.cuts)

    def emit(self, journal: Journal, engine: int) -> None:
        for error in self.errors:
            journal.emit(error.event(engine))


def run_checks(
    device: Device,
    bare: Loaded,
    options: Options,
    example: Arrays | None,
    file: ModelFile,
    load_options: LoadOptions,
) -> Checked:
    """Raise ``InvalidModel`` unless the options are safe for the model.

    ``bare`` is the model as loaded from ``file`` with ``load_options``. Only a pass is kept in the
    cache, so a refusal is always worked out afresh.
    """
    entry = load_options.entry("checks", options.lengths, example, options.state, options.mask)
    with entry.locked():
        if (stored := entry.read()) is not None:
            return msgspec.json.decode(stored, type=Checked)
        checked = _check(device, bare, options, example, file, load_options)
        entry.write(msgspec.json.encode(checked))
    return checked


def _check(
    device: Device,
    bare: Loaded,
    options: Options,
    example: Arrays | None,
    file: ModelFile,
    load_options: LoadOptions,
) -> Checked:
    cuts: dict[str, tuple[int, ...]] = {}
    errors: tuple[OutputError, ...] = ()
    batched, splittable = bool(options.max_batch), True
    with closing(_Runner(device, bare, load_options.cancel)) as runner:
        probe, state, stepper, most_rows = runner.probe(example), None, None, None
        if options.state:
            pairs = pairs_of(probe.signature, options.state, options.mask)
            state, step, past = find_state(probe, pairs, options.mask, options.max_batch)
            most_rows = _MOST_STATE // SlotLayout(probe.signature, state).size
            stepper = Stepper(probe, state, step, past)
            probe = stepper.as_probe()
        # This goes first, because the other checks would misreport an overflow.
        if options.precision:
            others = _OtherBuilds(device, bare.engine, file, load_options, example, stepper)
            errors = check_precision(probe, others, options.precision, batched=batched)
        if stepper:
            stepper.check()
        if options.max_batch:
            splittable = check_rows(probe, options.max_batch, most_rows)
        if options.lengths:
            cuts = check_fill(probe, options.lengths, batched=batched).cuts
    return Checked(cuts, errors, splittable, state)


class _Runner:
    """Runs a model on exactly what it is given. Its lane takes no memory until the first run."""

    def __init__(self, device: Device, loaded: Loaded, cancel: threading.Event) -> None:
        self._loaded = loaded
        self._cancel = cancel
        self._forms = Forms(loaded.model.signature, None, None)
        self._lane = Lane(device, loaded)
        self._is_open = False

    def probe(self, example: Arrays | None) -> Probe:
        model = self._loaded.model
        return Probe(
            model.signature, model.epsilon, lambda x: self.run(x).outputs, self._shapes, example
        )

    def run(self, inputs: Arrays) -> Call:
        layout, call = self._trial(inputs)
        self._lane.try_out(layout, call, "load")
        return call

    def _shapes(self, inputs: Arrays) -> dict[str, Shape]:
        return self._lane.output_shapes(*self._trial(inputs))

    def _trial(self, inputs: Arrays) -> tuple[Layout, Call]:
        if self._cancel.is_set():
            raise Closed("the load was cancelled")
        if not self._is_open:
            self._lane.open()
            self._is_open = True
        form = self._forms.of_arrays(inputs)
        (layout,) = form.group.buckets
        assert isinstance(layout, Layout)
        tensors = [inputs[slot.name] for slot in layout.inputs.slots]
        return layout, Call(0, form.group, 1, 0, 0, 0, 0, tensors=tensors, form=form)

    def close(self) -> None:
        with Scope(self._loaded.engine, "load"):
            self._lane.close()


@dataclass
class _OtherBuilds:
    """Loads the same file in other ways. Their memory is charged to the engine being checked."""

    device: Device
    engine: int
    file: ModelFile
    options: LoadOptions
    example: Arrays | None
    stepper: Stepper | None

    @contextmanager
    def original(self) -> Iterator[Probe]:
        with self._running(replace(self.options, precision=None, debug=None)) as runner:
            probe = runner.probe(self.example)
            yield replace(self.stepper, probe=probe).as_probe() if self.stepper else probe

    def trace(self, inputs: Arrays) -> Trace:
        with self._running(replace(self.options, debug=())) as runner:
            call = runner.run(self.stepper.inputs(inputs, None) if self.stepper else inputs)
        assert call.trace is not None
        call.trace.outputs = call.outputs
        return call.trace

    @contextmanager
    def _running(self, options: LoadOptions) -> Iterator[_Runner]:
        device = self.device
        with ExitStack() as last_first:
            with device.occupying_driver(), Scope(self.engine, "load") as scope:
                # The caller's selector and cache are only for the engine that it asked for.
                model = device.backend.load(
                    self.file, replace(options, select=None, cache=Entries())
                )
                last_first.callback(self._unload, model)
                layers = [] if options.debug is None else model.layers()
            weights = device.allocator.still_live(scope.allocations)
            loaded = Loaded(
                self.engine,
                model,
                weights,
                debug=options.debug,
                writers=writers_of(layers),
                sources=sources_of(layers),
            )
            yield last_first.enter_context(closing(_Runner(device, loaded, options.cancel)))

    def _unload(self, model: Model) -> None:
        with self.device.occupying_driver(), Scope(self.engine, "load"):
            model.close()
