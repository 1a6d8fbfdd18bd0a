"""A Python model keeps its sequences' state itself, so each stays in one slot of one process."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trt_async.errors import Closed
from trt_async.serving.interface import Inference, Tensor
from trt_async.serving.models.spec import SequenceBatching
from trt_async.serving.python.instance import Instance
from trt_async.serving.python.jobs import Job
from trt_async.serving.stacks import stacks_of, tensors_of
from trt_async.serving.strings import Strings


class Slot:
    """An ``OpenSequence``. It has the lowest number that is not in ``taken``, until it closes."""

    def __init__(
        self, instance: Instance, taken: set[int], infer: Callable[..., Awaitable[dict[str, Any]]]
    ) -> None:
        self._number = min(set(range(len(taken) + 1)) - taken)
        self._instance = instance
        self._taken = taken
        self._infer = infer
        taken.add(self._number)

    def infer(
        self, inputs: Mapping[str, Any], request: Inference, **options: Any
    ) -> Awaitable[dict[str, Any]]:
        if ending := self._instance.ending:
            raise Closed(f"this sequence is over, because the process that had it {ending}")
        return self._infer(inputs, request, slot=self._number, **options)

    def close(self) -> None:
        self._taken.discard(self._number)


def by_slot(batching: SequenceBatching, jobs: list[Job]) -> list[Job]:
    """The direct strategy gives each step the place of its slot, as a model may count on.

    As in Triton, a gap is filled with a request of zeros whose controls are all false.
    """
    placed = {job.slot: job for job in jobs}
    if len(placed) > max(placed):
        return [placed[slot] for slot in range(len(placed))]
    first = jobs[0]
    inputs = {name: _filled(tensor, 0) for name, tensor in tensors_of(first.inputs).items()}
    for control in batching.controls:
        inputs[control.name] = _filled(inputs[control.name], control.false_true[0])
    request = Inference(first.request.model, first.request.version, {})
    gap = replace(first, request=request, labels=[""], inputs=stacks_of(inputs), outputs=(), rows=0)
    return [placed.get(slot) or replace(gap) for slot in range(max(placed) + 1)]


def _filled(like: Tensor, value: float) -> Tensor:
    if isinstance(like, Strings):
        return Strings.of([b""] * like.size, like.shape)
    return np.full_like(like, value)
