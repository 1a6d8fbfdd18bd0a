"""What the torture's callers ask for, and their own record of how each request ended."""

import contextlib
import random
import threading
from collections import Counter

import numpy as np
import onnx

import trt_async
from trt_async.events import SLOT_ORIGIN
from trt_async.models.sample import perceptron

ROWS = (1, 1, 1, 2, 3, 5, 8) * 9 + (33, 40)  # The last two are split, or else get no graph.
SPLIT_ROWS = (49, 64, 100, 257)  # These are more than the model itself can take.
PRIORITIES = (-1, 0, 0, 0, 1, 7)
TIMEOUTS = (0, 0.0002, 0.001, 0.005)
CALLERS = 64

#: The second model of a chain, which takes the perceptron's output.
NEGATE = """
<ir_version: 10, opset_import: ["" : 21]>
negate (float[rows, 16] y) => (float[rows, 16] z) { z = Neg(y) }"""

#: What the log calls the end of a request that raised each of these.
ENDS = {
    trt_async.OutOfMemory: "failed",
    trt_async.Expired: "expired",
    trt_async.Overloaded: "refused",
    trt_async.Closed: "refused",
    trt_async.InvalidInput: "refused",
    trt_async.InvalidType: "refused",
}


def save_negate(path):
    onnx.save(onnx.parser.parse_model(NEGATE), path)


def check(output, expected, on_device):
    assert isinstance(output, trt_async.DeviceArray if on_device else np.ndarray)
    answer = output.numpy() if on_device else output
    assert answer.shape == expected.shape
    assert np.abs(answer - expected).max() < 0.02, "a wrong answer"


class Callers:
    def __init__(self, loop):
        self.loop = loop
        self.chance = random.Random(0)
        self.refusing = False
        self.engines = []  # The perceptron with batching, and then without.
        self.negate = None
        self.outcomes = Counter()  # A turn has one outcome, though a chain makes two requests.
        self.ends = Counter()  # These count requests, by the log's names.
        self.sent = self.displaced = 0
        self._unseen = (
            0  # Requests that may have been sent, by ``generate`` or a map that was left.
        )
        self._lock = threading.Lock()
        numbers = np.random.default_rng(0)

        def cases(sizes):
            inputs = [numbers.normal(size=(rows, 256)).astype("f") for rows in sizes]
            return [(x, perceptron(x)) for x in inputs]

        self._cases, self._split_cases = cases(ROWS * 16), cases(SPLIT_ROWS * 4)

    def allow(self, request):
        # Most sequences use a slot that another has left, so few of them meet the allocator.
        share = 0.25 if request.reason == SLOT_ORIGIN else 0.05
        return not self.refusing or self.chance.random() > share

    async def infer(self, engine, inputs, **options):
        """Make one request or step, and count how it ends. Iterators go round this."""
        with self._lock:
            self.sent = number = self.sent + 1
        end = "cancelled"
        try:
            outputs = await self.loop.call(engine.infer, inputs, **options)
            end = "answered"
            return outputs
        except trt_async.Error as error:
            end = ENDS.get(type(error), "failed")
            if isinstance(error, trt_async.Expired):
                assert options.get("timeout") is not None, "a request with no timeout expired"
            # A refusal on arrival does not wait. So on an event loop, a request that is refused
            # after another has been sent had a place in the queue, and lost it.
            waited = self.sent > number and not self.loop.concurrent
            if isinstance(error, trt_async.Overloaded) and waited:
                assert options["priority"] > min(PRIORITIES), "the most urgent was displaced"
                self.displaced += isinstance(engine, trt_async.Engine)  # Steps are not counted.
            raise
        finally:
            with self._lock:
                self.ends[end] += 1

    def count(self, end):
        """For a request that was sent by ``map``."""
        with self._lock:
            self.sent += 1
            self.ends[end] += 1

    def count_unseen(self, requests):
        with self._lock:
            self._unseen += requests

    async def stretch(self, turns, others, meanwhile=None):
        """Most turns go to the first engine, which batches. The other callers run alongside."""

        async def caller():
            for turn in left:
                if meanwhile and turn == turns // 4:
                    await meanwhile()
                outcome = await self._turn(self.engines[turn % 16 == 0])
                with self._lock:
                    self.outcomes[outcome] += 1

        left, self.refusing = iter(range(turns)), True
        await self.loop.together([caller] * CALLERS + others)
        self.refusing = False

    def compare_with(self, logged):
        """A request that was cancelled just as it ended in another way may be logged as that.

        Call this when nothing is queued or running. The totals are exact unless a map has been
        left, or a sequence has generated, since the last call.
        """
        seen = self.ends
        abandoned = min(max(logged.total - self.sent, 0), self._unseen)
        seen["cancelled"] += abandoned
        self.sent, self._unseen = self.sent + abandoned, 0
        problem = f"the callers saw {dict(seen)}, but the log has {logged}"
        assert logged.total == seen.total() == self.sent, problem
        # With equal totals, any excess here is made up of requests that the callers cancelled.
        for end in ("answered", "failed", "expired", "refused"):
            assert getattr(logged, end) >= seen[end], problem

    async def _turn(self, engine):
        if self.chance.random() < 0.02:
            return await self.attempt(self._invalid, engine)
        return await self.attempt(
            self._chain if self.chance.random() < 0.05 else self._single, engine
        )

    async def attempt(self, ask, engine):
        """Perhaps cancel ``ask(engine)``, and return its outcome or the reason that it has none."""
        chance, cancellers = self.chance, self.loop.cancellers
        try:
            if cancellers and chance.random() < (0.3 if ask == self._chain else 0.08):
                # The longer waits let a split request or a chain get part of the way.
                seconds = chance.random() * chance.choice((0.001, 0.001, 0.02))
                return await chance.choice(cancellers)(ask(engine), seconds)
            return await ask(engine)
        except trt_async.OutOfMemory:
            return "refused memory"
        except trt_async.Expired:
            return "expired"
        except trt_async.Overloaded:
            await self.loop.sleep(0.005)  # Or this caller would use up the turns on refusals.
            return "overloaded"
        except trt_async.Closed:  # It was sent just after the engine was replaced.
            assert engine not in self.engines
            return "closed"

    def case(self, engine):
        split = engine is self.engines[0] and self.chance.random() < 0.03
        return self.chance.choice(self._split_cases if split else self._cases)

    def urgency(self):
        timeout = self.chance.choice(TIMEOUTS) if self.chance.random() < 0.06 else None
        return {"priority": self.chance.choice(PRIORITIES), "timeout": timeout}

    async def _invalid(self, engine):
        x, _ = self.case(engine)
        inputs = self.chance.choice([{"x": x[:, :9]}, {"x": x > 0}, {"z": x}])
        with contextlib.suppress(trt_async.InvalidInput, trt_async.InvalidType):
            await self.infer(engine, inputs)
            raise AssertionError("an invalid input was accepted")
        return "invalid"

    async def _single(self, engine):
        x, expected = self.case(engine)
        split = len(x) in SPLIT_ROWS
        on_device = self.chance.random() < (0.5 if split else 0.02)
        outputs = await self.infer(engine, {"x": x}, device_outputs=on_device, **self.urgency())
        check(outputs["y"], expected, on_device)
        return ("split on the device" if on_device else "split") if split else "right"

    async def _chain(self, engine):
        x, expected = self.case(engine)
        middle = await self.infer(engine, {"x": x}, device_outputs=True, **self.urgency())
        dice = self.chance.random()
        if dice < 0.1:
            return "chain dropped"  # Nothing ever reads this output, and it must still be freed.
        on_device = self.chance.random() < 0.3
        try:
            last = await self.infer(self.negate, middle, device_outputs=on_device, **self.urgency())
        finally:
            # However the second request ended, it must have left its input as it was. The other
            # chains let go of the input at once, while cancelled work may still be reading it.
            if dice < 0.5:
                check(middle["y"], expected, True)
            del middle
        check(last["z"], -expected, on_device)
        return "chained"
