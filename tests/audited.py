"""Models that pass the checks at load, and go wrong only for a value that no trial uses."""

from unittest import mock

import numpy as np

import trt_async
from tests.models import rows, save

RARE = 777

_FLAG = "hit = Equal(x, rare)  hits = Cast <to = 1> (hit)  flag = ReduceMax(hits, second)"
_COUNT = "size = Shape(x)  count = Gather(size, {})  number = Cast <to = 1> (count)"
_CONSTANTS = {"first": np.array([0]), "second": np.array([1])}

#: Each is ``y = x`` for a row alone. They are named by whose answer a rare row spoils.
ROW_FAULTS = {
    "others": "any = ReduceMax(flag, first)  leak = Sub(any, flag)",
    "itself": "sum = ReduceSum(x, first)  rest = Sub(sum, x)  leak = Mul(flag, rest)",
    "size": f"{_COUNT.format('first')}  more = Sub(number, one)  big = Mul(more, rare)"
    "  leak = Mul(flag, big)",
}


def of_rows(folder, body, output="float[n, 4]", **weights):
    text = f"m (float[n, 4] x) => ({output} y) {{ {_FLAG}  {body} }}"
    numbers = {"rare": np.float32(RARE), "one": np.float32(1)}
    return save(folder, text, "rows.onnx", **numbers, **_CONSTANTS, **weights)


def leaky(folder, fault="others"):
    return of_rows(folder, f"{ROW_FAULTS[fault]}  y = Add(x, leak)")


def rare_row(seed=0):
    x = rows(1, seed)
    x[0, 2] = RARE
    return x


def mixed(count, rare=(3,)):
    return [rare_row(n) if n in rare else rows(1, n) for n in range(count)]


TEXTS = {"axes": {"t": (1, 8, 32)}, "lengths": trt_async.LengthBuckets(1, [8, 16, 32], {"x": 0})}


def unmasked(folder, *inputs, weight=100):
    """It sums its ids, and for a text with the rare one it also adds the length that it sees.

    That counts a hundredfold, since a GPU's rounding could explain a few parts in a hundred.
    """
    given = ", ".join(["int64[n, t] x", *inputs])
    text = f"""m ({given}) => (float[n, 1] y, float[n, t] each) {{ {_FLAG}
        {_COUNT.format("second")}  each = Cast <to = 1> (x)  sum = ReduceSum(each, second)
        big = Mul(number, weight)  leak = Mul(flag, big)  y = Add(sum, leak) }}"""
    numbers = {"rare": np.array(RARE), "weight": np.float32(weight)}
    return save(folder, text, "texts.onnx", **numbers, **_CONSTANTS)


def text(length, rare_at=None):
    x = np.arange(10, 10 + length)[None]
    if rare_at is not None:
        x[0, rare_at] = RARE
    return x


def answer_to(x, weight=100):
    return [[x.sum() + weight * x.shape[1] * (x == RARE).any()]]


async def together(engine, inputs, **options):
    """Submit them at once, so that they share as few batches as they can."""
    with one_turn():
        async with engine.map([{"x": x} for x in inputs], **options) as results:
            return [outputs async for outputs in results]


def one_turn():
    """On a busy machine, a map would otherwise submit some requests before it has read the rest."""
    return mock.patch("trt_async.runtime.map._TURN", 3600)
