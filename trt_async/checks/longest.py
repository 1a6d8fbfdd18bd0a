"""Keeps the checks to valid inputs, for a model that is told the length of each row.

Such a model often makes its mask as long as the longest row, and so needs that row to fill the
axis. If every request has such a row, so does every batch. A trial without one might run all the
same, by an accident of broadcasting, and would then look like rows that depend on each other.
"""

import numpy as np

from trt_async.checks.probe import Probe
from trt_async.checks.samples import Arrays, may_be_lengths


def full_lengths(probe: Probe) -> dict[str, tuple[str, int]]:
    """The inputs whose largest value must be the size of an axis, each with that axis."""
    example = probe.example or {}
    axes = {
        size: (name, axis)
        for name, x in example.items()
        for axis, size in enumerate(x.shape[1:], 1)
    }
    return {
        name: axes[x.max()]
        for name, x in example.items()
        if may_be_lengths(x) and x.max() in axes and _needs_longest(probe, example, name)
    }


def _needs_longest(probe: Probe, example: Arrays, name: str) -> bool:
    """Whether the model fails when the longest row is one longer, and when it is one shorter."""
    x = example[name]
    wrong = [size for size in (int(x.max()) - 1, int(x.max()) + 1) if size > 1]
    trials = (example | {name: np.where(x == x.max(), size, x).astype(x.dtype)} for size in wrong)
    return not any(probe.runs(trials))
