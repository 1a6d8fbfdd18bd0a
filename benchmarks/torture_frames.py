"""The torture's large tensors: inputs from ``empty``, and outputs that are hoarded.

An output's block of pinned memory must not be reused while anything refers to it, nor an input's
while cancelled work reads it. Either would show here, since every answer is exact.
"""

import threading
from collections import Counter

import numpy as np
import onnx

CALLERS = 6
PINNED_LIMIT = 64 << 20
HOARD = 40 << 20  # Bytes. This is over half of the limit, past which outputs have to be copied.
ROWS = (1, 1, 1, 2, 3, 6)  # The last is split.
#: A full batch of the wider rows is large enough to be copied in the background.
OPTIONS = {"max_batch": 5, "lanes": 2, "max_queue": 4}

#: Values in a row. One size is moved by the copy engines, and the other is no multiple of 16 bytes.
WIDTHS = (1 << 18, 40_001)
NEGATE = """
<ir_version: 10, opset_import: ["" : 21]>
negate (float[rows, {0}] x) => (float[rows, {0}] y) {{ y = Neg(x) }}"""


def saved_models(folder):
    """Each model's file, and the options to load it with."""
    for width in WIDTHS:
        onnx.save(onnx.parser.parse_model(NEGATE.format(width)), path := folder / f"{width}.onnx")
        yield path, OPTIONS


class FrameCallers:
    """Their requests go through ``callers``, which counts them with the others."""

    def __init__(self, callers, harness):
        self.engines = []
        self.outcomes = Counter()
        self._callers, self._loop, self._chance = callers, callers.loop, callers.chance
        self._harness = harness
        self._lock = threading.Lock()
        self._hoard = []  # Pairs of an output and what it must still hold.
        self._oldest = []  # These are kept from the start until the harness has closed.
        # Any tensor is a view of these numbers or of their negatives, from a place of its own.
        self._numbers = np.random.default_rng(0).standard_normal(7 * max(WIDTHS), np.float32)
        self._negatives = -self._numbers

    async def warm(self):
        for engine in self.engines:
            x, expected = self._case(engine, 1)
            await self._loop.call(engine.warmup, {"x": x})
            self._oldest.append(((await self._callers.infer(engine, {"x": x}))["y"], expected))

    def callers(self, turns):
        async def caller():
            for _ in left:
                self._count(
                    await self._callers.attempt(self._ask, self._chance.choice(self.engines))
                )

        left = iter(range(turns))
        return [caller] * CALLERS

    def check_hoard(self):
        """Call this when there are no callers. Only the oldest outputs are kept afterwards."""
        for output, expected in self._oldest + self._hoard:
            assert np.array_equal(output, expected), "an output changed after it was given"
        self._hoard.clear()

    def _case(self, engine, rows):
        width = engine.inputs["x"].shape[1]
        start = self._chance.randrange(len(self._numbers) - rows * width)
        values = slice(start, start + rows * width)
        return (each[values].reshape(rows, width) for each in (self._numbers, self._negatives))

    async def _ask(self, engine):
        chance = self._chance
        x, expected = self._case(engine, chance.choice(ROWS))
        source = chance.choice(("pageable", "from empty", "from part of empty", "from an output"))
        if source == "from an output":
            x, expected = (await self._infer(engine, x))["y"], x
        elif source != "pageable":
            skipped = source == "from part of empty"
            given, x = x, self._harness.empty((skipped + len(x), x.shape[1]), np.float32)[skipped:]
            x[...] = given
        y = (await self._infer(engine, x))[
            "y"
        ]  # If this is cancelled, the input is dropped at once.
        if source != "pageable":
            x[...] = np.nan  # It is ours again.
        assert np.array_equal(y, expected), "a wrong answer"
        if chance.random() < 0.3:  # A view must keep the whole block.
            y, expected = y[:, 1:], expected[:, 1:]
        self._keep(y, expected)
        return source

    async def _infer(self, engine, x):
        return await self._callers.infer(engine, {"x": x}, **self._callers.urgency())

    def _keep(self, output, expected):
        with self._lock:
            self._hoard.append((output, expected))
            while sum(kept.nbytes for kept, _ in self._hoard) > HOARD:
                output, expected = self._hoard.pop(self._chance.randrange(len(self._hoard)))
                assert np.array_equal(output, expected), "an output changed after it was given"
                self.outcomes["checked in a full hoard"] += 1

    def _count(self, outcome):
        with self._lock:
            self.outcomes[outcome] += 1
