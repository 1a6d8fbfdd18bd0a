"""Keeps the checks to valid inputs, for a model that is told the length of each row.

Such a model often makes its mask as long as the longest row, and so needs that row to fill the
axis. If every request has such a row, so does every batch. A trial without one might run all the
same, by an accident of broadcasting, and would then look like rows that depend on each other.
"""

import numpy as np

from trt_async.errors import InferenceError
from trt_async.execution.checks.probing import Probe
from trt_async.execution.checks.samples import Arrays


def keeping_longest(probe: Probe) -> Probe:
    """The same model, but it refuses each trial that lacks a row of the full length."""
    example = probe.example
    if example is None:
        return probe
    sizes = {size for x in example.values() for size in x.shape[1:]}
    full = {
        name: int(x.max())
        for name, x in example.items()
        if x.dtype.kind == "i" and x.shape[:1] == (x.size,) and x.size and x.max() in sizes
        if _needs_longest(probe, example, name)
    }
    if not full:
        return probe

    def run(inputs: Arrays) -> Arrays:
        if any(inputs[name].max() != size for name, size in full.items()):
            raise InferenceError("no row has the full length")
        return probe.run(inputs)

    example = example | {name: example[name].copy() for name in full}
    for name, size in full.items():
        example[name][0] = size  # Some trials have only the first row.
    return Probe(probe.signature, probe.epsilon, run, probe.output_shapes, example)


def _needs_longest(probe: Probe, example: Arrays, name: str) -> bool:
    """Whether the model fails when the longest row is one longer, and when it is one shorter."""
    x = example[name]
    wrong = [size for size in (int(x.max()) - 1, int(x.max()) + 1) if size > 1]
    trials = (example | {name: np.where(x == x.max(), size, x).astype(x.dtype)} for size in wrong)
    return not any(probe.runs(trials))
