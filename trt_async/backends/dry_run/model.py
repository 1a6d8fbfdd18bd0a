"""An ONNX Runtime session that behaves as an engine and its contexts do."""

import math
import threading
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from trt_async.backends.dry_run.device import DryRunDevice, DryRunStream
from trt_async.backends.dry_run.graph import GraphFacts
from trt_async.backends.dry_run.session import open_session, read_model
from trt_async.backends.plug import Plug
from trt_async.errors import InferenceError, InvalidInput, InvalidModel, Uncapturable
from trt_async.events import Interface, Shape
from trt_async.models.files import ModelFile
from trt_async.models.options import LoadOptions
from trt_async.models.ranges import resolve_profiles, unequal_axes
from trt_async.models.signature import Signature
from trt_async.owners import AllocatorOwner, Owner
from trt_async.owners.journal import scrub
from trt_async.owners.memory import borrow
from trt_async.owners.scope import failure

Arrays = dict[str, NDArray[Any]]

_OUTPUT_ALIGNMENT = 256


class DryRunModel:
    # Nominal sizes, so that lanes and graphs count against a memory limit here too.
    scratch_size = 1 << 16
    context_cost = 1 << 16
    reshapes = math.inf
    context_for_each_shape = False

    def __init__(self, device: DryRunDevice, file: ModelFile, options: LoadOptions) -> None:
        self.device = device
        model = read_model(file.path)
        self._size = sum(path.stat().st_size for path in (file.path, *file.weights))
        self.facts = facts = GraphFacts(model)
        self.compiles = False
        self.epsilon = facts.epsilon
        self.unequal_axes = unequal_axes(facts.axis_names, options.shapes)
        profiles = resolve_profiles(
            facts.inputs,
            options.shapes,
            options.max_batch,
            options.axes,
            facts.axis_names,
            options.state,
        )
        self.signature = Signature(facts.inputs, facts.outputs, profiles, facts.aliases)
        self._nodes = [
            (node.name or f"{node.op_type}_{i}", node.op_type, [*node.input], [*node.output])
            for i, node in enumerate(model.graph.node)
        ]
        self.debug_tensors = [] if options.debug is None else self._expose(model, options.debug)
        self._session = open_session(model, file.path)

    def _expose(self, model: onnx.ModelProto, marked: tuple[str, ...]) -> list[str]:
        """Make an output of every tensor that a node computes."""
        tensors = [t for _, kind, _, out in self._nodes for t in out if t and kind != "Constant"]
        if unmarked := sorted(set(marked) - set(tensors)):
            raise InvalidInput(f"debug names {unmarked}, which no layer writes")
        hidden = (name for name in tensors if name not in self.signature.outputs)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in hidden)
        return tensors

    def allocate_weights(self, allocator: AllocatorOwner) -> None:
        """TensorRT allocates them on a temporary stream, and frees them on yet another."""
        self._allocator = allocator
        self.weights = allocator.deliver("allocate", self._size, 512, next(self.device.handles))
        if not self.weights:
            raise failure(InvalidModel, "the dry-run backend cannot load the model")
        self._stamp = 0
        self._stamping = threading.Lock()
        self._write_weights()

    def _write_weights(self) -> None:
        """ONNX Runtime has the real ones. These have a count at each end, so that a copy that is
        missing, partial or out of date shows. TensorRT does not promise to leave them alone."""
        with self._stamping:
            self._stamp += 1
            for end in self._ends():
                end.view(np.int64)[0] = self._stamp

    def read_weights(self) -> None:
        with self._stamping:
            if any(end.view(np.int64)[0] != self._stamp for end in self._ends()):
                raise self.device.fail("weights that are not the model's")

    def _ends(self) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        weights = self.device.view(self.weights, self._size)
        return weights[:8], weights[-8:]

    def compute(self, inputs: Arrays) -> Arrays:
        names = list(dict.fromkeys([*self.signature.outputs, *self.debug_tensors]))
        inputs = inputs | {name: inputs[name].astype(np.float64) for name in self.facts.doubles}
        try:
            # OrtValue, because bf16 does not pass through ONNX Runtime's NumPy interface.
            feed = {name: _to_value(array) for name, array in inputs.items()}
            values = self._session.run_with_ort_values(names, feed)
        except Exception as error:
            raise InferenceError(f"ONNX Runtime cannot run this: {scrub(str(error))}") from error
        return {n: _to_array(v) for n, v in zip(names, values, strict=True) if v.is_tensor()}

    def context(
        self, profile: int, scratch: int, stream: DryRunStream, *, one_shape: bool
    ) -> "DryRunContext":
        self._write_weights()
        return DryRunContext(self, scratch, one_shape)

    def end_trials(self) -> None:
        """ONNX Runtime compiles nothing."""

    def save_kernels(self) -> None:
        """It has none."""

    def layers(self) -> list[dict[str, Any]]:
        return [
            {
                "Name": name,
                "LayerType": kind,
                "TacticName": "onnxruntime",
                "Inputs": [{"Name": tensor} for tensor in inputs],
                "Outputs": [{"Name": tensor} for tensor in outputs],
            }
            for name, kind, inputs, outputs in self._nodes
        ]

    def close(self) -> None:
        self._session = None
        self._allocator.deliver("deallocate", self.weights, next(self.device.handles))


def _to_value(array: NDArray[Any]) -> Any:
    kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    bits = array.view(f"u{array.itemsize}")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, kind)


def _to_array(value: Any) -> NDArray[Any]:
    dtype, shape = onnx.helper.tensor_dtype_to_np_dtype(value.element_type()), value.shape()
    size = math.prod(shape) * dtype.itemsize
    array = borrow(value.data_ptr() if size else 0, size).view(dtype).reshape(shape)
    with np.errstate(over="ignore"):
        return array.astype(np.float32 if dtype == np.float64 else dtype)


class DryRunContext:
    turn: AbstractContextManager[Any] = nullcontext()

    def __init__(self, model: DryRunModel, scratch: int, one_shape: bool) -> None:
        self._one_shape = one_shape
        self._model = model
        self._device = model.device
        self._scratch = scratch
        self._shapes: dict[str, Shape] = {}
        self._addresses: dict[str, int] = {}
        self._outputs: dict[str, int] = {}
        self._expected: dict[str, Shape] = {}
        self._shims: dict[Interface, Any] = {}

    def bind(self, shapes: Mapping[str, Shape], addresses: Mapping[str, int]) -> None:
        sizes: dict[str, int] = {}
        for name, shape in shapes.items():
            for axis, size in zip(self._model.facts.axis_names[name], shape, strict=True):
                tied = axis and axis not in self._model.unequal_axes
                if tied and sizes.setdefault(axis, size) != size:
                    raise InvalidInput(
                        f"the shapes {dict(shapes)} do not go together: "
                        f"the axes named {axis!r} must be equal"
                    )
        self._shapes |= shapes
        self._addresses |= addresses

    def use_scratch(self, address: int) -> None:
        self._scratch = address

    def bind_outputs(self, addresses: Mapping[str, int]) -> None:
        self._outputs |= addresses

    def output_shapes(self) -> dict[str, Shape]:
        results, unknown = self._compute(), self._model.facts.data_dependent
        self._expected = {
            name: tuple(
                -1 if axis in unknown.get(name, ()) else size
                for axis, size in enumerate(results[name].shape)
            )
            for name in self._model.signature.outputs
        }
        return self._expected

    def enqueue(self, stream: DryRunStream) -> None:
        for output, source in self._model.signature.aliases.items():
            if self._outputs.get(output) != self._addresses[source]:
                raise InferenceError(f"output {output!r} must have the address of {source!r}")
        if not self._one_shape:
            stream.synchronize()  # Only a run tells the shapes, and the callbacks are due now.
            self._enqueue_with_callbacks(stream)
        elif stream.capturing and self._model.facts.data_dependent:
            raise InferenceError("data-dependent shapes cannot be captured")
        else:
            stream.put(self._run_into_bound_outputs)

    def _run_into_bound_outputs(self) -> None:
        results = self._compute()
        for name, shape in self._expected.items():
            if results[name].shape != shape:
                raise Uncapturable(f"the shape of output {name!r} depends on the data")
            self._write(self._outputs[name], results[name])

    def _enqueue_with_callbacks(self, stream: DryRunStream) -> None:
        started = time.perf_counter()
        results = self._compute()
        elapsed = time.perf_counter() - started
        for name in self._model.signature.outputs:
            result = results[name]
            if name not in self._model.signature.aliases:
                self._allocate(name, result, stream)
            stream.put(partial(self._write, self._outputs[name], result))
        if listener := self._shims.get(Interface.DEBUG_LISTENER):
            for name in filter(results.__contains__, self._model.debug_tensors):
                tensor = results[name]
                arguments = (tensor.ctypes.data, "host", tensor.dtype, tensor.shape, name, 0)
                listener.deliver("process_debug_tensor", *arguments)
        if profiler := self._shims.get(Interface.PROFILER):
            profiler.deliver("report_layer_time", "onnxruntime", elapsed * 1000)

    def _allocate(self, name: str, result: NDArray[Any], stream: DryRunStream) -> None:
        allocator = self._shims[Interface.OUTPUT_ALLOCATOR]
        asked = (self._outputs.get(name, 0), result.nbytes, _OUTPUT_ALIGNMENT, stream.handle)
        self._outputs[name] = allocator.deliver("reallocate_output", name, *asked)
        if not self._outputs[name]:
            raise failure(InferenceError, "the dry-run backend cannot run this request")
        allocator.deliver("notify_shape", name, result.shape)

    def _compute(self) -> Arrays:
        self._device.view(self._scratch, 1)  # A real engine would use that, and its weights.
        self._model.read_weights()
        inputs = {}
        for name, spec in self._model.signature.inputs.items():
            shape = self._shapes.get(name, spec.shape)
            size = math.prod(shape) * spec.dtype.itemsize
            read = borrow if spec.is_shape_tensor else self._device.view
            inputs[name] = read(self._addresses[name], size).view(spec.dtype).reshape(shape)
        return self._model.compute(inputs)

    def _write(self, address: int, result: NDArray[Any]) -> None:
        self._device.view(address, result.nbytes).view(result.dtype)[:] = result.reshape(-1)

    def socket(self, owner: Owner) -> Plug:
        def put(shim: Any) -> None:
            if shim is None:
                del self._shims[owner.interface]
            else:
                self._shims[owner.interface] = shim

        return Plug(owner, put, lambda: self._shims.get(owner.interface))

    def close(self) -> None:
        self._addresses.clear()
