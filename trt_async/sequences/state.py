"""A model's state: which outputs become the next step's inputs, and how their shapes change."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Literal

from msgspec import Struct

from trt_async.errors import InvalidInput, InvalidModel
from trt_async.events import Shape
from trt_async.models.ranges import by_input, matches
from trt_async.models.signature import Signature
from trt_async.tensors.padding import resized

_NAME = r"('[^']+'|[^:,']+)"
_STATE = re.compile(rf"{_NAME}:{_NAME}(?:,|$)")


class Carried(Struct, frozen=True):
    """One tensor that the harness supplies: a piece of state, or the mask, which has no output."""

    input: str
    output: str
    kind: Literal["fixed", "in place", "growing", "mask"]
    shape: Shape  # For one sequence. The size of its length axis means nothing.
    batch_axis: int | None
    length_axis: int | None = None

    def shape_for(self, rows: int, positions: int) -> Shape:
        shape = self.shape
        if self.batch_axis is not None:
            shape = resized(shape, self.batch_axis, rows)
        return shape if self.length_axis is None else resized(shape, self.length_axis, positions)


class State(Struct, frozen=True):
    """What the check at load found out. It round-trips through JSON.

    A sequence has a length if its state grows, or is a cache that steps write at a position.
    """

    tensors: tuple[Carried, ...]
    mask: Carried | None = None
    longest: int = 0  # The most positions in a sequence, or 0 if it has no length.
    shortest: int = 0  # The shortest past that the model takes.
    # The positions that a step adds: the size of an (input, axis), or a constant.
    added: tuple[str, int] | int = 0
    position: str | None = None  # The input that says where in the cache a step writes.

    @property
    def grows(self) -> bool:
        return any(tensor.kind == "growing" for tensor in self.tensors)

    @property
    def supplied(self) -> tuple[Carried, ...]:
        return (*self.tensors, self.mask) if self.mask else self.tensors

    def added_by(self, step: Mapping[str, Shape]) -> int:
        return self.added if isinstance(self.added, int) else step[self.added[0]][self.added[1]]

    def shapes(self, rows: int, past: int, added: int) -> dict[str, Shape]:
        """The shapes of the inputs that the harness supplies."""
        total = past + added if self.grows else self.longest
        return {
            tensor.input: tensor.shape_for(rows, total if tensor is self.mask else past)
            for tensor in self.supplied
        }


def parse_pairs(texts: Iterable[str]) -> dict[str, str]:
    """Convert the values of the flag ``--state`` to the mapping that ``load`` takes."""
    state: dict[str, str] = {}
    for text in texts:
        if not text or _STATE.sub("", text):
            raise InvalidInput(
                f"--state is spelt input:output, with a name that has a colon in '', got {text!r}"
            )
        for pair in _STATE.findall(text):
            given, output = (name.strip().strip("'") for name in pair)
            if state.setdefault(given, output) != output:
                raise InvalidInput(f"--state gives {given!r} twice. Keep one.")
    return state


def pairs_of(signature: Signature, given: Mapping[str, str], mask: str | None) -> dict[str, str]:
    """Each state input with its output. A ``*`` stands for the same text on both sides."""
    inputs, outputs, pairs = signature.inputs, signature.outputs, {}
    for name, key in by_input("state", {key: key for key in given}, inputs).items():
        before, _, after = key.partition("*")
        starred = name[len(before) : len(name) - len(after)]
        is_pattern = key != name and matches(key, name)
        pairs[name] = output = given[key].replace("*", starred) if is_pattern else given[key]
        if output not in outputs:
            raise InvalidInput(
                f"state pairs input {name!r} with {output!r}, but the outputs are {list(outputs)}"
            )
        ours, theirs = inputs[name], outputs[output]
        if ours.is_shape_tensor:
            raise InvalidModel(f"input {name!r} decides a shape, so it cannot stay on the GPU")
        if (ours.dtype, len(ours.shape)) != (theirs.dtype, len(theirs.shape)):
            raise InvalidInput(
                f"output {output!r}, {theirs.dtype}{list(theirs.shape)}, cannot become input "
                f"{name!r}, {ours.dtype}{list(ours.shape)}"
            )
    if mask is not None and (mask not in inputs or mask in pairs or not inputs[mask].shape):
        others = [name for name in inputs if name not in pairs and inputs[name].shape]
        raise InvalidInput(f"mask is {mask!r}, but the inputs that could be one are {others}")
    return pairs


def step_signature(signature: Signature, pairs: Mapping[str, str], mask: str | None) -> Signature:
    """The model as a sequence's caller sees it, with neither the state nor the mask."""
    inputs = {n: spec for n, spec in signature.inputs.items() if n not in pairs and n != mask}
    outputs = {n: spec for n, spec in signature.outputs.items() if n not in pairs.values()}
    profiles = tuple({name: ranges[name] for name in inputs} for ranges in signature.profiles)
    return replace(signature, inputs=inputs, outputs=outputs, profiles=profiles)
