"""How large a request's answer will be, so that room for it can be taken before it runs."""

import contextlib
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import anyio
from numpy.typing import NDArray

from trt_async.errors import Error
from trt_async.events import Shape
from trt_async.serving.interface import Expected, Inference, ModelInfo

#: ``Models.output_shapes``.
Ask = Callable[[str, int, dict[str, Shape]], Awaitable[dict[str, Shape]]]

_REMEMBERED = 4096
_PATIENCE = 1.0  # Seconds for which a request waits for the engine to say, before it is queued.


class Expectations:
    """Remembers what to expect for each model, set of shapes and set of outputs.

    A model's own description is often enough, and otherwise its engine is asked. An axis that
    follows the data, or a sequence's past, is first taken to be as long as the request's longest,
    and from then on as the longest that it has been.
    """

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._known: dict[object, Expected] = {}

    def clear(self) -> None:
        """Call this when the served versions change."""
        self._known = {}

    async def expect(self, info: ModelInfo, request: Inference) -> Expected:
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

    async def _ask_briefly(
        self, info: ModelInfo, given: dict[str, Shape], seconds: float
    ) -> dict[str, Shape] | None:
        """None if the engine is busy or has been replaced. ``infer`` deals with either."""
        with anyio.move_on_after(min(seconds, _PATIENCE)), contextlib.suppress(Error):
            return await self._ask(info.name, info.version, given)
        return None


def learn(expected: Expected, outputs: Mapping[str, NDArray[Any]]) -> None:
    """Expect from now on at least as much as these outputs have."""
    for name, tensor in outputs.items():
        same = expected.dtypes.get(name) is tensor.dtype  # Another version may have answered.
        if same and tensor.size > math.prod(shape := expected.shapes[name]):
            expected.shapes[name] = tensor.shape
            expected.nbytes += tensor.nbytes - math.prod(shape) * tensor.itemsize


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
