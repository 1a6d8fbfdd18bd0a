"""How large a request's answer will be, so that room for it can be taken before it runs."""

import contextlib
import math
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import anyio
import numpy as np

from trt_async.errors import Error
from trt_async.events import Shape
from trt_async.serving.interface import Estimate, Expected, Inference, ModelInfo, Tensor
from trt_async.serving.strings import BYTES

#: ``Models.output_shapes``.
Ask = Callable[[str, int, dict[str, Shape]], Awaitable[dict[str, Shape]]]

_REMEMBERED = 4096
_PATIENCE = 1.0  # Seconds for which a request waits for the engine to say, before it is queued.
_SHORT = 1 << 10  # Bytes. Requests up to this size are all alike to an estimate.
_RECENT = 16  # The answers that an estimate remembers.


class Expectations:
    """Remembers what to expect for each model, set of shapes and set of outputs.

    A model's own description is often enough, and otherwise its engine is asked. An axis that
    follows the data, or a sequence's past, is first taken to be as long as the request's longest,
    and from then on as the longest that it has been.

    Nothing can be asked about a Python model or an ensemble, and texts and images rarely have the
    same size twice. So their requests share an estimate if they have the same number of rows, and
    their bytes round up to the same power of two.
    """

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._known: dict[object, Expected] = {}

    def clear(self) -> None:
        """Call this when the served versions change."""
        self._known = {}

    async def expect(self, info: ModelInfo, request: Inference) -> Expected:
        if info.kind != "engine":
            request.expected = self._estimate(info, request)
            return request.expected
        inputs, known = request.inputs, self._known
        key = (
            info.name,
            info.version,
            request.outputs,
            *inputs,
            *[x.shape for x in inputs.values()],
        )
        if (expected := known.get(key)) is None:
            given = {name: array.shape for name, array in inputs.items()}
            shapes = _described(info, given, request.outputs or tuple(info.outputs))
            found: dict[str, Shape] | None = {}
            # A step must not wait, or a later one could overtake it.
            takes_steps = "sequence_batching" in info.config
            if not takes_steps and any(-1 in shape for shape in shapes.values()):
                found = await self._ask_briefly(info, given, request.timeout_us / 1e6 or _PATIENCE)
            expected = _guess(info, given, {n: (found or {}).get(n, s) for n, s in shapes.items()})
            if found is not None:
                if len(known) >= _REMEMBERED:
                    known.clear()
                expected = known.setdefault(key, expected)
        request.expected = expected
        return expected

    def _estimate(self, info: ModelInfo, request: Inference) -> Expected:
        rows, size = 1, _SHORT - 1
        for tensor in request.inputs.values():
            size += tensor.nbytes
            if info.max_batch_size and tensor.shape:
                rows = min(tensor.shape[0], info.max_batch_size)
        key = (info.name, info.version, request.outputs, rows, size.bit_length())
        if (estimate := self._known.get(key)) is None:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            estimate = self._known[key] = _first_estimate(info, request.outputs, rows, size)
        return estimate

    async def _ask_briefly(
        self, info: ModelInfo, given: dict[str, Shape], seconds: float
    ) -> dict[str, Shape] | None:
        """None if the engine is busy or has been replaced. ``infer`` deals with either."""
        with anyio.move_on_after(min(seconds, _PATIENCE)), contextlib.suppress(Error):
            return await self._ask(info.name, info.version, given)
        return None


def learn(expected: Expected, outputs: Mapping[str, Tensor]) -> None:
    """Of an engine, expect from now on at least as much as these outputs have."""
    if type(expected) is Estimate:
        _revise(expected, outputs)
        return
    for name, tensor in outputs.items():
        same = expected.dtypes.get(name) is tensor.dtype  # Another version may have answered.
        if same and tensor.size > math.prod(shape := expected.shapes[name]):
            expected.shapes[name] = tensor.shape
            expected.nbytes += tensor.nbytes - math.prod(shape) * tensor.dtype.itemsize


def _first_estimate(
    info: ModelInfo, wanted: tuple[str, ...] | None, rows: int, size: int
) -> Estimate:
    """The outputs that may have any size are together taken to be as large as the request."""
    specs = {name: info.outputs[name] for name in wanted or info.outputs if name in info.outputs}
    dtypes = {name: spec.dtype for name, spec in specs.items()}
    estimate = Estimate(dict.fromkeys(specs, (0,)), 0, dtypes, exact=False)
    for name, spec in specs.items():
        row = spec.shape[bool(info.max_batch_size) :]
        least = rows * abs(math.prod(row)) * _unit(spec.dtype)
        is_open = spec.dtype == BYTES or -1 in row
        guess = max(least, size // len(specs)) if is_open else least
        estimate.recent[name] = deque([guess], _RECENT)
        _resize(estimate, name, guess)
    return estimate


def _revise(estimate: Estimate, outputs: Mapping[str, Tensor]) -> None:
    """It is the upper quartile. Were it the most, then after one vast answer ordinary requests
    would take so much room that they were refused."""
    for name, recent in estimate.recent.items():
        recent.append(outputs[name].nbytes if name in outputs else 0)
        _resize(estimate, name, sorted(recent)[(len(recent) - 1) * 3 // 4])


def _resize(estimate: Estimate, name: str, size: int) -> None:
    unit = _unit(estimate.dtypes[name])
    count = -(-size // unit)
    estimate.nbytes += (count - estimate.shapes[name][0]) * unit
    estimate.shapes[name] = (count,)


def _unit(dtype: np.dtype[Any]) -> int:
    return 1 if dtype == BYTES else dtype.itemsize


def _described(
    info: ModelInfo, given: dict[str, Shape], wanted: tuple[str, ...]
) -> dict[str, Shape]:
    shapes = {name: info.outputs[name].shape for name in wanted if name in info.outputs}
    if info.max_batch_size:
        sizes = [shape[0] for name, shape in given.items() if shape and _has_rows(info, name)]
        rows = max(sizes, default=1)
        return {name: (rows, *shape[1:]) for name, shape in shapes.items()}
    return shapes


def _has_rows(info: ModelInfo, name: str) -> bool:
    return name in info.inputs and info.inputs[name].shape[:1] == (-1,)


def _guess(info: ModelInfo, given: dict[str, Shape], shapes: dict[str, Shape]) -> Expected:
    batched = bool(info.max_batch_size)
    free = [
        size
        for name, shape in given.items()
        if name in info.inputs
        for size, axis in list(zip(shape, info.inputs[name].shape, strict=False))[batched:]
        if axis == -1
    ]
    guessed = {}
    for name, shape in shapes.items():
        sizes = iter([max(free, default=1)])  # A product of several could be far too much.
        guessed[name] = tuple([next(sizes, 1) if axis == -1 else axis for axis in shape])
    dtypes = {name: info.outputs[name].dtype for name in shapes}
    nbytes = sum(math.prod(shape) * dtypes[name].itemsize for name, shape in guessed.items())
    return Expected(guessed, nbytes, dtypes, exact=guessed == shapes)
