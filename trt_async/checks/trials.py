"""Runs the checks on lanes of their own, which are gone again before any request comes."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import msgspec
from msgspec import Struct

from trt_async.backends.base import Compute, Model
from trt_async.cache.entries import Entries
from trt_async.checks.constants import can_be_padded, find_constants
from trt_async.checks.fill import Strides, check_buckets, check_fill
from trt_async.checks.first_step import FirstSteps
from trt_async.checks.precision import OutputError, check_precision
from trt_async.checks.probe import Probe, Scale, Unsound
from trt_async.checks.rows import Batching, check_rows
from trt_async.checks.samples import Arrays, Samples, shapes_of
from trt_async.checks.state import find_state
from trt_async.checks.steps import Stepper
from trt_async.errors import Closed, InferenceError, InvalidModel
from trt_async.events import Shape
from trt_async.execution.contexts import Loaded
from trt_async.execution.device import Device
from trt_async.execution.instance import Instance
from trt_async.execution.lane import Lanes
from trt_async.execution.options import Options
from trt_async.models.dataflow import Dataflow, discontinuous_tensors
from trt_async.models.files import ModelFile
from trt_async.models.options import LoadOptions
from trt_async.owners import Journal, Trace
from trt_async.owners.blame import sources_of, writers_of
from trt_async.owners.scope import Scope
from trt_async.sequences.slots import SlotLayout
from trt_async.sequences.state import Constants, State, constants_of, pairs_of, step_signature
from trt_async.tensors.call import Call
from trt_async.tensors.forms import Forms
from trt_async.tensors.layout import Layout
from trt_async.tensors.padding import LengthBuckets, Padding

_MOST_STATE = 64 << 20  # Bytes in a trial's batch, whose state passes through the host.
_MERGED = (
    "This is a merged decoder, whose branches give different state. Load its "
    "decoder_with_past_model.onnx instead, with the encoder's cache as constants, and give each "
    "sequence the outputs of decoder_model.onnx as initial. Or export one decoder for every step, "
    "as examples/encoder_decoders/export.py does."
)


class Checked(Struct, frozen=True):
    """What the checks found out about a model that passed them. It round-trips through JSON.

    Of the padding it holds only the strides. The rest is in the options, and JSON has no infinite
    fill.
    """

    strides: Strides = {}
    errors: tuple[OutputError, ...] = ()
    batching: Batching | None = None
    state: State | None = None
    short_of_memory: bool = False  # With more, a later load may be able to try more.
    scales: dict[str, Scale] = {}

    def padding(self, lengths: LengthBuckets | None) -> Padding | None:
        if lengths is None:
            return None
        return Padding(lengths.axis, tuple(lengths.sizes), dict(lengths.fill), self.strides)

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
    asked = (
        options.lengths,
        example,
        options.state,
        options.mask,
        options.constants,
        options.max_error,
        Checked.__struct_fields__,  # An entry that lacks one of these is made again.
    )
    entry = load_options.entry("checks", *asked)
    with entry.locked():
        if (stored := entry.read()) is not None:
            return msgspec.json.decode(stored, type=Checked)
        try:
            checked = _check(device, bare, options, example, file, load_options)
        except InvalidModel as error:
            if options.has_sequences and "use_cache_branch" in bare.model.signature.inputs:
                error.args = (f"{error}\n{_MERGED}",)
            raise
        if not checked.short_of_memory:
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
    errors: tuple[OutputError, ...] = ()
    short_of_memory = False
    samples = _samples(bare.model, file, options, example)
    with closing(_Runner(device, bare, load_options)) as runner:
        probe, stepper, constants = runner.probe(samples), None, Constants()
        if options.lengths:
            check_buckets(probe.signature, options.lengths)
        if options.has_sequences:
            pairs = pairs_of(probe.signature, options.state or {}, options.mask)
            step = step_signature(probe.signature, pairs, options.mask)
            names = constants_of(step, options.constants)
            steps = FirstSteps(probe, pairs, options.mask, names, options.max_batch)
            constants = find_constants(steps)
            stepper = Stepper(probe, *find_state(steps, options.max_batch))
            short_of_memory = steps.short_of_memory
        # This goes first, because the other checks would misreport an overflow.
        if options.precision:
            others = _OtherBuilds(device, bare.engine, file, load_options, samples, stepper)
            asked = (options.precision, options.max_error, discontinuous_tensors(file.path))
            converted = stepper.as_probe() if stepper else probe
            errors = check_precision(converted, others, *asked, batched=bool(options.max_batch))
        try:
            batching, strides = _check_sharing(probe, stepper, constants, options)
        except Unsound as error:
            compute = device.backend.reference(file, load_options)
            if compute and _passes(runner.like(probe, compute), stepper, constants, options):
                raise _library_fault(error, device.backend.header.tensorrt, options) from None
            raise InvalidModel(str(error)) from None
        if stepper and can_be_padded(stepper.as_probe(), constants):
            constants = msgspec.structs.replace(constants, padded=True)
    short_of_memory |= batching is not None and batching.rows != options.max_batch
    state = _with(stepper.state, constants) if stepper else None
    return Checked(strides, errors, batching, state, short_of_memory, _scales(probe, file))


def _scales(probe: Probe, file: ModelFile) -> dict[str, Scale]:
    if not (probe.scales and file.is_onnx):
        return probe.scales
    may_tip = discontinuous_tensors(file.path, probe.signature.inputs)
    return {name: it._replace(smooth=name not in may_tip) for name, it in probe.scales.items()}


def _with(state: State, constants: Constants) -> State:
    return msgspec.structs.replace(state, constants=constants)


def _samples(model: Model, file: ModelFile, options: Options, example: Arrays | None) -> Samples:
    specs = model.signature.inputs
    samples = Samples(specs, example, fill=dict(options.lengths.fill) if options.lengths else {})
    if not file.is_onnx:
        return samples
    flow = Dataflow(file.path)
    limits = {name: flow.limit(name) for name, spec in specs.items() if spec.dtype.kind in "iu"}
    return replace(
        samples,
        limits={name: limit for name, limit in limits.items() if limit},
        indices={name for name in specs if flow.becomes_index(name)},
    )


def _check_sharing(
    probe: Probe, stepper: Stepper | None, constants: Constants, options: Options
) -> tuple[Batching | None, Strides]:
    """Show that requests can share a batch, and a length."""
    batching, affordable = None, None
    if stepper:
        slot = SlotLayout(probe.signature, _with(stepper.state, constants))
        affordable = max(_MOST_STATE // slot.size, 4)
        stepper = replace(stepper, probe=probe)
        stepper.check()
        probe = stepper.as_probe()
    if options.max_batch:
        batching = check_rows(probe, options.max_batch, affordable)
    strides = check_fill(probe, options.lengths, batched=bool(batching)) if options.lengths else {}
    return batching, strides


def _passes(probe: Probe, stepper: Stepper | None, constants: Constants, options: Options) -> bool:
    try:
        _check_sharing(probe, stepper, constants, options)
    except (InvalidModel, InferenceError):
        return False
    return True


def _library_fault(error: Unsound, version: str | None, options: Options) -> InvalidModel:
    """TensorRT-RTX 1.6 has been seen to mix up the rows of a Segformer in fp16."""
    other = "without precision" if options.precision else "an export in another precision"
    return InvalidModel(
        f"TensorRT {version} computes this model wrongly: {error.args[0]}. The model is not at "
        "fault, since it passes the same trials on ONNX Runtime. Other kernels may be right, so "
        f"load {other}, or try another release of TensorRT."
    )


class _Runner:
    """Runs a model on exactly what it is given. Its lane takes no memory until the first run."""

    def __init__(self, device: Device, loaded: Loaded, options: LoadOptions) -> None:
        self._loaded = loaded
        self._cancel = options.cancel
        self._with_room = options.with_room
        self._forms = Forms(loaded.model.signature, None, None)
        self._lanes = Lanes(device)  # Its own, since the scheduler knows nothing of trials.
        self._instance = Instance(device, loaded)
        self._is_open = False

    def probe(self, samples: Samples) -> Probe:
        model = self._loaded.model
        return Probe(
            model.signature, model.epsilon, lambda x: self.run(x).outputs, self._shapes, samples
        )

    def like(self, probe: Probe, compute: Compute) -> Probe:
        """The same probe, of the model as another library computes it."""

        def run(inputs: Arrays) -> Arrays:
            self._check_wanted()
            return compute(inputs)

        return replace(probe, run=run, output_shapes=lambda inputs: shapes_of(run(inputs)))

    def run(self, inputs: Arrays) -> Call:
        layout, call = self._trial(inputs)
        self._with_room(partial(self._instance.try_out, layout, call, "load"))
        return call

    def _shapes(self, inputs: Arrays) -> dict[str, Shape]:
        return self._with_room(partial(self._instance.output_shapes, *self._trial(inputs)))

    def _check_wanted(self) -> None:
        if self._cancel.is_set():
            raise Closed("the load was cancelled")

    def _trial(self, inputs: Arrays) -> tuple[Layout, Call]:
        self._check_wanted()
        if not self._is_open:
            self._with_room(self._open)
        form = self._forms.of_arrays(inputs)
        (layout,) = form.group.buckets
        assert isinstance(layout, Layout)
        tensors = [inputs[slot.name] for slot in layout.inputs.slots]
        return layout, Call(0, form.group, 1, 0, 0, 0, 0, tensors=tensors, form=form)

    def _open(self) -> None:
        try:
            self._instance.open(self._lanes, 0)
        except BaseException:
            self.close()
            raise
        self._is_open = True

    def close(self) -> None:
        with Scope(self._loaded.engine, "load"):
            self._instance.close()


@dataclass
class _OtherBuilds:
    """Loads the same file in other ways. Their memory is charged to the engine being checked."""

    device: Device
    engine: int
    file: ModelFile
    options: LoadOptions
    samples: Samples
    stepper: Stepper | None

    @contextmanager
    def original(self) -> Iterator[Probe]:
        with self._running(replace(self.options, precision=None, debug=None)) as runner:
            probe = runner.probe(self.samples)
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
            yield last_first.enter_context(closing(_Runner(device, loaded, options)))

    def _unload(self, model: Model) -> None:
        with self.device.occupying_driver(), Scope(self.engine, "load"):
            model.close()
