"""Follows values through an ONNX graph, to tell the checks at load what they may send to it and
what they should expect back."""

import math
from collections.abc import Iterable
from pathlib import Path

from trt_async.models import outline
from trt_async.models.outline import Node

#: These give the values of their first input again, in another arrangement.
_REARRANGING = {
    *("Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Slice", "Split", "Squeeze"),
    *("ReduceMax", "ReduceMin", "Tile", "Transpose", "Unsqueeze"),
}
_CHOOSING = {"Clip", "Concat", "Max", "Min", "Where"}  # These give the values of any input.
_ARITHMETIC = {"Abs", "Add", "CumSum", "Div", "Mod", "Mul", "Neg", "ReduceSum", "Sub"}
#: The range of these results does not depend on the range of the inputs.
_BOUNDED = {
    *("ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    *("NonMaxSuppression", "NonZero", "Shape", "Sigmoid", "Sign", "Size", "Softmax", "Tanh"),
}
_KEEPING_SHAPE = {"Cast", "DequantizeLinear", "Identity"}
_INDEX_TYPES, _BOOL = (6, 7), 9  # INT32, INT64 and BOOL, in ``onnx.proto``.

#: The smallest change to an input of these can make a large change to the result.
_DISCONTINUOUS = {
    *("ArgMax", "ArgMin", "Ceil", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "Less"),
    *("LessOrEqual", "NonMaxSuppression", "NonZero", "Round", "Sign", "TopK"),
}
#: These round nothing, whichever kernels run them.
_EXACT = _REARRANGING | _CHOOSING | _DISCONTINUOUS | {"And", "Cast", "Equal", "Not", "Or"}
_BRANCHING = {"If", "Loop"}  # Their subgraphs may hold any of those.


class Dataflow:
    """Says how large an input may be. A GPU does not check indices and sizes, so a wild one can
    corrupt its memory."""

    def __init__(self, path: Path) -> None:
        self._nodes, tables = outline.nodes(path), outline.constant_shapes(path)
        for node in self._nodes:
            if node.operator in _KEEPING_SHAPE and node.inputs[0] in tables:
                tables |= dict.fromkeys(node.outputs, tables[node.inputs[0]])
        self._tables = tables
        #: Any other tensor may be the result of a subgraph, which cannot be followed from there.
        self._followed = {name for node in self._nodes for name in node.inputs}
        self._followed.update(outline.declared_outputs(path))
        self._limits: dict[str, float] = {}

    def limit(self, name: str) -> float:
        """The value below which an integer tensor is known to be safe.

        For ids, that is the size of the smallest table that they are looked up in. It is infinite
        for a tensor that is only computed with, and 0 if it may be another index or a size.
        """
        if name not in self._limits:
            self._limits[name] = 0  # Names can repeat across subgraphs, and so form a cycle.
            self._limits[name] = self._limit(name)
        return self._limits[name]

    def _limit(self, name: str) -> float:
        limit = math.inf
        unchanged = {name: True}  # The integers that come from it, and whether they equal it.
        for node in self._nodes:
            operator = node.operator
            slots = [slot for slot, tensor in enumerate(node.inputs) if tensor in unchanged]
            if not slots or operator in _BOUNDED:
                continue
            same = all(unchanged[node.inputs[slot]] for slot in slots)
            if operator == "Cast" and not _makes_index(node):
                if self.becomes_index(node.outputs[0]):
                    return 0
            elif operator == "Gather" and slots == [1] and same and node.inputs[0] in self._tables:
                sizes = dict(enumerate(table := self._tables[node.inputs[0]]))
                limit = min(limit, sizes.get(node.integers.get("axis", 0) % max(len(table), 1), 0))
            elif operator in _CHOOSING or (slots == [0] and operator in {*_REARRANGING, "Cast"}):
                unchanged |= dict.fromkeys(node.outputs, same)
            elif operator in _ARITHMETIC:
                unchanged |= dict.fromkeys(node.outputs, False)
            else:
                return 0
        return limit if self._followed >= unchanged.keys() - {name} else 0

    def becomes_index(self, name: str) -> bool:
        """Whether something that grows with this tensor is cast to an index or a size."""
        growing = {name}
        for node in self._nodes:
            # The indices of a gather say where its result comes from, and not how large it is.
            sources = node.inputs[:1] if node.operator.startswith("Gather") else node.inputs
            if node.operator in _BOUNDED or growing.isdisjoint(sources):
                continue
            if _makes_index(node) and self.limit(node.outputs[0]) < math.inf:
                return True
            if node.operator != "Cast" or node.integers.get("to") != _BOOL:
                growing.update(filter(None, node.outputs[: 1 if node.operator == "TopK" else None]))
        return False


def _makes_index(node: Node) -> bool:
    return node.operator == "Cast" and node.integers.get("to") in _INDEX_TYPES


def discontinuous_tensors(path: Path, unrounded: Iterable[str] = ()) -> set[str]:
    """The tensors that follow a choice, such as an argmax, a threshold or a sort.

    A choice among sizes and constants does not count, since no rounding can tip it. Nor does one
    among the values of the ``unrounded`` inputs.
    """
    found: set[str] = set()
    fixed, exact = {"", *outline.constant_shapes(path)}, set(unrounded)
    for node in outline.nodes(path):
        if not found.isdisjoint(node.inputs) or node.operator in _BRANCHING:
            found.update(filter(None, node.outputs))
        elif node.operator in ("Shape", "Size") or fixed.issuperset(node.inputs):
            fixed.update(node.outputs)
        elif node.operator in _EXACT and all(n in fixed or n in exact for n in node.inputs):
            exact.update(node.outputs)
        elif node.operator in _DISCONTINUOUS:
            found.update(filter(None, node.outputs))
    return found
