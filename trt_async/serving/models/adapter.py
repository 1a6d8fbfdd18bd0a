"""Between a model's tensors as clients see them, and as its engine does."""

from collections.abc import Container, Mapping
from typing import Any

from trt_async.errors import InferenceError, InvalidInput, InvalidType
from trt_async.events import Shape
from trt_async.serving.interface import ModelInfo
from trt_async.serving.models.spec import DeclaredTensor, ModelSpec
from trt_async.serving.protocol import DATATYPES

Arrays = dict[str, Any]  # Each is a ``Tensor`` or, between two engines, a ``DeviceArray``.

_REMEMBERED_SHAPES = 1024


class Adapter:
    """This checks only what the configuration adds. The engine checks its own ranges."""

    def __init__(self, spec: ModelSpec, info: ModelInfo, engine_outputs: int) -> None:
        self._info = info
        self._batched = bool(info.max_batch_size)
        self._most_rows = spec.max_batch_size
        self._declared = {tensor.name: tensor for tensor in spec.inputs}
        self._known: dict[object, tuple[int, dict[str, Shape]]] = {}
        self._served = tuple(info.outputs)
        #: What to ask the engine for by default. It is quickest with None, which is everything.
        self.default_outputs = None if len(self._served) == engine_outputs else self._served
        self.reshaped_outputs = [tensor for tensor in spec.outputs if tensor.reshape is not None]

    def inputs(self, given: Arrays) -> tuple[int, Arrays]:
        """The rows of a request, and its inputs for the engine."""
        key = (*given, *[array.shape for array in given.values()])
        rows, reshapes = self._known.get(key) or self._remember(key, given)
        if reshapes:
            return rows, given | {name: given[name].reshape(to) for name, to in reshapes.items()}
        return rows, given

    def check_types(self, given: Arrays) -> None:
        """A transport does this for a client's request."""
        for name, tensor in given.items():
            if (spec := self._info.inputs.get(name)) and tensor.dtype != spec.dtype:
                raise InvalidType(
                    f"input {name!r} has the datatype {DATATYPES[tensor.dtype]!r}, expected "
                    f"{DATATYPES[spec.dtype]!r}"
                )

    def input_shapes(self, given: Mapping[str, Shape]) -> tuple[int, dict[str, Shape]]:
        """The same for shapes alone."""
        rows, reshapes = self._check(given)
        return rows, {**given, **reshapes}

    def output_shapes(self, found: Mapping[str, Shape]) -> dict[str, Shape]:
        """The engine's shapes as clients see them, less any that does not fit its reshape."""
        shapes = dict(found)
        for tensor in self.reshaped_outputs:
            assert tensor.reshape is not None
            if (shape := shapes.pop(tensor.name, None)) is not None and _fits(
                shape[self._batched :], tensor.reshape
            ):
                shapes[tensor.name] = self._converted(shape, tensor.reshape, tensor.dims)
        return shapes

    def output_for_engine(self, name: str, shape: Shape) -> Shape:
        for tensor in self.reshaped_outputs:
            if tensor.name == name and tensor.reshape is not None:
                if not _fits(shape[self._batched :], tensor.dims):  # It is for another version.
                    raise InvalidInput(f"output {name!r} cannot have the shape {list(shape)}")
                return self._converted(shape, tensor.dims, tensor.reshape)
        return shape

    def wanted(self, outputs: tuple[str, ...]) -> tuple[str, ...] | None:
        if outputs == self._served:
            return self.default_outputs
        if strangers := [name for name in outputs if name not in self._served]:
            raise InvalidInput(f"unknown outputs {strangers[:16]}, expected {list(self._served)}")
        return outputs

    def reshape_outputs(self, outputs: Arrays) -> None:
        for tensor in self.reshaped_outputs:
            if (array := outputs.get(tensor.name)) is not None:
                assert tensor.reshape is not None
                if not _fits(array.shape[self._batched :], tensor.reshape):
                    raise InferenceError(
                        f"output {tensor.name!r} came out as {list(array.shape)}, which does not "
                        f"fit its reshape of {list(tensor.reshape)}"
                    )
                shape = self._converted(array.shape, tensor.reshape, tensor.dims)
                outputs[tensor.name] = array.reshape(shape)

    def _remember(self, key: object, given: Arrays) -> tuple[int, dict[str, Shape]]:
        if len(self._known) >= _REMEMBERED_SHAPES:
            self._known.clear()
        self._known[key] = self._check({name: array.shape for name, array in given.items()})
        return self._known[key]

    def _check(self, given: Mapping[str, Shape]) -> tuple[int, dict[str, Shape]]:
        expected = self._info.inputs
        if not expected.keys() - self._info.optional <= given.keys() <= expected.keys():
            raise InvalidInput(f"the inputs are {list(given)[:16]}, expected {list(expected)}")
        reshapes = {}
        for name, shape in given.items():
            wanted = expected[name].shape
            if declared := self._declared.get(name):
                shape = self._for_engine(declared, shape, wanted)
            elif len(wanted) == self._batched and shape[self._batched :] == (1,):
                shape = shape[:-1]  # Triton has no scalars, so its clients send one element.
            if shape != given[name]:
                reshapes[name] = shape
        sizes = {name: next(iter(shape), 1) for name, shape in given.items()}
        rows = next(iter(sizes.values()), 1) if self._batched else 1
        if self._most_rows and set(sizes.values()) - {rows}:
            raise InvalidInput(f"the inputs must agree on the batch size, got {sizes}")
        if self._most_rows and not 1 <= rows <= self._most_rows:
            raise InvalidInput(f"the batch size must be from 1 to {self._most_rows}, got {rows}")
        return rows, reshapes

    def _for_engine(self, tensor: DeclaredTensor, shape: Shape, wanted: Shape) -> Shape:
        if not _fits(shape, wanted):
            raise InvalidInput(
                f"input {tensor.name!r} has the shape {list(shape)}, expected {list(wanted)}"
            )
        if tensor.reshape is None:
            return shape
        return self._converted(shape, tensor.dims, tensor.reshape)

    def _converted(self, shape: Shape, source: Shape, target: Shape) -> Shape:
        """The axes that can have any size are the same on both sides, in their order."""
        rows, rest = shape[: self._batched], shape[self._batched :]
        free = iter([size for size, axis in zip(rest, source, strict=True) if axis == -1])
        return (*rows, *[next(free) if axis == -1 else axis for axis in target])


def split(inputs: Arrays, names: Container[str]) -> tuple[Arrays, Arrays]:
    """The inputs that have these names, and the others."""
    chosen = {name: tensor for name, tensor in inputs.items() if name in names}
    return chosen, {name: tensor for name, tensor in inputs.items() if name not in chosen}


def _fits(shape: Shape, declared: Shape) -> bool:
    return len(shape) == len(declared) and all(
        axis in (size, -1) for size, axis in zip(shape, declared, strict=True)
    )
