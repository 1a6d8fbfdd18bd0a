"""Walks and renames an ONNX graph together with its subgraphs."""

import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from onnx import GraphProto, NodeProto, TypeProto, ValueInfoProto

#: The names that ONNX Runtime's converter makes up. A file that has been through it has them too.
_RESERVED = re.compile(r"graph_(in|out)put_cast_?\d+|.*_cast_to_fp(16|32)")


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph and all its subgraphs, outermost first."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs(inner)


def nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """Every node, in an order in which they could run."""
    for node in graph.node:
        for inner in subgraphs(node):
            yield from nodes(inner)
        yield node


def declarations(graph: GraphProto) -> Iterator[ValueInfoProto]:
    for each in graphs(graph):
        yield from (*each.input, *each.value_info, *each.output)


def element_types(graph: GraphProto) -> dict[str, int]:
    """The type of each tensor, or of a sequence's elements, where it is known."""
    types = {value.name: tensor_type(value.type).elem_type for value in declarations(graph)}
    types |= {tensor.name: tensor.data_type for g in graphs(graph) for tensor in g.initializer}
    return {name: kind for name, kind in types.items() if kind}


def constant_shapes(graph: GraphProto) -> dict[str, Sequence[int]]:
    """The shape of each initializer, and of each tensor that a Constant holds."""
    constants = {tensor.name: tensor for each in graphs(graph) for tensor in each.initializer}
    constants |= {
        node.output[0]: attribute.t
        for node in nodes(graph)
        for attribute in node.attribute
        if (node.op_type, attribute.name) == ("Constant", "value")
    }
    return {name: tuple(tensor.dims) for name, tensor in constants.items()}


def tensor_type(kind: TypeProto) -> TypeProto.Tensor:
    is_sequence = kind.HasField("sequence_type")
    return (kind.sequence_type.elem_type if is_sequence else kind).tensor_type


def assign(field: Any, messages: Iterable[Any]) -> None:
    """Replace what a repeated field holds. References to its old members no longer reach it."""
    kept = list(messages)
    del field[:]
    field.extend(kept)


def rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Rename tensors where nodes read and write them."""
    for node in nodes(graph):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]


class Names:
    """Hands out names, each of them once."""

    def __init__(self, interface: Iterable[str] = ()) -> None:
        self._interface = set(interface)  # These may not change, even if they are reserved.
        self._taken: set[str] = set()

    def fresh(self, wanted: str) -> str:
        name, count = wanted, 1
        while name in self._taken or (_RESERVED.fullmatch(name) and name not in self._interface):
            name, count = f"{wanted}.{count}", count + 1
        self._taken.add(name)
        return name


def make_names_unique(graph: GraphProto) -> Names:
    """The converter goes by names alone, but nodes need none and subgraphs may reuse them.

    The outermost graph has the first claim to a name. The result knows the names of all tensors.
    """
    tensors, layers = Names(value.name for value in (*graph.input, *graph.output)), Names()

    def visit(graph: GraphProto, outer: ChainMap[str, str]) -> None:
        values = [*graph.input, *graph.initializer]
        own = [value.name for value in values] + [n for node in graph.node for n in node.output]
        scope = outer.new_child({name: tensors.fresh(name) for name in dict.fromkeys(own) if name})
        for value in (*values, *graph.value_info, *graph.output):
            value.name = scope.get(value.name, value.name)
        for index, node in enumerate(graph.node):
            node.name = layers.fresh(node.name or f"{node.op_type}_{index}")
            node.input[:] = [scope.get(name, name) for name in node.input]
            node.output[:] = [scope.get(name, name) for name in node.output]
            for inner in subgraphs(node):
                visit(inner, scope)

    visit(graph, ChainMap())
    return tensors
