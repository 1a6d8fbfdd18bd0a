"""Gives an ONNX file to TensorRT's parser, and names the nodes that TensorRT cannot take."""

import mmap
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from trt_async.errors import InvalidModel
from trt_async.models import outline
from trt_async.models.ranges import axis_name, unequal_axes
from trt_async.models.signature import Shapes

_ONNX_LAYER = re.compile(r"\[ONNX Layer: (.*?)\]")


def parse(parser: Any, path: Path, shapes: Shapes | Sequence[Shapes] | None) -> bool:
    """TensorRT requires axes of one name to be equal, even if that is a placeholder such as ``?``,
    or if ``shapes`` gives them different sizes in two inputs.

    Renaming them in the network is too late, as its shapes are by then in terms of the old names.
    So the parser reads a private mapping of the file, in which those axes have no name. Either way
    it finds external weights beside the path.
    """
    try:
        unequal = unequal_axes(outline.input_axis_names(path), shapes)
        places = [
            at for at, name in outline.axis_names(path) if name in unequal or not axis_name(name)
        ]
        if not places:
            return bool(parser.parse_from_file(str(path)))
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as data:
            for place in places:
                data[place] = outline.AXIS_DENOTATION_TAG
            return bool(parser.parse(data, str(path)))
    except OSError as error:
        raise InvalidModel(f"cannot read {path}: {error.strerror}") from error


def nodes_not_parsed(parser: Any) -> str:
    return _listed(
        (
            error.node_operator(),
            repr(error.node_name()) if error.node_name() else f"#{error.node()}",
        )
        for error in map(parser.get_error, range(parser.num_errors))
        if error.node_operator()
    )


def nodes_not_built(network: Any, path: Path, complaints: list[str]) -> str:
    """The builder complains of its own layers, each of which records the node that it came from."""
    said = "\n".join(complaints)
    blamed = [
        (node, layer.type.name)
        for layer in map(network.get_layer, range(network.num_layers))
        if f" {layer.name} has no runners" in said or f"Layer {layer.name}:" in said
        for node in _ONNX_LAYER.findall(layer.metadata)
    ]
    operators = {
        node.name or "node_of_" + "".join(node.outputs[:1]): node.operator  # As the parser has it.
        for node in (outline.nodes(path) if blamed else ())
    }
    return _listed((operators.get(node, kind), repr(node)) for node, kind in blamed)


def _listed(culprits: Iterable[tuple[str, str]]) -> str:
    nodes: dict[str, list[str]] = {}
    for operator, node in dict.fromkeys(culprits):
        nodes.setdefault(operator, []).append(node)
    return "; ".join(
        f"operator {operator} in node {first}" + (f" and {len(more)} more" if more else "")
        for operator, (first, *more) in nodes.items()
    )
