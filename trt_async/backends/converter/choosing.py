"""Which nodes stay in fp32, besides those that ONNX Runtime's converter leaves alone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import ml_dtypes
import onnx
from onnx import ModelProto, NodeProto, TensorProto
from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST

from trt_async.backends.converter.graphs import (
    declarations,
    element_types,
    graphs,
    nodes,
    subgraphs,
)
from trt_async.backends.converter.weights import Weight

#: Squares and their sums overflow inside a normalisation, whose output is then wrong but finite.
_WIDE_RANGE = {"Pow", "ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare"}
_QUANTISING = {"DequantizeLinear", "QuantizeLinear"}
_IN_PLACE = {
    "TensorScatter"
}  # A cast would come between a cache and the output that overwrites it.
_ALWAYS_KEPT = {*DEFAULT_OP_BLOCK_LIST, *_WIDE_RANGE, *_QUANTISING, *_IN_PLACE}
#: TensorRT-RTX 1.6 builds these in fp16, but not in bf16.
_NO_BF16 = {"ConvTranspose", "GRU", "HardSwish", "LpNormalization", "Mish"}

#: A very large or very small value that goes into one of these may well come out of it.
_CARRIERS = {
    *("Add", "Cast", "CastLike", "Clip", "Max", "Min", "Mul", "Neg", "Sub", "Where"),
    *("Concat", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "ScatterND"),
    *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze"),
}
#: To these, one hugely negative number is as good as another.
_MASK_READERS = {"Attention", "Cast", "Equal", "Shape", "Softmax"}
_MASK = 1e9  # The least magnitude that is taken to stand for infinity.


class Chooser:
    def __init__(self, model: ModelProto, weights: Mapping[str, Weight]) -> None:
        graph = model.graph
        self._nodes = list(nodes(graph))
        self._types = element_types(graph)
        self._opsets = {entry.domain: entry.version for entry in model.opset_import}
        self._weights = {n: w for n, w in weights.items() if self._is_fp32(n)}
        self._outputs = {value.name for each in graphs(graph) for value in each.output}
        self._sequences = {v.name for v in declarations(graph) if v.type.HasField("sequence_type")}
        self._readers: defaultdict[str, list[NodeProto]] = defaultdict(list)
        for node in self._nodes:
            for name in node.input:
                self._readers[name].append(node)

    def candidates(self) -> set[str]:
        """The nodes that compute in fp32."""
        return {
            node.name
            for node in self._nodes
            if node.op_type not in ("Cast", "Identity", "Shape")
            and any(map(self._is_fp32, (*node.input, *node.output)))
        }

    def keep(self, dtype: Any) -> set[str]:
        """The nodes that are not to be converted to this type. It also shrinks the masks."""
        kept = [node for node in self._nodes if not self._has_16_bit_form(node)]
        if dtype is ml_dtypes.bfloat16:
            kept += [node for node in self._nodes if node.op_type in _NO_BF16]
        kept += [*self._index_arithmetic(), *self._readers_of_unfit_weights(dtype)]
        return {node.name for node in kept if self._can_be_kept(node)}

    def _is_fp32(self, name: str) -> bool:
        return self._types.get(name) == TensorProto.FLOAT

    def _can_be_kept(self, node: NodeProto) -> bool:
        """No cast can be put around a sequence, or around what a subgraph reads from outside."""
        has_subgraph = next(subgraphs(node), None) is not None
        return not has_subgraph and self._sequences.isdisjoint((*node.input, *node.output))

    def _has_16_bit_form(self, node: NodeProto) -> bool:
        tensors = [name for name in (*node.input, *node.output) if name]
        if node.op_type in _ALWAYS_KEPT or not all(name in self._types for name in tensors):
            return False
        try:
            schema = onnx.defs.get_schema(node.op_type, self._opsets[node.domain], node.domain)
        except (KeyError, onnx.defs.SchemaError):  # A plugin, whose types nothing here can know.
            return False
        return all(
            "tensor(float16)" in formal.types
            for names, formals in ((node.input, schema.inputs), (node.output, schema.outputs))
            for name, formal in zip(names, formals, strict=False)
            if self._is_fp32(name) and name not in self._sequences
            if formal.name != "scales"  # The converter itself leaves a Resize's in fp32.
        )

    def _index_arithmetic(self) -> Iterator[NodeProto]:
        """Nodes whose only fp32 inputs come from integers, scalars and vectors.

        They work out sizes, scales and positions. That costs little, and fp16 cannot count past
        2,048, nor bf16 past 256.
        """
        exact = {
            name
            for name, weight in self._weights.items()
            if sum(size > 1 for size in weight.tensor.dims) <= 1
        }
        for node in self._nodes:
            if self._can_be_kept(node) and all(n in exact for n in node.input if self._is_fp32(n)):
                exact.update(node.output)
                yield node

    def _readers_of_unfit_weights(self, dtype: Any) -> Iterator[NodeProto]:
        """A weight that would overflow, or vanish as a whole, is used in fp32.

        The exception is a mask, which would take all of attention with it. It is raised to half of
        the type's lowest value, which leaves room to add scores or a second mask to it.
        """
        limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        least, most = float(limits.smallest_normal), float(limits.max)
        for name, weight in self._weights.items():
            below, above = weight.magnitudes
            if not max(below, above) or least <= max(below, above) <= most:
                continue
            reached = list(self._reached_by(name))
            if below >= _MASK and above <= most and all(map(self._takes_any_mask, reached)):
                weight.floor = -most / 2
            else:
                yield from reached

    def _reached_by(self, name: str) -> Iterator[NodeProto]:
        pending, visited = [name], set()
        while pending:
            for node in self._readers[pending.pop()]:
                if node.name not in visited:
                    visited.add(node.name)
                    yield node
                    if node.op_type in _CARRIERS:
                        pending += filter(self._is_fp32, node.output)

    def _takes_any_mask(self, node: NodeProto) -> bool:
        if node.op_type in _CARRIERS and all(map(self._is_fp32, node.output)):
            return self._outputs.isdisjoint(node.output)
        return node.op_type in _MASK_READERS
