"""Whether an ensemble's steps fit its members, by Triton's rules. No I/O."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple, Self

import numpy as np

from trt_async.errors import InvalidModel
from trt_async.events import Shape
from trt_async.serving.interface import ModelInfo
from trt_async.serving.models.description import agree
from trt_async.serving.models.spec import ModelSpec, Step
from trt_async.serving.protocol import CONFIG_TYPES


class Port(NamedTuple):
    """An input or an output. What only a load can tell is None."""

    dtype: np.dtype[Any] | None
    dims: Shape | None  # Without the batch axis.


@dataclass(frozen=True)
class Outline:
    """What an ensemble needs to know of a member. What only a load can tell is None."""

    max_batch_size: int | None
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    required: frozenset[str]
    decoupled: bool
    #: Whether it is known to have no other inputs, and no other outputs.
    complete: tuple[bool, bool] = (True, True)

    @classmethod
    def of(cls, info: ModelInfo) -> Self:
        batched = bool(info.max_batch_size)
        inputs, outputs = (  # Triton has no scalars, but tensors of one element.
            {name: Port(each.dtype, each.shape[batched:] or (1,)) for name, each in side.items()}
            for side in (info.inputs, info.outputs)
        )
        required = frozenset(inputs) - info.optional
        return cls(info.max_batch_size, inputs, outputs, required, info.decoupled)


class _End(NamedTuple):
    """One of the places where a tensor is written or read."""

    place: str
    port: Port
    max_batch_size: int | None


def check_fit(spec: ModelSpec, members: Mapping[Step, Outline]) -> bool:
    """Return whether the ensemble is decoupled."""
    rows = spec.max_batch_size or 0
    first: dict[str, _End] = {}

    def check_end(tensor: str, end: _End) -> None:
        _check_ends(tensor, first.setdefault(tensor, end), end)

    for side, declared in (("input", spec.inputs), ("output", spec.outputs)):
        for each in declared:
            port = Port(each.dtype, each.engine_dims)
            check_end(each.name, _End(f"the ensemble's {side}", port, rows))
    for step in spec.steps:
        member = members[step]
        if member.max_batch_size and member.max_batch_size < rows:
            raise InvalidModel(
                f"{step} has the max_batch_size {member.max_batch_size}, which is less than the "
                f"ensemble's {rows}"
            )
        for side, mapped, ports, complete in (
            ("input", step.inputs, member.inputs, member.complete[0]),
            ("output", step.outputs, member.outputs, member.complete[1]),
        ):
            for name, tensor in mapped.items():
                if name in ports:
                    place = f"{side} {name!r} of {step}"
                    check_end(tensor, _End(place, ports[name], member.max_batch_size))
                elif complete:
                    raise InvalidModel(f"{step} has no {side} {name!r}, but only {list(ports)}")
        if lacking := member.required - step.inputs.keys():
            raise InvalidModel(
                f"{step} needs the input {min(lacking)!r}, which its input_map lacks"
            )
    return _check_descent(spec, members)


def _check_ends(tensor: str, one: _End, other: _End) -> None:
    types = [end.port.dtype for end in (one, other) if end.port.dtype is not None]
    if len(set(types)) > 1:
        raise InvalidModel(
            f"the tensor {tensor!r} is {CONFIG_TYPES[types[0]]} as {one.place}, but "
            f"{CONFIG_TYPES[types[1]]} as {other.place}"
        )
    dims, shapes = [], []
    for _, port, rows in (one, other):
        if port.dims is None or rows is None:
            return
        dims.append(port.dims)
        shapes.append((-1,) * bool(rows) + port.dims)
    if not (agree(*dims) or agree(*shapes)):
        raise InvalidModel(
            f"the tensor {tensor!r} has the shape {list(shapes[0])} as {one.place}, but "
            f"{list(shapes[1])} as {other.place}, counting any batch axis"
        )


def _check_descent(spec: ModelSpec, members: Mapping[Step, Outline]) -> bool:
    """A tensor has a value for each response of the last decoupled step that it descends from.
    Tensors that are used together need the same such step, or their values could not be matched."""
    origins: dict[str, Step | None] = {each.name: None for each in spec.inputs}

    def shared_origin(tensors: Iterable[str], user: str) -> Step | None:
        found = {origins[tensor]: tensor for tensor in tensors}
        if len(found) > 1:
            sources = [f"{t!r} from {step or 'none'}" for step, t in found.items()]
            raise InvalidModel(
                f"{user} must all descend from the same decoupled step, or all from none, but it "
                f"has {' and '.join(sources)}"
            )
        return next(iter(found))

    for step in spec.steps:
        origin = shared_origin(step.inputs.values(), f"the inputs of {step}")
        origins |= dict.fromkeys(step.outputs.values(), step if members[step].decoupled else origin)
    return bool(shared_origin([each.name for each in spec.outputs], "the ensemble's outputs"))


def check_nesting(name: str, members_of: Callable[[str], Iterable[str]]) -> None:
    """Refuse an ensemble that is, or that contains, a member of itself."""
    graph: dict[str, list[str]] = {}
    found = [name]
    while found:
        if (each := found.pop()) not in graph:
            graph[each] = list(members_of(each))
            found += graph[each]
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        first, *rest = map(repr, reversed(error.args[1]))
        chain = ", which has a step for ".join(rest)
        raise InvalidModel(f"ensembles form a cycle: {first} has a step for {chain}") from None
