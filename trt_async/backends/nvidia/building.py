"""ONNX in, plan out. TensorRT-RTX does this with no GPU."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from trt_async.backends import lacks_gpu_packages
from trt_async.backends.nvidia.destruction import can_take_over, destroy_without_gil
from trt_async.backends.nvidia.library import Library, find_library
from trt_async.backends.nvidia.names import input_names
from trt_async.backends.nvidia.parsing import nodes_not_built, nodes_not_parsed, parse
from trt_async.backends.nvidia.unsupported import why_not_built, why_not_parsed
from trt_async.backends.plug import Plug, attached, for_life
from trt_async.errors import Closed, Error, InvalidInput, InvalidModel, OutOfMemory, Unavailable
from trt_async.events import Event, Line
from trt_async.models.conversion import converted
from trt_async.models.files import ModelFile, identify
from trt_async.models.options import LoadOptions
from trt_async.models.ranges import resolve_profiles, small_batch_profiles
from trt_async.models.signature import TensorSpec, dtype_of
from trt_async.owners import Journal, LoggerOwner, ProgressOwner, SelectorOwner
from trt_async.owners.journal import scrub
from trt_async.owners.scope import Scope, current_scope, failure

#: Bytes. The builder does not ask our allocator, so weights that fill the GPU make way beforehand.
_ROOM_TO_BUILD = 2 << 30


def build_plan(library: Library, journal: Journal, file: ModelFile, options: LoadOptions) -> Any:
    """Return the plan, as a buffer. Without ``precision``, tensors keep the file's types."""
    if not hasattr(library.trt, "Builder"):
        raise Unavailable(f"{library.trt.__name__} has no builder. Build a plan elsewhere.")
    # RTX specialises its kernels for each shape as it runs, so more profiles would gain it nothing.
    small_batches = bool(options.max_batch) and library.line is not Line.RTX
    with converted(file, options) as source:
        try:
            with ExitStack() as stack:
                plan = _Build(library, journal, options, stack, small_batches).run(source)
        except _SmallBatchesRefused:
            current_scope().messages.clear()
            with ExitStack() as stack:
                plan = _Build(library, journal, options, stack, small_batches=False).run(source)
    if can_take_over(library):
        destroy_without_gil(plan)
    return plan


def build_file(path: Path, options: LoadOptions, emit: Callable[[Event], None]) -> Any:
    """``build_plan``, for a caller that has no harness."""
    library, file = find_library(), identify(path)
    if not file.is_onnx:
        raise InvalidModel(f"{file.path} is not an ONNX file")
    journal = Journal(emit, library.line)
    logger = LoggerOwner(journal)
    with Scope(phase="build"), attached(logger, library.logger_socket(logger)):
        library.load_plugins(options.plugins)
        return build_plan(library, journal, file, options)


def _workspace(options: LoadOptions) -> int:
    """By default TensorRT times tactics in all of the GPU's memory, which requests need too."""
    try:
        from trt_async.backends.nvidia.driver import Device, current_ordinal
    except ImportError as error:
        raise lacks_gpu_packages(error) from error
    device, asked = Device(current_ordinal()), options.max_workspace

    def check_room() -> None:
        if (shortfall := _ROOM_TO_BUILD - device.available()) > 0:
            raise OutOfMemory.lacking(shortfall, "the GPU has little room for a build")

    if device.available() < _ROOM_TO_BUILD:
        with suppress(OutOfMemory):
            options.with_room(check_room)
    free = device.available()
    return free // 2 if asked is None else min(asked, free)


class _SmallBatchesRefused(Exception):
    """A build with the profiles that we added has failed. Some other size, such as a shape
    tensor's value, may have to follow the batch's."""


class _Build:
    def __init__(
        self,
        library: Library,
        journal: Journal,
        options: LoadOptions,
        stack: ExitStack,
        small_batches: bool,
    ) -> None:
        self._trt, self._line, self._options = library.trt, library.line, options
        self._small_batches = small_batches
        # RTX times no tactics, and a selector has to be offered them all.
        self._keeps_timings = library.line is not Line.RTX and options.select is None
        trt, shims, engine = library.trt, library.shims, current_scope().engine
        self._timings: Any = None
        # It gets no error recorder. The parser would hand that back to the network as it dies,
        # and the bindings destroy the network first.
        self._builder = trt.Builder(library.logger)
        stack.callback(self._close)

        typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        self._network = self._builder.create_network(typed)
        self._parser = trt.OnnxParser(self._network, library.logger)
        self._config = self._builder.create_builder_config()
        self._config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        if library.line is not Line.RTX:  # Which builds with no GPU.
            pool = trt.MemoryPoolType.WORKSPACE
            self._config.set_memory_pool_limit(pool, _workspace(options))

        progress = ProgressOwner(journal, engine, options.cancel)
        socket = self._socket("progress_monitor", shims.progress_monitor(progress))
        stack.enter_context(attached(progress, socket))
        if options.select is not None:
            if not hasattr(trt, "IAlgorithmSelector"):
                raise Unavailable(f"line {library.line} has no algorithm selector; 10 has one")
            selector = SelectorOwner(journal, engine, options.select)
            socket = self._socket("algorithm_selector", shims.algorithm_selector(selector))
            stack.enter_context(attached(selector, socket))

    def _socket(self, attribute: str, shim: Any) -> Plug:
        return for_life(shim, lambda shim: setattr(self._config, attribute, shim))

    def run(self, file: ModelFile) -> Any:
        if not parse(self._parser, file.path, self._options.shapes):
            errors = [self._parser.get_error(i).desc() for i in range(self._parser.num_errors)]
            current_scope().messages[:0] = map(scrub, errors)
            culprits, cause = nodes_not_parsed(self._parser), why_not_parsed(self._parser)
            remedy = "If it is damaged, export it again."
            raise self._failure(f"parse {file.path}", culprits, cause, remedy)
        self._add_profiles()
        debug = self._options.debug
        if debug is not None and (unmarked := self._mark_debug(debug)):
            raise InvalidInput(f"debug names {sorted(unmarked)}, which no layer writes")
        plan = None
        if not self._options.cancel.is_set():
            plan = self._build()
        if self._options.cancel.is_set():
            raise Closed("the build was cancelled")
        if plan is None and self._small_batches:
            raise _SmallBatchesRefused
        if plan is None:
            culprits = nodes_not_built(self._network, file.path, current_scope().messages)
            cause = why_not_built(self._line, self._network, current_scope().messages)
            raise self._failure(f"build {file.path}", culprits, cause)
        return plan

    def _build(self) -> Any:
        if not self._keeps_timings:
            return self._builder.build_serialized_network(self._network, self._config)
        entry = self._options.cache.entry("timings")
        stored = entry.read()
        if not self._use_timings(b"" if stored is None else stored) and stored is not None:
            entry.reject("TensorRT refuses it")
            current_scope().messages.clear()
            self._use_timings(b"")
        plan = self._builder.build_serialized_network(self._network, self._config)
        # Even a build that failed or was cancelled has timed some layers.
        if self._timings is not None and (timings := self._timings.serialize()) is not None:
            entry.write(timings)
        return plan

    def _use_timings(self, data: Any) -> bool:
        self._timings = self._config.create_timing_cache(data)
        return self._timings is not None and self._config.set_timing_cache(self._timings, False)

    def _failure(self, what: str, culprits: str, cause: str, remedy: str = "") -> Error:
        if culprits:
            what += f": {self._trt.__name__} {self._trt.__version__} cannot take {scrub(culprits)}"
            remedy = "Export the model another way or, for a custom operator, pass plugins=."
        return failure(InvalidModel, f"TensorRT cannot {what}", cause or remedy)

    def _add_profiles(self) -> None:
        found = {
            tensor.name: (
                tensor.dtype.name,
                tuple(tensor.shape),
                tensor.is_shape_tensor,
                [tensor.get_dimension_name(axis) or "" for axis in range(len(tensor.shape))],
            )
            for tensor in map(self._network.get_input, range(self._network.num_inputs))
        }
        outputs = [self._network.get_output(i).name for i in range(self._network.num_outputs)]
        names, inputs, axes = input_names(found, outputs), {}, {}
        for name, native in names.items():
            kind, shape, by_value, axes[name] = found[native]
            inputs[name] = TensorSpec(name, dtype_of(name, kind), shape, by_value)
        dynamic = [spec for spec in inputs.values() if spec.is_shape_tensor or -1 in spec.shape]
        options = self._options
        profiles = resolve_profiles(
            inputs, options.shapes, options.max_batch, options.axes, axes, options.state
        )
        if self._small_batches and len(profiles) == 1:  # Whoever gives several has chosen them.
            added = small_batch_profiles(inputs, profiles[0], axes, options.state)
        else:
            added = ()
        self._small_batches = bool(added)
        for ranges in (*profiles, *added) if dynamic else ():
            profile = self._builder.create_optimization_profile()
            for spec in dynamic:
                put = profile.set_shape_input if spec.is_shape_tensor else profile.set_shape
                put(names[spec.name], *ranges[spec.name])
            if self._config.add_optimization_profile(profile) < 0:
                raise failure(InvalidInput, f"TensorRT refuses the ranges {ranges}")

    def _mark_debug(self, names: tuple[str, ...]) -> set[str]:
        if hasattr(self._network, "mark_unfused_tensors_as_debug_tensors"):  # Since 10.12.
            self._network.mark_unfused_tensors_as_debug_tensors()
        unmarked = set(names)
        for layer in map(self._network.get_layer, range(self._network.num_layers)):
            for tensor in map(layer.get_output, range(layer.num_outputs)):
                if tensor is not None and tensor.name in unmarked:
                    self._network.mark_debug(tensor)
                    unmarked.remove(tensor.name)
        return unmarked

    def _close(self) -> None:
        self._parser = self._config = self._timings = self._network = self._builder = None
