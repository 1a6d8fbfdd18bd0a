"""What an ONNX file says of a model whose engine cannot be built until it has seen shapes."""

from collections.abc import Mapping
from typing import Any

from trt_async.events import Shape
from trt_async.models import outline
from trt_async.models.ranges import axis_name, resolve_profiles
from trt_async.models.signature import Signature, TensorSpec, dtype_of
from trt_async.sequences.state import State
from trt_async.serving.models.spec import ModelSpec


class Unbuilt:
    """It is described as its engine would be, with the widest ranges that it may come to have."""

    def __init__(self, spec: ModelSpec) -> None:
        assert spec.open_axes is not None
        file, types = spec.file, outline.declared_types(spec.file)
        inputs, outputs = (
            {name: TensorSpec(name, dtype_of(name, types[name]), s) for name, s in shapes.items()}
            for shapes in (outline.declared_inputs(file), _output_shapes(spec))
        )
        rows = None if spec.joined is False else spec.max_batch_size
        self.max_batch: int | None = spec.options.get("max_batch") or rows
        profiles = resolve_profiles(
            inputs,
            spec.with_ranges(spec.open_axes.widest()).options["shapes"],
            self.max_batch,
            spec.options.get("axes"),
            {n: tuple(map(axis_name, axes)) for n, axes in outline.input_axis_names(file).items()},
        )
        self.signature = Signature(inputs, outputs, profiles)
        self.all_inputs: Mapping[str, TensorSpec] = inputs
        self.state: State | None = None
        self.constants: tuple[str, ...] = ()
        self.metadata: Mapping[str, Any] = {}


def _output_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """A file need not give an output's shape, and then the configuration is taken at its word."""
    rows = (-1,) * bool(spec.max_batch_size)
    declared = {tensor.name: tensor.engine_dims for tensor in spec.outputs}
    return {
        name: shape or (*rows, *declared.get(name, ()))
        for name, shape in outline.declared_outputs(spec.file).items()
    }
