"""A small model for each kind of state, with the answers that it should give.

Inputs are small whole numbers, so the answers are exact on any backend. Each answer depends on all
of a sequence's steps and on their order.
"""

from dataclasses import dataclass, field

import numpy as np

from tests.models import save

WEIGHTS = {"zero": [0], "one": [1], "two": [2], "both": [1, 2], "first": 1}


@dataclass
class Kind:
    name: str
    text: str
    options: dict
    longest: int = 0
    weights: dict = field(default_factory=dict)

    def save(self, folder, text=None):
        text = text or self.text
        weights = {k: np.array(v) for k, v in WEIGHTS.items() if f", {k})" in text}
        return save(folder, text, f"{self.name}.onnx", 24, **weights, **self.weights)

    def load(self, harness, folder, text=None, **options):
        return harness.load(self.save(folder, text), **{"max_batch": 4, **self.options, **options})

    def step(self, x, before):
        """For the positions ``x``, which come after ``before`` others."""
        return {"x": x[None]}

    def answer(self, xs):
        """The sum of the running sums, after all these positions."""
        return np.cumsum(xs, 0).sum(0)[None]


class InPlace(Kind):
    def step(self, x, before):
        return {"x": x[None], "at": np.array([before])}

    def answer(self, xs):
        return (xs * np.arange(len(xs))[:, None] + xs).sum(0)[None]


class Fixed(Kind):
    def step(self, x, before):
        return {"x": x}


#: It keeps the running sum and the answer. The batch is the second axis of both.
FIXED = Fixed(
    "fixed",
    """m (float[n, 4] x, float[1, n, 4] in_sum, float[1, n, 4] in_all)
    => (float[n, 4] y, float[1, n, 4] out_sum, float[1, n, 4] out_all) {
        out_sum = Add(in_sum, x)  out_all = Add(in_all, out_sum)  y = Squeeze(out_all, zero) }""",
    {"state": {"in_*": "out_*"}},
)

#: Padding counts as ones unless it is masked.
MASKED = Kind(
    "masked",
    """m (float[n, t, 4] x, float[n, p, 4] past, int64[n, total] mask)
    => (float[n, 4] y, float[n, q, 4] present) {
        unit = Constant<value_float = 1.0>()  shifted = Sub(x, unit)
        present = Concat<axis = 1>(past, shifted)  restored = Add(present, unit)
        real = Cast<to = 1>(mask)  wide = Unsqueeze(real, two)  kept = Mul(restored, wide)
        sums = CumSum(kept, first)  y = ReduceSum<keepdims = 0>(sums, one) }""",
    {
        "state": {"past": "present"},
        "mask": "mask",
        "axes": {"t": (1, 1, 80), "p": (0, 8, 99), "total": (1, 9, 100)},
    },
    100,
)

#: Time is its first axis, and the batch its second.
UNMASKED = Kind(
    "unmasked",
    """m (float[n, t, 4] x, float[p, n, 4] past) => (float[n, 4] y, float[q, n, 4] present) {
        new = Transpose<perm = [1, 0, 2]>(x)  present = Concat<axis = 0>(past, new)
        turned = Transpose<perm = [1, 0, 2]>(present)
        sums = CumSum(turned, first)  y = ReduceSum<keepdims = 0>(sums, one) }""",
    {"state": {"past": "present"}, "axes": {"t": (1, 1, 80), "p": (0, 8, 99)}},
    100,
)

#: It reads the whole cache, so it sees whatever a slot was not cleared of.
IN_PLACE = InPlace(
    "in-place",
    """m (float[n, t, 4] x, int64[n] at, float[n, 1, 100, 4] cache)
    => (float[n, 4] y, float[n, 1, 100, 4] updated) {
        new = Unsqueeze(x, one)  updated = TensorScatter(cache, new, at)
        weighted = Mul(updated, ramp)  y = ReduceSum<keepdims = 0>(weighted, both) }""",
    {"state": {"cache": "updated"}, "axes": {"t": (1, 1, 80)}},
    100,
    {"ramp": np.arange(1, 101, dtype="f").reshape(100, 1)},
)

KINDS = [FIXED, MASKED, UNMASKED, IN_PLACE]


def positions(count, seed=0):
    return np.random.default_rng(seed).integers(1, 10, (count, 4)).astype("f")


class Checked:
    """A sequence, each of whose answers is compared with the right one."""

    def __init__(self, kind, sequence, seed=0):
        self.kind, self.sequence, self.done = kind, sequence, 0
        self.xs = positions(200, seed)

    def inputs(self, count=1):
        return self.kind.step(self.xs[self.done :][:count], self.done)

    def took(self, outputs, count=1):
        self.done += count
        np.testing.assert_array_equal(outputs["y"], self.kind.answer(self.xs[: self.done]))

    async def step(self, count=1, **options):
        self.took(await self.sequence.infer(self.inputs(count), **options), count)
