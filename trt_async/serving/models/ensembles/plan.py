"""All that requests for the same outputs have in common, worked out once. No I/O.

Every step leads to an output, and tensors that are used together descend from the same decoupled
step. So the decoupled steps lie in one line, and cut the ensemble into stages. The first stage runs
once, and each later one runs once for each response that ends the stage before it.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from trt_async.events import Shape
from trt_async.models.signature import Signature
from trt_async.serving.models.description import agree
from trt_async.serving.models.spec import ModelSpec, Step
from trt_async.serving.models.version import Version


class Member(NamedTuple):
    """The version that a step is for, and which of its tensors may be on the GPU."""

    version: Version
    takes_sequences: bool
    device_inputs: frozenset[str]
    device_outputs: frozenset[str]
    binding: object = None  # Its own members, if it is an ensemble.


class Feed(NamedTuple):
    """How one of the ensemble's tensors becomes a step's input, or an output of the ensemble."""

    name: str
    tensor: str
    rebatch: Callable[[Any], Any] | None  # Where only one end has a batch axis.


@dataclass(slots=True, eq=False)
class Node:
    step: Step
    member: Version
    binding: object
    takes_sequences: bool
    feeds: list[Feed]
    outputs: tuple[str, ...]  # The member's names for all that it is asked for.
    kept: list[tuple[str, str]]  # Those that are used, each with the ensemble's name for it.
    device_outputs: tuple[str, ...]
    followers: "list[Node]" = field(default_factory=list)  # Those of its stage that wait for it.


@dataclass(slots=True, eq=False)
class Stage:
    nodes: list[Node]  # None is decoupled, and each comes after those that it waits for.
    waits: dict[Node, int]  # How many of them each waits for.
    is_chain: bool  # Each waits for the one before it, so no two can overlap.
    readers: dict[str, int]  # For each tensor, the number of feeds that it has.
    results: list[Feed]  # The inputs of ``decoupled`` or, in the last stage, the outputs.
    decoupled: Node | None
    next: "Stage | None"


@dataclass(slots=True, eq=False)
class Plan:
    first: Stage
    uses_device: bool  # Whether any step leaves a tensor on the GPU.


def plan_for(
    spec: ModelSpec,
    signature: Signature,
    members: Mapping[Step, Member],
    wanted: Collection[str],
    device_outputs: Collection[str],
) -> Plan:
    """Of the ``wanted`` outputs, only those in ``device_outputs`` may stay on the GPU."""
    steps, used = _needed(spec, wanted)
    on_host = {*wanted} - {*device_outputs} | read_on_host({step: members[step] for step in steps})
    has_rows = dict.fromkeys(signature.inputs, bool(spec.max_batch_size))
    for step in steps:
        rows = members[step].version.info.max_batch_size
        has_rows |= dict.fromkeys(step.outputs.values(), bool(rows))

    def feed(name: str, tensor: str, shape: Shape, rows: int | None) -> Feed:
        if has_rows[tensor] == bool(rows):
            return Feed(name, tensor, None)
        return Feed(
            name, tensor, partial(_add_row, shape[1:]) if rows else partial(_drop_row, shape)
        )

    def node(step: Step) -> Node:
        version, takes_sequences, _, able, binding = members[step]
        inputs, rows = version.info.inputs, version.info.max_batch_size
        return Node(
            step,
            version,
            binding,
            takes_sequences,
            [feed(name, tensor, inputs[name].shape, rows) for name, tensor in step.inputs.items()],
            tuple(step.outputs),
            [(name, tensor) for name, tensor in step.outputs.items() if tensor in used],
            tuple(n for n, tensor in step.outputs.items() if n in able and tensor not in on_host),
        )

    nodes = [node(step) for step in steps]
    outputs = [
        feed(n, n, signature.outputs[n].shape, spec.max_batch_size) for n in dict.fromkeys(wanted)
    ]
    return Plan(_stages(nodes, outputs), any(each.device_outputs for each in nodes))


def read_on_host(members: Mapping[Step, Member]) -> set[str]:
    """The ensemble's tensors that one of these steps cannot take on the GPU."""
    return {
        tensor
        for step, member in members.items()
        for name, tensor in step.inputs.items()
        if name not in member.device_inputs
    }


def _needed(spec: ModelSpec, wanted: Collection[str]) -> tuple[list[Step], set[str]]:
    """The steps and the tensors that lead to these outputs."""
    steps, tensors = list[Step](), set(wanted)
    for step in reversed(spec.steps):
        if not tensors.isdisjoint(step.outputs.values()):
            steps.insert(0, step)
            tensors.update(step.inputs.values())
    return steps, tensors


def _stages(nodes: list[Node], outputs: list[Feed]) -> Stage:
    """Return the first."""
    cuts = [index for index, node in enumerate(nodes) if node.member.info.decoupled]
    *earlier, (start, end) = pairwise([-1, *cuts, len(nodes)])
    stage = _stage(nodes[start + 1 : end], outputs, None, None)
    for start, end in reversed(earlier):
        stage = _stage(nodes[start + 1 : end], nodes[end].feeds, nodes[end], stage)
    return stage


def _stage(
    nodes: list[Node], results: list[Feed], decoupled: Node | None, then: Stage | None
) -> Stage:
    writers = {tensor: node for node in nodes for _, tensor in node.kept}
    waits = {}
    for node in nodes:
        earlier = {writers[feed.tensor] for feed in node.feeds if feed.tensor in writers}
        waits[node] = len(earlier)
        for writer in earlier:
            writer.followers.append(node)
    is_chain = all(later in node.followers for node, later in pairwise(nodes))
    feeds = [*[feed for node in nodes for feed in node.feeds], *results]
    readers = dict(Counter(feed.tensor for feed in feeds))
    return Stage(nodes, waits, is_chain, readers, results, decoupled, then)


def _add_row(dims: Shape, tensor: Any) -> Any:
    """A tensor that does not fit the ``dims`` of one row is taken to have its rows already."""
    return tensor.reshape((1, *tensor.shape)) if agree(tensor.shape, dims) else tensor


def _drop_row(dims: Shape, tensor: Any) -> Any:
    is_one_row = tensor.shape[:1] == (1,) and not agree(tensor.shape, dims)
    return tensor.reshape(tensor.shape[1:]) if is_one_row else tensor
