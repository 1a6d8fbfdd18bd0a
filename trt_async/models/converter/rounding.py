"""Makes ONNX Runtime, on a CPU, round the result of every 16-bit layer.

It has few 16-bit kernels there. It would run an fp16 graph in fp32 from end to end, and so hide
every overflow, and it would refuse a bf16 graph.
"""

import onnx.version_converter
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from trt_async.errors import InvalidModel
from trt_async.models.converter.graphs import Names, assign, declarations, graphs

_LEAST_OPSET = {"fp16": 11, "bf16": 13}  # For sequences, and for a cast to bf16.


def with_opset_for_rounding(model: ModelProto, precision: str) -> ModelProto:
    least = _LEAST_OPSET[precision]
    if all(o.version >= least for o in model.opset_import if o.domain in ("", "ai.onnx")):
        return model
    try:
        return onnx.version_converter.convert_version(model, least)
    except Exception as error:
        raise InvalidModel(
            f"a dry-run needs opset {least} for that, and it cannot be upgraded ({error}). "
            "Export it with a newer opset."
        ) from error


def round_results(graph: GraphProto, narrowed: set[str], names: Names, precision: str) -> None:
    """Round each of these tensors as it is computed. For bf16, they are of the type fp32."""
    tensors = narrowed & {v.name for v in declarations(graph) if v.type.HasField("tensor_type")}
    if precision == "fp16":
        zero = names.fresh("zero")
        graph.initializer.append(helper.make_tensor(zero, TensorProto.INT64, [], [0]))

    def round_trip(exact: str, name: str) -> list[NodeProto]:
        held = names.fresh(f"{name}_rounded")
        if precision == "fp16":  # Any chain of casts would be optimised away.
            return [
                helper.make_node("SequenceConstruct", [exact], [held], exact),
                helper.make_node("SequenceAt", [held, zero], [name], held),
            ]
        return [
            helper.make_node("Cast", [exact], [held], exact, to=TensorProto.BFLOAT16),
            helper.make_node("Cast", [held], [name], held, to=TensorProto.FLOAT),
        ]

    for each in list(graphs(graph))[::-1]:  # Innermost first, for ``assign`` copies subgraphs.
        ordered = []
        for node in each.node:
            ordered.append(node)
            for index, name in enumerate(node.output):
                if name in tensors:
                    node.output[index] = names.fresh(f"{name}_unrounded")
                    ordered += round_trip(node.output[index], name)
        assign(each.node, ordered)
