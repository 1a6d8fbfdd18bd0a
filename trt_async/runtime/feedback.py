"""The arguments of ``generate``, checked: what each step is given, and which one is the last."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_async._arguments import listed
from trt_async.errors import InvalidInput, InvalidType
from trt_async.models.signature import Signature, TensorSpec

Outputs = dict[str, NDArray[Any]]


class Rules:
    def __init__(
        self,
        step: Signature,
        feedback: Mapping[str, str],
        positions: str | None,
        stop: Mapping[str, Any] | None,
        outputs: Collection[str] | None,
    ) -> None:
        if not isinstance(feedback, Mapping):
            raise InvalidType(f"feedback is {{input: output}}, got {type(feedback).__name__}")
        if not isinstance(stop, Mapping | None):
            raise InvalidType(f"stop is {{output: values}}, got {type(stop).__name__}")
        for name, output in feedback.items():
            ours = _named("feedback", name, step.inputs, "inputs")
            theirs = _named("feedback", output, step.outputs, "outputs")
            if ours.dtype != theirs.dtype:
                raise InvalidInput(
                    f"output {output!r}, of {theirs.dtype}, cannot become input {name!r}, of "
                    f"{ours.dtype}"
                )
        if positions is not None:
            dtype = _named("positions", positions, step.inputs, "inputs").dtype
            if dtype.kind not in "iu" or positions in feedback:
                raise InvalidInput(
                    f"positions is {positions!r}, which must hold integers and not be fed back"
                )
        self.feedback = dict(feedback)
        self.positions = positions
        self._stop = {
            name: _values(_named("stop", name, step.outputs, "outputs"), values)
            for name, values in (stop or {}).items()
        }
        given = tuple(step.outputs) if outputs is None else listed("outputs", outputs, str)
        self._given = [_named("outputs", name, step.outputs, "outputs").name for name in given]
        #: What each step has to compute, which may be more than its reader gets.
        self.outputs = tuple({*self._given, *feedback.values(), *self._stop})
        self._gives_all = self._given == [name for name in step.outputs if name in self.outputs]
        self._specs = step.inputs

    def stops(self, outputs: Outputs) -> bool:
        for name, stop in self._stop.items():
            if not stop.isdisjoint(outputs[name].ravel().tolist()):
                return True
        return False

    def for_reader(self, outputs: Outputs) -> Outputs:
        return outputs if self._gives_all else {name: outputs[name] for name in self._given}

    def stride(self, positions: NDArray[Any], added: int) -> int:
        """By how much positions move on. A lone one is the first of those that its step adds."""
        count = positions.shape[-1] if positions.ndim else 1
        return added if count == 1 and added else count

    def following(
        self, inputs: Mapping[str, Any], outputs: Outputs, steps: int, added: int
    ) -> dict[str, Any]:
        """The inputs after so many steps, of which the first had these, and the last gave those."""
        following = dict(inputs)
        for name, output in self.feedback.items():
            value, rank = outputs[output].copy(), len(self._specs[name].shape)
            following[name] = value.reshape((1,) * rank) if value.size == 1 else value
        if self.positions is not None:
            old = inputs[self.positions]
            last, count = (old[..., -1:], old.shape[-1]) if old.ndim else (old, 1)
            stride, new_count = self.stride(old, added), count
            for before, after in self._resized(inputs, following):  # As after a prompt.
                can_change = old.ndim and self._specs[self.positions].shape[-1] == -1
                if before == count and can_change and (count > 1 or old.ndim > 1):
                    new_count = after
                elif count == 1 == after and not added:
                    stride = before
            new = last + (steps * stride - count + 1) + (np.arange(new_count) if old.ndim else 0)
            following[self.positions] = np.asarray(new, old.dtype)
        return following

    def _resized(
        self, inputs: Mapping[str, Any], following: Mapping[str, Any]
    ) -> Iterator[tuple[int, int]]:
        """The old and the new size of each axis that feedback changes."""
        for name in self.feedback:
            for before, after in zip(inputs[name].shape, following[name].shape, strict=False):
                if before != after:
                    yield before, after


def _named(option: str, name: object, specs: Mapping[str, TensorSpec], side: str) -> TensorSpec:
    if not isinstance(name, str) or name not in specs:
        raise InvalidInput(f"{option} names {name!r}, but a step's {side} are {list(specs)}")
    return specs[name]


def _values(spec: TensorSpec, given: Any) -> frozenset[Any]:
    """As the output holds them. One that it cannot hold would never stop anything."""
    values = np.asarray(list(given) if isinstance(given, set | frozenset) else given).ravel()
    if values.dtype.kind not in "biuf":
        raise InvalidType(f"stop gives {spec.name!r} the values {given!r}, which are not numbers")
    with np.errstate(invalid="ignore", over="ignore"):
        held = values.astype(spec.dtype)
    if spec.dtype.kind in "biu" and (held != values).any():
        raise InvalidInput(f"stop gives {spec.name!r} the values {given!r}, but it is {spec.dtype}")
    return frozenset(held.tolist())
