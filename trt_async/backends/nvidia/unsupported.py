"""Names the likely cause of a failure that TensorRT reports only as a failed assertion.

The constructs here are what common exporters and quantisers write by default. Each remedy is a
model that is known to build.
"""

from collections.abc import Iterator
from typing import Any

from trt_async.events import Line

_QUANTISING = {"DequantizeLinear", "QuantizeLinear"}
_INTEGER_OPERATORS = {"ConvInteger", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "QGemm"}
_INTEGER_PREFIXES = ("MatMulInteger", "QLinear")
_CONVOLUTIONS = {"CONVOLUTION", "DECONVOLUTION"}
#: TensorRT looks through these layers for the quantiser of a convolution's operand.
_TRANSPARENT = {"CAST", "IDENTITY", "POOLING", "SHUFFLE", "SLICE"}

_INTEGER_FORM = (
    "It is quantised with integer operators, and TensorRT takes only QuantizeLinear and "
    "DequantizeLinear. Quantise it statically, in the QDQ format (in ONNX Runtime, "
    "quantize_static with quant_format=QuantFormat.QDQ), or use the unquantised model with "
    "precision='fp16'."
)
_INT32_BIAS = (
    "The likely cause is a bias that is quantised to int32. Quantise the model again, and leave "
    "its biases in floating point (in ONNX Runtime, extra_options={'QuantizeBias': False})."
)
_ZERO_POINT = (
    "It is quantised with a zero point that is not 0. Quantise it again, symmetrically and to "
    "int8 (in ONNX Runtime, extra_options={'ActivationSymmetric': True})."
)
_INT8_CONVOLUTION = (
    "The likely cause is a convolution whose input and weights are both INT8, which TensorRT-RTX "
    "does not build. It does build INT8 MatMul and Gemm, and a convolution of which only the "
    "weights are INT8. Leave the convolutions out when you quantise (in ONNX Runtime, "
    "op_types_to_quantize=['MatMul', 'Gemm']), or use the unquantised model with precision='fp16'."
)
_BRANCHES = (
    "The likely cause is an If in a model with dynamic axes, as in a merged decoder "
    "(use_cache_branch), which TensorRT-RTX may not build. Export the decoder without the If, with "
    "a past whose range begins at 0. Or give each axis a single size, beginning with the batch."
)


def why_not_parsed(parser: Any) -> str:
    """The causes that the parser's errors point to, with their remedies, or "" if none."""
    causes = []
    for error in map(parser.get_error, range(parser.num_errors)):
        operator, said = error.node_operator(), error.desc()
        if operator in _INTEGER_OPERATORS or operator.startswith(_INTEGER_PREFIXES):
            causes.append(_INTEGER_FORM)
        elif operator == "DequantizeLinear" and "Int32" in said:
            causes.append(_INT32_BIAS)
        elif operator in _QUANTISING and "shiftIsAllZeros" in said:
            causes.append(_ZERO_POINT)
    return " ".join(dict.fromkeys(causes))


def why_not_built(line: Line, network: Any, complaints: list[str]) -> str:
    """The same, for a network on which one of the builder's own assertions has failed."""
    if line is not Line.RTX or not any("CHECK(" in complaint for complaint in complaints):
        return ""
    layers = list(map(network.get_layer, range(network.num_layers)))
    causes = []
    if _has_int8_convolution(layers):
        causes.append(_INT8_CONVOLUTION)
    inputs = map(network.get_input, range(network.num_inputs))
    is_dynamic = any(-1 in tuple(tensor.shape) for tensor in inputs)
    if is_dynamic and any(layer.type.name == "CONDITION" for layer in layers):
        causes.append(_BRANCHES)
    return " ".join(causes)


def _has_int8_convolution(layers: list[Any]) -> bool:
    dequantised: set[str] = set()
    for layer in layers:
        kind, operands = layer.type.name, list(_operands(layer))
        if kind in _CONVOLUTIONS and sum(x.name in dequantised for x in operands[:2]) == 2:
            return True
        if (kind == "DEQUANTIZE" and operands[0].dtype.name == "INT8") or (
            kind in _TRANSPARENT and operands[0].name in dequantised
        ):
            dequantised.add(layer.get_output(0).name)
    return False


def _operands(layer: Any) -> Iterator[Any]:
    return (x for x in map(layer.get_input, range(layer.num_inputs)) if x is not None)
