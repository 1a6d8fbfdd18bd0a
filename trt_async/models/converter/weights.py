"""Takes the weights out of a graph, reads them wherever they are, and writes them anew.

They are read and written in pieces, so external weights never have to fit in memory.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from trt_async.errors import InvalidModel
from trt_async.models.converter import WEIGHTS
from trt_async.models.converter.graphs import Names, assign, graphs, nodes

_SMALL = 1024  # Elements. Such a tensor stays in the graph, where shape inference can read it.
_PIECE = 1 << 24  # Bytes.
_ALIGNMENT = 1 << 16  # So that any system can map a tensor into memory.


@dataclass
class Weight:
    tensor: TensorProto
    folder: Path  # Where the locations of external data start from.
    floor: float = -math.inf  # Finite values below this are raised to it.

    @property
    def is_small(self) -> bool:
        return math.prod(self.tensor.dims) <= _SMALL

    @cached_property
    def magnitudes(self) -> tuple[float, float]:
        """How far its finite values reach below zero, and above."""
        below = above = 0.0
        for values in self.values():
            finite = np.isfinite(values)
            below = max(below, -float(values.min(initial=0, where=finite)))
            above = max(above, float(values.max(initial=0, where=finite)))
        return below, above

    def values(self) -> Iterator[NDArray[np.float32]]:
        for piece in self.pieces():
            values = np.frombuffer(piece, np.float32)
            if self.floor > -math.inf:
                values = np.where(np.isfinite(values), np.maximum(values, self.floor), values)
            yield values

    def pieces(self) -> Iterator[bytes]:
        tensor = self.tensor
        if tensor.data_location == TensorProto.EXTERNAL:
            yield from self._external_pieces()
        elif tensor.HasField("raw_data"):
            yield tensor.raw_data
        else:
            yield numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data

    def _external_pieces(self) -> Iterator[bytes]:
        """ONNX's own reader refuses links, of which a model hub's cache is made."""
        tensor = self.tensor
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = PurePath(entries.get("location", ""))
        if location.is_absolute() or ".." in location.parts:
            raise InvalidModel(
                f"the weight {tensor.name!r} is in {location}, outside the model's folder. "
                "Export it again, with its weights beside it."
            )
        path = self.folder / location
        itemsize = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        left = int(entries.get("length", 0)) or math.prod(tensor.dims) * itemsize
        try:
            with path.open("rb") as file:
                file.seek(int(entries.get("offset", 0)))
                while left:
                    size = min(left, _PIECE)
                    if len(piece := file.read(size)) < size:
                        raise InvalidModel(f"{path} is truncated. Export or download it again.")
                    left -= size
                    yield piece
        except OSError as error:
            raise InvalidModel(
                f"cannot read its weights in {path}: {error.strerror}. Put that file beside it."
            ) from error


def take_weights(graph: GraphProto, folder: Path, names: Names) -> dict[str, Weight]:
    """Remove every constant that is fp32 or large, and declare it as an input of the graph."""
    taken: dict[str, Weight] = {}
    for each in list(graphs(graph))[::-1]:  # Innermost first, for ``assign`` copies subgraphs.
        outputs = {value.name for value in each.output}
        constants = [(tensor.name, tensor) for tensor in each.initializer]
        rest: list[NodeProto] = []
        for node in each.node:
            if (value := _constant_in(node)) is None:
                rest.append(node)
            elif node.op_type == "Constant":
                constants.append((node.output[0], value))
            else:  # The value of a ConstantOfShape is a weight like any other.
                del value.dims[:]
                constants.append((fill := names.fresh(f"{node.output[0]}_value"), value))
                rest.append(helper.make_node("Expand", [fill, *node.input], node.output, node.name))
        for name, tensor in constants:
            if _is_weight(tensor):
                if name in outputs:  # A node has to write it, in this graph.
                    source = names.fresh(f"{name}_value")
                    rest.insert(0, helper.make_node("Identity", [source], [name], source))
                    name = source
                taken[name] = Weight(tensor, folder)
        assign(each.initializer, (t for t in each.initializer if not _is_weight(t)))
        assign(each.node, rest)

    staying = [tensor for each in graphs(graph) for tensor in each.initializer]
    for tensor in staying + [a.t for node in nodes(graph) for a in node.attribute]:
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.raw_data = b"".join(Weight(tensor, folder).pieces())
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    assign(graph.input, (value for value in graph.input if value.name not in taken))
    graph.input.extend(
        helper.make_tensor_value_info(name, weight.tensor.data_type, weight.tensor.dims)
        for name, weight in taken.items()
    )
    return taken


def _is_weight(tensor: TensorProto) -> bool:
    is_large = math.prod(tensor.dims) > _SMALL and tensor.data_type != TensorProto.STRING
    return is_large or tensor.data_type == TensorProto.FLOAT


def _constant_in(node: NodeProto) -> TensorProto | None:
    """The weight that a Constant or a ConstantOfShape holds, if it holds one."""
    if node.op_type not in ("Constant", "ConstantOfShape") or node.domain not in ("", "ai.onnx"):
        return None
    if not node.attribute:
        return numpy_helper.from_array(np.zeros(1, np.float32))
    attribute = node.attribute[0]
    if attribute.name in ("value_float", "value_floats"):
        return numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), np.float32))
    return attribute.t if attribute.name == "value" and _is_weight(attribute.t) else None


def write_weight(
    file: BinaryIO, name: str, weight: Weight, rounded: Any = None, stored: Any = None
) -> TensorProto:
    """An initializer for the weight: as it is, or ``rounded`` to one type and ``stored`` in one."""
    tensor = TensorProto(name=name, data_type=weight.tensor.data_type, dims=weight.tensor.dims)
    pieces = weight.pieces()
    if rounded is not None:
        tensor.data_type = helper.np_dtype_to_tensor_dtype(np.dtype(stored))
        pieces = (x.astype(rounded).astype(stored, copy=False).tobytes() for x in weight.values())
    elif tensor.data_type == TensorProto.FLOAT:
        pieces = (x.tobytes() for x in weight.values())
    if weight.is_small:
        tensor.raw_data = b"".join(pieces)
        return tensor
    offset = file.seek(file.tell() + -file.tell() % _ALIGNMENT)
    file.writelines(pieces)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {
        "location": WEIGHTS,
        "offset": offset,
        "length": file.tell() - offset,
    }.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor
