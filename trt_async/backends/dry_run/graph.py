"""Reads from an ONNX graph what TensorRT's builder would work out."""

from collections.abc import Iterable

import onnx

from trt_async.backends.signature import TensorSpec, dtype_of
from trt_async.errors import InvalidModel

_TENSORRT_NAMES = {"FLOAT16": "HALF", "BFLOAT16": "BF16"}
_HALF_TYPES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)

#: The inputs of each operator whose values decide the shape of its result.
_SHAPE_INPUTS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
}
_DATA_DEPENDENT = {"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Unique"}


class GraphFacts:
    """Follows each input's *values* forward, to see which of them end up deciding a shape."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        weights = {tensor.name for tensor in graph.initializer}
        inputs = {value.name: value for value in graph.input if value.name not in weights}
        declared = {name: _spec(value) for name, value in inputs.items()}
        small_integers = {
            name
            for name, spec in declared.items()
            if spec.dtype.kind == "i" and len(spec.shape) <= 1 and -1 not in spec.shape
        }

        sources = {name: {name} for name in inputs}
        shape_tensors: set[str] = set()
        unpredictable: set[str] = set()  # Tensors whose shape depends on the data.

        def behind(names: Iterable[str]) -> set[str]:
            return set().union(*(sources.get(name, ()) for name in names))

        for node in graph.node:
            slots = _SHAPE_INPUTS.get(node.op_type, ())
            deciding = behind(node.input[i] for i in slots if i < len(node.input))
            shape_tensors |= deciding & small_integers
            flowing = set() if node.op_type in ("Shape", "Size") else behind(node.input)
            sources |= dict.fromkeys(node.output, flowing)
            if (
                deciding - small_integers
                or (node.op_type in _DATA_DEPENDENT and flowing)
                or unpredictable.intersection(node.input)
            ):
                unpredictable.update(filter(None, node.output))

        self.inputs = {name: _spec(value, name in shape_tensors) for name, value in inputs.items()}
        self.outputs = {value.name: _spec(value) for value in graph.output}
        symbols = {dim.dim_param for value in inputs.values() for dim in _dims(value)} - {""}
        #: For each output that has any, the axes that only a run can tell.
        self.data_dependent = {
            value.name: {
                axis
                for axis, dim in enumerate(_dims(value))
                if not dim.HasField("dim_value") and dim.dim_param not in symbols
            }
            for value in graph.output
            if value.name in unpredictable
        }
        coarse = any(tensor.data_type in _HALF_TYPES for tensor in graph.initializer) or any(
            node.op_type == "QuantizeLinear" for node in graph.node
        )
        self.epsilon = 2.0**-8 if coarse else 2.0**-23
        #: Axes that share a name must agree, as in TensorRT.
        self.axis_names = {
            name: [dim.dim_param for dim in _dims(value)] for name, value in inputs.items()
        }


def _dims(value: onnx.ValueInfoProto) -> Iterable[onnx.TensorShapeProto.Dimension]:
    dims: Iterable[onnx.TensorShapeProto.Dimension] = value.type.tensor_type.shape.dim
    return dims


def _spec(value: onnx.ValueInfoProto, is_shape_tensor: bool = False) -> TensorSpec:
    if not value.type.HasField("tensor_type"):
        raise InvalidModel(f"{value.name!r} is not a tensor, and TensorRT takes nothing else")
    kind = onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type)
    dtype = dtype_of(value.name, _TENSORRT_NAMES.get(kind, kind))
    shape = tuple(dim.dim_value if dim.HasField("dim_value") else -1 for dim in _dims(value))
    return TensorSpec(value.name, dtype, shape, is_shape_tensor)
