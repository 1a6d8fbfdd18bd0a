"""The probes. Each drives one path as a user would, and checks the answers that it gets.

A probe that returns has proven nothing yet. That is for its log to show.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trt_async.backends.nvidia.building import build_file
from trt_async.backends.nvidia.library import find_library
from trt_async.errors import InferenceError, InvalidModel
from trt_async.events import Interface, Line, supports
from trt_async.models import sample
from trt_async.models.options import LoadOptions
from trt_async.owners import AllocatorOwner
from trt_async.owners.debug import Trace
from trt_async.runtime.blocking import BlockingEngine, BlockingHarness, open_blocking
from trt_async.watching import watch

_ROWS = 8


class Lacking(Exception):
    """The backend has no such path, or none that can be reached."""


@dataclass(frozen=True)
class Bench:
    """Where a probe runs."""

    backend: str
    device: int
    folder: Path
    log: Path

    @property
    def is_real(self) -> bool:
        return self.backend == "tensorrt"

    @property
    def is_rtx(self) -> bool:
        return self.is_real and find_library().line is Line.RTX

    def require_real(self) -> None:
        if not self.is_real:
            raise Lacking("the dry-run backend has none")

    def open(self) -> BlockingHarness:
        """With no cache, since a cached plan would skip the callbacks of a build."""
        return open_blocking(self.log, False, self.backend, self.device, cache=False)

    def model(self) -> Path:
        sample.save_perceptron(path := self.folder / "perceptron.onnx", _ROWS)
        return path

    def plan(self) -> bytes:
        from trt_async.backends.nvidia.driver import Device  # The dry-run has no cuda-bindings.

        Device(self.device).adopt_thread()  # So that the plan is for that GPU.
        return bytes(build_file(self.model(), LoadOptions(), lambda event: None))

    @contextmanager
    def engine(self, graphs: int | None = 0, **options: Any) -> Iterator[BlockingEngine]:
        """With no graphs unless they are asked for, since a replay makes no callbacks."""
        with self.open() as harness:
            yield harness.load(self.model(), lanes=1, graphs=graphs, **options)


def _inputs(seed: int = 0) -> dict[str, Any]:
    return {"x": np.random.default_rng(seed).normal(size=(_ROWS, 256)).astype(np.float32)}


def _ask(engine: BlockingEngine) -> None:
    for inputs in map(_inputs, range(3)):
        if not np.allclose(engine.infer(inputs)["y"], sample.perceptron(inputs["x"]), atol=1e-2):
            raise InferenceError("an answer differs from NumPy's")


def _infer(bench: Bench, **options: Any) -> None:
    with bench.engine(**options) as engine:
        _ask(engine)


def _synchronous_allocator(bench: Bench) -> None:
    """The harness never uses this interface, but a watched program may."""
    bench.require_real()
    library, plan = find_library(), bench.plan()
    with watch(bench.log, logger=False) as watcher:
        runtime = library.trt.Runtime(library.logger)
        owner = AllocatorOwner(watcher.journal, watcher.memory)
        watcher.attach(
            owner,
            lambda shim: setattr(runtime, "gpu_allocator", shim),
            interface=Interface.GPU_ALLOCATOR,
        )
        loaded = runtime.deserialize_cuda_engine(plan) is not None  # The engine dies at once.
        owner.close()
    if not loaded:
        raise InvalidModel("TensorRT cannot load a plan with this allocator")


def _data_dependent_shapes(bench: Bench) -> None:
    sample.save_nonzero(model := bench.folder / "nonzero.onnx")
    with bench.open() as harness:
        try:
            engine = harness.load(model, lanes=1, graphs=0)
        except InvalidModel:
            if bench.is_rtx:
                raise Lacking("TensorRT-RTX has no NonZero or NMS") from None
            raise
        for values in ([0, 5, 0, 7], [0, 0, 0, 0], [1, 2, 3, 4]):
            x = np.array(values, np.float32)
            if not np.array_equal(found := engine.infer({"x": x})["y"], np.nonzero(x)):
                raise InferenceError(f"NonZero of {values} gave {found.tolist()}")


def _trace(bench: Bench, marked: list[str]) -> Trace:
    sample.save_layered(model := bench.folder / "layered.onnx")
    x = np.random.default_rng(0).random((8, 64), np.float32)
    with bench.open() as harness:
        return harness.load(model, lanes=1, debug=marked or True).trace({"x": x}, copy=marked)


def _unfused_debug_tensors(bench: Bench) -> None:
    marking = "mark_unfused_tensors_as_debug_tensors"
    if bench.is_real and not hasattr(find_library().trt.INetworkDefinition, marking):
        raise Lacking("they came with TensorRT 10.12")
    trace = _trace(bench, [])
    if trace.first_bad is not None:
        raise InferenceError(f"tensor {trace.first_bad.tensor!r} was read as NaN or Inf")


def _marked_debug_tensors(bench: Bench) -> None:
    trace = _trace(bench, ["shares"])
    if trace.missing and bench.is_rtx:
        raise Lacking("TensorRT-RTX accepts the mark, and delivers nothing")
    if trace.missing:
        raise InferenceError("the marked tensor never arrived")
    if not np.allclose(trace.copies["shares"].sum(axis=-1), 1, atol=1e-2):
        raise InferenceError("the marked tensor has the wrong values")


def _selector(bench: Bench) -> None:
    bench.require_real()
    if not supports(find_library().line, Interface.ALGORITHM_SELECTOR):
        raise Lacking("only TensorRT 10 has one")
    _infer(bench, algorithms=lambda choices: range(len(choices)))


def _be_refused(bench: Bench, bad: Path) -> None:
    """A good model follows the bad one, since a run with only a failed load shows nothing."""
    with bench.open() as harness:
        with suppress(InvalidModel):
            harness.load(bad)
            raise InferenceError(f"{bad.name} was loaded, and should have been refused")
        _ask(harness.load(bench.model(), lanes=1, graphs=0))


def _error_recorder(bench: Bench) -> None:
    bench.require_real()
    plan = bench.plan()
    (path := bench.folder / "truncated.plan").write_bytes(plan[: len(plan) // 2])
    _be_refused(bench, path)


def _logger(bench: Bench) -> None:
    bench.require_real()
    sample.save_unknown(model := bench.folder / "unknown.onnx")
    _be_refused(bench, model)


def _graphs(bench: Bench) -> None:
    with bench.engine(graphs=None) as engine:
        engine.warmup(_inputs())
        _ask(engine)


@dataclass(frozen=True)
class Probe:
    drive: Callable[[Bench], None]
    interface: Interface | None  # What the log must show calls to. With None, it must show replays.

    def run(self, bench: Bench) -> None:
        if bench.is_real and not hasattr(find_library().trt, "Builder"):
            raise Lacking("the lean runtime cannot build a model to try it with")
        self.drive(bench)


PROBES = {
    "asynchronous-allocator": Probe(_infer, Interface.GPU_ASYNC_ALLOCATOR),
    "synchronous-allocator": Probe(_synchronous_allocator, Interface.GPU_ALLOCATOR),
    "output-allocator": Probe(_infer, Interface.OUTPUT_ALLOCATOR),
    "data-dependent-shapes": Probe(_data_dependent_shapes, Interface.OUTPUT_ALLOCATOR),
    "unfused-debug-tensors": Probe(_unfused_debug_tensors, Interface.DEBUG_LISTENER),
    "marked-debug-tensors": Probe(_marked_debug_tensors, Interface.DEBUG_LISTENER),
    "algorithm-selector": Probe(_selector, Interface.ALGORITHM_SELECTOR),
    "profiler": Probe(lambda bench: _infer(bench, profile=True), Interface.PROFILER),
    "progress-monitor": Probe(_infer, Interface.PROGRESS_MONITOR),
    "error-recorder": Probe(_error_recorder, Interface.ERROR_RECORDER),
    "logger": Probe(_logger, Interface.LOGGER),
    "cuda-graphs": Probe(_graphs, None),
}
