"""Which nodes stay in fp32, besides those that ONNX Runtime's converter leaves alone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import onnx
from onnx import ModelProto, NodeProto, TensorProto
from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST

from trt_async.models.converter.graphs import (
    constant_shapes,
    declarations,
    element_types,
    graphs,
    nodes,
    subgraphs,
)
from trt_async.models.converter.weights import Weight

#: Squares and their sums overflow inside a normalisation, whose output is then wrong but finite.
_WIDE_RANGE = {"Pow", "ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare"}
_QUANTISING = {"DequantizeLinear", "QuantizeLinear"}
_IN_PLACE = {
    "TensorScatter"
}  # A cast would come between a cache and the output that overwrites it.
_ALWAYS_KEPT = {*DEFAULT_OP_BLOCK_LIST, *_WIDE_RANGE, *_QUANTISING, *_IN_PLACE}
#: TensorRT-RTX 1.6 builds these in fp16, but not in bf16.
_NO_BF16 = {"ConvTranspose", "GRU", "HardSwish", "LpNormalization", "Mish"}

#: TensorRT runs one of these in the quantised type, if both of its operands were in that.
_PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
#: The types that a model counts in. Any narrower type holds pixels, weights or activations.
_COUNTING_TYPES = {
    *(TensorProto.BOOL, TensorProto.DOUBLE),
    *(TensorProto.INT32, TensorProto.INT64, TensorProto.UINT32, TensorProto.UINT64),
}
_16_BIT_FLOATS = {TensorProto.FLOAT16, TensorProto.BFLOAT16}

#: These only rearrange the values of their first input.
_MOVERS = {
    *("Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze"),
    *("Tile", "Transpose", "Unsqueeze"),
}
#: A very large or very small value that goes into one of these may well come out of it.
_PROPAGATORS = {
    *_MOVERS,
    *("Add", "Cast", "CastLike", "Clip", "Max", "Min", "Mul", "Neg", "Sub", "Where"),
    *("Concat", "Pad", "ScatterND", "Trilu"),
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
        self._constants = constant_shapes(graph) | {n: w.tensor.dims for n, w in weights.items()}
        self._vectors = {name for name, shape in self._constants.items() if _is_vector(shape)}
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
        kept += [*self._quantised_layers(), *self._index_arithmetic()]
        kept += self._readers_of_unfit_weights(dtype)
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

    def _quantised_layers(self) -> Iterator[NodeProto]:
        """Nodes that are fp32 only in the file, since TensorRT fuses them with their quantisers.

        They are the products of two dequantised tensors, and what lies between such a tensor or
        product and the next quantiser. A layer of which only the weights are quantised is not one.
        """
        dequantised: set[str] = set()
        products: set[str] = set()
        for node in self._nodes:
            if node.op_type == "DequantizeLinear" or (
                node.op_type in _MOVERS and node.input[0] in dequantised
            ):
                dequantised.update(node.output)
            elif node.op_type in _PRODUCTS and dequantised.issuperset(node.input[:2]):
                products.update(node.output)
            elif not self._lies_between_quantisers(node, dequantised, products):
                continue
            yield node

    def _lies_between_quantisers(self, node: NodeProto, *sources: set[str]) -> bool:
        operands = {name for name in node.input if self._is_fp32(name)} - self._vectors
        readers = {reader.op_type for name in node.output for reader in self._readers[name]}
        return readers == {"QuantizeLinear"} and not operands.difference(*sources)

    def _index_arithmetic(self) -> Iterator[NodeProto]:
        """Nodes whose only fp32 inputs come from counts, scalars and vectors.

        They work out sizes, scales and positions. That costs little, and fp16 cannot count past
        2,048, nor bf16 past 256. A node that makes fp32 out of narrow data, such as a cast of
        pixels or a dequantiser, is among them, but what follows it is not.
        """
        exact, narrow = set(self._vectors), self._narrow_data()
        for node in self._nodes:
            if self._can_be_kept(node) and all(n in exact for n in node.input if self._is_fp32(n)):
                yield node
                if narrow.isdisjoint(node.input):
                    exact.update(node.output)
            if node.op_type == "CumSum":  # It makes positions out of a mask of any type.
                exact.update(node.output)

    def _narrow_data(self) -> set[str]:
        """The pixels, weights and activations that are held in a narrower type than fp32.

        A computed 16-bit tensor is not among them. If a model casts that up, as a normalisation
        does, then what follows is in fp32 on purpose.
        """
        narrow = {
            name
            for name, kind in self._types.items()
            if kind != TensorProto.FLOAT and kind not in _COUNTING_TYPES
            if kind not in _16_BIT_FLOATS or name in self._constants
        } - self._vectors
        for node in self._nodes:  # Such integers are still data once they have been widened.
            if node.op_type in _PROPAGATORS and not narrow.isdisjoint(node.input):
                narrow.update(n for n in node.output if self._types.get(n) in _COUNTING_TYPES)
        return narrow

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
                    if node.op_type in _PROPAGATORS:
                        pending += filter(self._is_fp32, node.output)

    def _takes_any_mask(self, node: NodeProto) -> bool:
        if node.op_type in _PROPAGATORS and all(map(self._is_fp32, node.output)):
            return self._outputs.isdisjoint(node.output)
        return node.op_type in _MASK_READERS


def _is_vector(shape: Sequence[int]) -> bool:
    """A scalar counts as one."""
    return sum(size > 1 for size in shape) <= 1
