"""Puts in order the casts that ONNX Runtime's converter adds.

It appends them all to the outermost graph, even those of a subgraph, and it sends a tensor through
16 bits on its way from one fp32 node to the next.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator

from onnx import GraphProto, NodeProto, TensorProto, helper

from trt_async.models.converter.graphs import assign, graphs, nodes, rename


def tidy_casts(graph: GraphProto, count: int, weights: Collection[str]) -> dict[str, str]:
    """Tidy the nodes after the first ``count``.

    The casts of weights are removed. The result has the weight that each of their outputs is.
    """
    casts = list(graph.node[count:])
    del graph.node[count:]
    outputs = {value.name for each in graphs(graph) for value in each.output}
    down = {c.output[0]: c.input[0] for c in casts if c.attribute[0].i == TensorProto.FLOAT16}

    shortcuts: dict[str, str] = {}
    for index, cast in enumerate(casts):
        if cast.output[0] not in down and (source := down.get(cast.input[0])):
            if cast.output[0] in outputs:
                casts[index] = helper.make_node("Identity", [source], cast.output, cast.name)
            else:
                shortcuts[cast.output[0]] = source
    rename(graph, shortcuts)

    used = outputs | {name for node in nodes(graph) for name in node.input}
    used |= {cast.input[0] for cast in casts if cast.output[0] in used}
    rounded = {name: source for name, source in down.items() if name in used and source in weights}
    _place(graph, [c for c in casts if c.output[0] in used and c.output[0] not in rounded])

    # A node that stays in fp32 gets its output's name back, if no 16-bit copy needs it.
    inputs = {value.name for value in graph.input}
    restored = {name for name, source in down.items() if name not in used and source not in inputs}
    rename(graph, {down[name]: name for name in restored})
    for each in graphs(graph):
        assign(each.value_info, (value for value in each.value_info if value.name not in restored))
    _keep_in_place(graph, {cast.name for cast in casts})
    return rounded


def _keep_in_place(graph: GraphProto, casts: Collection[str]) -> None:
    """A cache is updated in place only if its scatter itself writes the model's output."""
    updated = {node.output[0] for node in graph.node if node.op_type == "TensorScatter"}
    copies = {
        node.input[0]: node.output[0]
        for node in graph.node
        if node.op_type == "Identity" and node.name in casts and node.input[0] in updated
    }
    assign(graph.node, (n for n in graph.node if not {*n.output} & {*copies.values()}))
    assign(graph.value_info, (value for value in graph.value_info if value.name not in copies))
    rename(graph, copies)


def _place(graph: GraphProto, casts: list[NodeProto]) -> None:
    """Put each cast straight after whatever makes its input."""
    readers = defaultdict(list)
    for cast in casts:
        readers[cast.input[0]].append(cast)

    def after(names: Collection[str]) -> Iterator[NodeProto]:
        for name in names:
            for cast in readers.pop(name, ()):
                yield cast
                yield from after(cast.output)

    for each in list(graphs(graph))[::-1]:  # Innermost first, for ``assign`` copies subgraphs.
        ordered = list(after([value.name for value in each.input]))
        for node in each.node:
            ordered += [node, *after(node.output)]
        assign(each.node, ordered)
