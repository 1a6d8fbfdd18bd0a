"""Reads from an ONNX graph what TensorRT's builder would work out."""

import contextlib
import copy
from collections.abc import Iterable

import onnx

from trt_async.errors import InvalidModel
from trt_async.models.ranges import axis_name
from trt_async.models.signature import TensorSpec, dtype_of

#: TensorRT has no float64, and its parser makes float32 of it.
_TENSORRT_NAMES = {"FLOAT16": "HALF", "BFLOAT16": "BF16", "DOUBLE": "FLOAT"}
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
    """Follows each input's *values* forward, to see which of them end up deciding a shape.

    It also takes out of the model those claims about shapes that TensorRT would not believe.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        weights = {tensor.name for tensor in graph.initializer}
        inputs = {value.name: value for value in graph.input if value.name not in weights}
        for value in (*inputs.values(), *graph.output):
            _clear_placeholders(value)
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
            is_switch = flowing <= small_integers and _only_branches(node)
            if (
                deciding - small_integers
                or (node.op_type in _DATA_DEPENDENT and flowing and not is_switch)
                or unpredictable.intersection(node.input)
            ):
                unpredictable.update(filter(None, node.output))

        self.inputs = {name: _spec(value, name in shape_tensors) for name, value in inputs.items()}
        outputs = _inferred_outputs(model, any(-1 in spec.shape for spec in declared.values()))
        self.outputs = {value.name: _spec(value) for value in outputs}
        self.doubles = [
            name
            for name, value in inputs.items()
            if value.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE
        ]
        symbols = {dim.dim_param for value in inputs.values() for dim in _dims(value)} - {""}
        #: For each output that has any, the axes that only a run can tell.
        self.data_dependent = {
            value.name: {
                axis
                for axis, dim in enumerate(_dims(value))
                if not dim.HasField("dim_value") and dim.dim_param not in symbols
            }
            for value in outputs
            if value.name in unpredictable
        }
        coarse = any(tensor.data_type in _HALF_TYPES for tensor in graph.initializer) or any(
            node.op_type == "QuantizeLinear" for node in graph.node
        )
        self.epsilon = 2.0**-8 if coarse else 2.0**-23
        #: TensorRT's layer for a cache writes in place, and has only the linear mode.
        self.aliases = {
            node.output[0]: node.input[0]
            for node in graph.node
            if node.op_type == "TensorScatter"
            and (node.input[0] in inputs and node.output[0] in self.outputs)
            and all(attribute.s != b"circular" for attribute in node.attribute)
        }
        #: Axes that share a name must agree, as in TensorRT.
        self.axis_names = {
            name: [dim.dim_param for dim in _dims(value)] for name, value in inputs.items()
        }


def _only_branches(node: onnx.NodeProto) -> bool:
    """Whether it is an ``If`` in which no shape depends on the data. One that a setting switches,
    such as a sample rate, then has the same shapes for all the requests that share that setting."""
    inner = [each for attribute in node.attribute for each in attribute.g.node]
    return node.op_type == "If" and all(
        each.op_type not in _DATA_DEPENDENT or _only_branches(each) for each in inner
    )


def _clear_placeholders(value: onnx.ValueInfoProto) -> None:
    for dim in _dims(value):
        if dim.dim_value < 0 or not (dim.HasField("dim_value") or axis_name(dim.dim_param)):
            dim.Clear()


def _inferred_outputs(model: onnx.ModelProto, dynamic: bool) -> list[onnx.ValueInfoProto]:
    """TensorRT works out the outputs' shapes from the inputs'. The file's own are often stale, as
    when only the inputs were made dynamic, so they count only where ONNX's inference cannot tell.
    """
    graph = model.graph
    outputs = [copy.deepcopy(value) for value in graph.output]
    inputs = {value.name: value for value in graph.input}
    for value in (*graph.output, *graph.value_info):
        if value.name in inputs:
            value.type.CopyFrom(inputs[value.name].type)
        elif value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    inferred = graph.output
    with contextlib.suppress(Exception):  # If the graph is unsound, ONNX Runtime will say how.
        inferred = onnx.shape_inference.infer_shapes(model).graph.output

    symbols = {dim.dim_param for value in inputs.values() for dim in _dims(value)} - {""}
    for output, found in zip(outputs, inferred, strict=True):
        dims, known = list(_dims(output)), list(_dims(found))
        if dynamic and dims and dims[0].dim_value == 1:
            dims[0].Clear()
        if len(dims) == len(known):
            for dim, other in zip(dims, known, strict=True):
                if other.HasField("dim_value") or other.dim_param in symbols:
                    dim.CopyFrom(other)
        elif found.type.tensor_type.HasField("shape"):
            output.type.tensor_type.shape.CopyFrom(found.type.tensor_type.shape)
    return outputs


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
