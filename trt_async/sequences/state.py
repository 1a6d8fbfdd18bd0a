"""A model's state: which outputs become the next step's inputs, and how their shapes change."""

import re
from collections.abc import Iterable, Iterator, Mapping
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
    """One tensor that the harness supplies. The mask and the constants have no output."""

    input: str
    output: str
    kind: Literal["fixed", "in place", "growing", "mask", "constant"]
    shape: Shape  # For one sequence. The size of its length axis means nothing.
    batch_axis: int | None
    length_axis: int | None = None
    window: int = 0  # If it grows to this length and then slides, keeping its last positions.

    def shape_for(self, rows: int, positions: int) -> Shape:
        shape = self.shape
        if self.batch_axis is not None:
            shape = resized(shape, self.batch_axis, rows)
        if self.length_axis is None:
            return shape
        return resized(shape, self.length_axis, self.kept_of(positions))

    def kept_of(self, positions: int) -> int:
        return min(positions, self.window or positions)


class Constants(Struct, frozen=True):
    """The inputs that each sequence is given once. Those with a length axis share one length."""

    tensors: tuple[Carried, ...] = ()
    shortest: int = 0
    longest: int = 0
    padded: bool = False  # One of them is a mask that hides padding, so all run at the longest.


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
    constants: Constants = Constants()

    @property
    def grows(self) -> bool:
        return any(tensor.kind == "growing" for tensor in self.tensors)

    @property
    def window(self) -> int:
        """The longest past, if all that grows then slides. Such a sequence has no end."""
        windows = [tensor.window for tensor in self.tensors if tensor.kind == "growing"]
        return max(windows) if windows and all(windows) else 0

    @property
    def supplied(self) -> tuple[Carried, ...]:
        return (*self.tensors, *([self.mask] if self.mask else []), *self.constants.tensors)

    def why_steps_run_apart(self) -> Iterator[str]:
        if self.grows and not (self.mask or self.window):
            yield (
                "its state grows and has no mask, so only sequences of equal length can share a "
                "batch. Name its mask in mask=. If it has none, as with Optimum's Whisper and T5, "
                "export it with a mask and positions, as examples/encoder_decoders/export.py does."
            )
        if self.constants.shortest < self.constants.longest and not self.constants.padded:
            yield (
                "none of its constants is a mask that hides their padding, so only sequences whose "
                "constants are equally long can share a batch. Give it one that is 1 for real "
                "positions and 0 for padding."
            )

    def added_by(self, step: Mapping[str, Shape]) -> int:
        return self.added if isinstance(self.added, int) else step[self.added[0]][self.added[1]]

    def shapes(self, rows: int, past: int, added: int, constants: int) -> dict[str, Shape]:
        """The shapes of the inputs that the harness supplies, for constants of that length."""
        lengths = {"mask": past + added if self.grows else self.longest, "constant": constants}
        return {
            tensor.input: tensor.shape_for(rows, lengths.get(tensor.kind, past))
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


def constants_of(step: Signature, given: Iterable[str]) -> tuple[str, ...]:
    """The inputs that these keys name, among those that are neither state nor the mask."""
    names = tuple(by_input("constants", dict.fromkeys(given), step.inputs))
    for name in names:
        if step.inputs[name].is_shape_tensor:
            raise InvalidModel(f"input {name!r} decides a shape, so it cannot stay on the GPU")
    if names and len(names) == len(step.inputs):
        raise InvalidInput(f"constants names all of {list(names)}, but a step needs an input")
    return names


def step_signature(
    signature: Signature, pairs: Mapping[str, str], *others: str | None
) -> Signature:
    """The model as a sequence's caller sees it, with neither the state nor those other inputs."""
    inputs = {n: spec for n, spec in signature.inputs.items() if n not in (*pairs, *others)}
    outputs = {n: spec for n, spec in signature.outputs.items() if n not in pairs.values()}
    profiles = tuple({name: ranges[name] for name in inputs} for ranges in signature.profiles)
    return replace(signature, inputs=inputs, outputs=outputs, profiles=profiles)
