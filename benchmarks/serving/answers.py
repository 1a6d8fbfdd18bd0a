"""Checks that each answer is the one for its own input."""

import itertools
import threading
from contextlib import contextmanager

import numpy as np

from benchmarks.serving.clients import BadAnswer, connect

#: This is a share of the largest value. In fp16, a batch and a single image round differently.
TOLERANCE = 0.03
PAUSE = 0.01  # The client beside the load waits this many seconds between requests.


def agree(answer, expected):
    """NaN agrees with nothing."""
    if answer.shape != expected.shape:
        return False
    answer, expected = (np.asarray(each, np.float32) for each in (answer, expected))
    return bool(np.abs(answer - expected).max() <= TOLERANCE * np.abs(expected).max())


def agree_on_the_best(answer, expected):
    """Each is five scores and then their classes. Rounding may reorder those that nearly tie."""
    if answer.shape != expected.shape:
        return False
    return agree(answer[:, 0], expected[:, 0]) and len({*answer[0, 1]} & {*expected[0, 1]}) >= 3


def rule_for(model):
    return agree_on_the_best if model == "py_classify" else agree


def are_distinct(answers, rule=agree):
    """If they were not, an answer that went to the wrong client could pass."""
    finite = all(np.isfinite(answer).all() for answer in answers)
    return finite and not any(rule(*pair) for pair in itertools.permutations(answers, 2))


class Checker:
    """``expected`` has the right output for each sample."""

    def __init__(self, expected, rule):
        self._expected, self._rule = expected, rule
        self.checked, self.wrong, self.errors = 0, 0, []

    @property
    def faults(self):
        wrong = [f"{self.wrong:,} of {self.checked:,} answers were wrong"] * bool(self.wrong)
        return wrong + list(dict.fromkeys(self.errors))

    def check(self, index, answer, times=1):
        self.checked += times
        if not self._rule(answer, self._expected[index]):
            self.wrong += times

    @contextmanager
    def sampling(self, endpoint):
        """Send the samples in turn on one more connection, while the block makes the load."""
        over = threading.Event()

        def sample():
            try:
                with connect(endpoint) as ask:
                    for index in itertools.cycle(range(len(self._expected))):
                        self.check(index, ask(index))
                        if over.wait(PAUSE):
                            return
            except BadAnswer as error:
                self.errors.append(str(error))
            except Exception as error:  # A client that has broken must not pass the row.
                self.errors.append(f"the checking client failed: {error!r}")

        thread = threading.Thread(target=sample, daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()
