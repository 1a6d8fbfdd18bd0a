"""What a Python model and an ensemble share as servables: their tensors are only declared."""

from collections.abc import Mapping
from typing import Any

from trt_async.errors import InvalidModel
from trt_async.events import Shape
from trt_async.models.signature import Signature, TensorSpec
from trt_async.runtime.bundler import Place
from trt_async.sequences.state import State
from trt_async.serving.models.servable import Stacker
from trt_async.serving.models.spec import DeclaredTensor, ModelSpec
from trt_async.tensors.stack import Stack


class Declared:
    """It is described by its configuration alone."""

    state: State | None = None
    constants: tuple[str, ...] = ()
    on_device = frozenset[str]()

    def __init__(self, spec: ModelSpec) -> None:
        inputs, outputs = [*spec.inputs], [*spec.outputs]
        if batching := spec.sequence_batching:
            inputs += [DeclaredTensor(each.name, each.dtype, (1,)) for each in batching.controls]
            inputs += [DeclaredTensor(s.input, s.dtype, s.dims) for s in batching.states]
            outputs[:0] = [DeclaredTensor(s.output, s.dtype, s.dims) for s in batching.states]
        rows = (-1,) * bool(spec.max_batch_size)
        self.signature = Signature(_specs(inputs, rows), _specs(outputs, rows), ())
        self.all_inputs: Mapping[str, TensorSpec] = self.signature.inputs
        self.max_batch = spec.max_batch_size if spec.joined else None
        self.metadata: Mapping[str, Any] = {}

    async def output_shapes(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        return {}

    def bundler(self, inputs: Mapping[str, Place], outputs: Mapping[str, Place]) -> None:
        return None

    def stacker(
        self, inputs: Mapping[str, Stack], outputs: tuple[str, ...] | None
    ) -> Stacker | None:
        return None

    def record_cancelled(self) -> None:
        """Only an engine numbers its requests."""


def _specs(tensors: list[DeclaredTensor], rows: Shape) -> dict[str, TensorSpec]:
    specs = {}
    for tensor in tensors:
        if tensor.dtype is None:
            raise InvalidModel(f"{tensor.name!r} needs a data_type, as no engine can tell it")
        specs[tensor.name] = TensorSpec(tensor.name, tensor.dtype, (*rows, *tensor.engine_dims))
    return specs
