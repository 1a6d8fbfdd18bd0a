"""The steps from an fp32 ONNX file to a 16-bit one with the same inputs and outputs."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, TensorProto, helper
from onnxruntime.transformers.float16 import convert_float_to_float16

from trt_async.errors import InvalidModel
from trt_async.models.converter import MODEL, WEIGHTS
from trt_async.models.converter.casts import tidy_casts
from trt_async.models.converter.chooser import Chooser
from trt_async.models.converter.graphs import (
    Names,
    assign,
    declarations,
    element_types,
    graphs,
    make_names_unique,
    nodes,
    rename,
    tensor_type,
)
from trt_async.models.converter.rounding import round_results, with_opset_for_rounding
from trt_async.models.converter.weights import take_weights, write_weight

_TYPES: dict[str, Any] = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}


def convert(source: Path, folder: Path, precision: str, *, for_cpu: bool = False) -> bool:
    """Write the converted model in ``folder``, or return False if it is in that type already."""
    rounded = _TYPES[precision]
    stored = np.float32 if for_cpu and precision == "bf16" else rounded
    model = _read(source)
    if for_cpu:
        model = with_opset_for_rounding(model, precision)
    names = make_names_unique(model.graph)
    weights = take_weights(model.graph, source.parent, names)
    model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph

    chooser = Chooser(model, weights)
    candidates, kept = chooser.candidates(), chooser.keep(rounded)
    if candidates <= kept:
        if helper.np_dtype_to_tensor_dtype(np.dtype(rounded)) in element_types(graph).values():
            return False
        if not candidates:
            raise InvalidModel("it computes nothing in fp32. Load it without precision.")
        raise InvalidModel(
            "each of its layers is quantised, or has to stay in fp32. Load it without precision."
        )

    already_half = _halves(graph)
    copies = _convert_graph(model, kept, weights, names, precision)
    narrowed = _halves(graph) - already_half
    _retype(graph, narrowed, helper.np_dtype_to_tensor_dtype(np.dtype(stored)))
    if for_cpu:
        round_results(graph, narrowed, names, precision)

    used = {name for node in nodes(graph) for name in node.input}
    assign(graph.input, (value for value in graph.input if value.name not in weights))
    for each in graphs(graph):
        del each.value_info[:]
    with (folder / WEIGHTS).open("wb") as file:
        graph.initializer.extend(write_weight(file, n, w) for n, w in weights.items() if n in used)
        for name, original in copies.items():
            graph.initializer.append(write_weight(file, name, weights[original], rounded, stored))
    model.ir_version = max(model.ir_version, 4)  # Before that, initializers had to be inputs too.
    (folder / MODEL).write_bytes(model.SerializeToString())
    return True


def _read(source: Path) -> ModelProto:
    try:
        model = onnx.load(source, format="protobuf", load_external_data=False)
    except Exception as error:
        raise InvalidModel(f"{error}. If it is damaged, export it again.") from error
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def _halves(graph: GraphProto) -> set[str]:
    return {name for name, kind in element_types(graph).items() if kind == TensorProto.FLOAT16}


def _convert_graph(
    model: ModelProto, kept: set[str], weights: Collection[str], names: Names, precision: str
) -> dict[str, str]:
    """Convert to fp16, in place. The result names the rounded copies of weights that it needs."""
    graph = model.graph
    inputs, outputs = [value.name for value in graph.input], list(graph.output)
    assign(graph.output, (value for value in outputs if value.name not in inputs))
    computed, count = [value.name for value in graph.output], len(graph.node)
    convert_float_to_float16(
        model, keep_io_types=True, disable_shape_infer=True, op_block_list=[], node_block_list=kept
    )
    assign(graph.output, outputs)

    # The converter numbers these, but an error that blames one should say what it is.
    better = {}
    for side, ends in (("input", inputs), ("output", computed)):
        for index, name in enumerate(ends):
            better[f"graph_{side}_cast_{index}"] = names.fresh(f"{name}_{precision}")
    rename(graph, better)
    for value in graph.value_info:
        value.name = better.get(value.name, value.name)
    for cast in graph.node[count:]:
        cast.name = f"Cast of {cast.input[0]} to {cast.output[0]}"
    return tidy_casts(graph, count, weights)


def _retype(graph: GraphProto, narrowed: set[str], kind: int) -> None:
    """Give another type to the tensors that the converter made fp16."""
    for value in declarations(graph):
        if value.name in narrowed:
            tensor_type(value.type).elem_type = kind
    for node in nodes(graph):
        if narrowed.intersection(node.output):
            for attribute in node.attribute:
                if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT16:
                    attribute.i = kind
