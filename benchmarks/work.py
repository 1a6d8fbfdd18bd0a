"""Requests together with their right answers."""

import numpy as np


class Work:
    """``answers`` has the right output ``y`` of each request.

    No value may be off by more than ``tolerance`` times the largest value of its answer.
    """

    def __init__(self, requests, answers, tolerance=0.02):
        self.requests, self._tolerance = requests, tolerance
        self.answers = [np.asarray(answer, np.float32) for answer in answers]
        self._indices = {id(inputs): index for index, inputs in enumerate(requests)}
        assert len(self._indices) == len(self.answers)

    def check(self, inputs, outputs):
        """``inputs`` is one of the requests itself, and not a copy."""
        index = self._indices[id(inputs)]
        right, found = self.answers[index], np.asarray(outputs["y"], np.float32)
        assert found.shape == right.shape, f"request {index} got {found.shape}, not {right.shape}"
        error = np.abs(found - right).max() / np.abs(right).max()
        assert error <= self._tolerance, f"request {index} got an answer that is off by {error:.2g}"

    def pinned(self, harness):
        """The same work, with its inputs in arrays from ``harness.empty``."""

        def pin(x):
            copy = harness.empty(x.shape, x.dtype)
            copy[...] = x
            return copy

        requests = [{name: pin(x) for name, x in inputs.items()} for inputs in self.requests]
        return Work(requests, self.answers, self._tolerance)
