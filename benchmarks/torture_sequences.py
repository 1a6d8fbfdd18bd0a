"""The torture's sequences. Their inputs are small whole numbers, so every answer is exact."""

import contextlib
import gc
import threading
from collections import Counter

import numpy as np
import onnx

import trt_async

CALLERS = 32
LONGEST = 96  # Positions. A growing state this long has two length buckets.
PROMPT = 20  # A step has this many positions, or else one.

# Both models give the sum of a sequence's positions, with the first counted twice, the second three
# times, and so on. So an answer depends on every step and on their order. One of those counts comes
# from a total of fixed shape, which shows a step that ran twice even if it wrote to the same place.

#: It reads the whole cache, so it sees whatever a slot was not cleared of.
IN_PLACE = f"""
<ir_version: 10, opset_import: ["" : 24]>
in_place (float[n, t, 4] x, int64[n] at, float[n, 4] total, float[n, 1, {LONGEST}, 4] past)
=> (float[n, 4] y, float[n, 4] next_total, float[n, 1, {LONGEST}, 4] present)
<int64[1] one = {{1}}, int64[2] both = {{1, 2}},
 float[{LONGEST}, 1] ranks = {{{", ".join(map(str, range(1, LONGEST + 1)))}}}> {{
    added = ReduceSum<keepdims = 0>(x, one)  next_total = Add(total, added)
    new = Unsqueeze(x, one)  present = TensorScatter(past, new, at)
    weighted = Mul(present, ranks)  sum = ReduceSum<keepdims = 0>(weighted, both)
    y = Add(sum, next_total)
}}"""

#: It stores each position less one, so padding counts as ones unless it is masked.
GROWING = """
<ir_version: 10, opset_import: ["" : 21]>
growing (float[n, t, 4] x, float[n, 4] total, float[n, p, 4] past, int64[n, q] mask)
=> (float[n, 4] y, float[n, 4] next_total, float[n, q, 4] present)
<int64[1] one = {1}, int64[1] two = {2}, int64 time = {1}, float unit = {1}> {
    added = ReduceSum<keepdims = 0>(x, one)  next_total = Add(total, added)
    stored = Sub(x, unit)  present = Concat<axis = 1>(past, stored)  restored = Add(present, unit)
    flags = Cast<to = 1>(mask)  real = Unsqueeze(flags, two)  ranks = CumSum(real, time)
    kept = Mul(restored, real)  weighted = Mul(kept, ranks)
    sum = ReduceSum<keepdims = 0>(weighted, one)  y = Add(sum, next_total)
}"""

# The callers are enough to fill the queue, and to reach the limit on sequences, now and then.
COMMON = {"max_batch": 4, "lanes": 2, "max_queue": 8, "max_sequences": 15}
COMMON["state"] = {"total": "next_total", "past": "present"}
STEP = {"t": (1, 1, PROMPT)}
PAST = {"p": (0, 8, LONGEST - 1), "q": (1, 9, LONGEST)}
MODELS = {
    "in_place": (IN_PLACE, {"axes": STEP, **COMMON}),
    "growing": (GROWING, {"axes": STEP | PAST, "mask": "mask", **COMMON}),
}


def saved_models(folder):
    """Each model's file, and the options to load it with."""
    for name, (text, options) in MODELS.items():
        onnx.save(onnx.parser.parse_model(text), path := folder / f"{name}.onnx")
        yield path, options


def step_inputs(engine, x, position):
    return {"x": x[None]} | ({"at": np.array([position])} if "at" in engine.inputs else {})


def state_after(engine, xs):
    """The state that these positions would have left."""
    if "at" in engine.inputs:
        past = np.pad(xs, ((0, LONGEST - len(xs)), (0, 0)))[None, None]
    else:
        past = xs[None] - 1
    return {"total": xs.sum(0)[None], "past": past}


class Tracked:
    """A sequence, and its caller's own record of the steps that have taken effect."""

    def __init__(self, engine, xs):
        self.engine, self.xs, self.steps = engine, xs, 0
        self.sequence = engine.sequence(state_after(engine, xs) if len(xs) else None)
        self.doubt = None  # How a step ended since the last answer, if that may have ended it.

    def took(self, x, outputs):
        self.xs, self.steps, self.doubt = np.concatenate([self.xs, x]), self.steps + 1, None
        expected = np.arange(2, len(self.xs) + 2) @ self.xs
        assert outputs["y"].tolist() == [expected.tolist()], "a step had a wrong answer"
        assert self.sequence.length == len(self.xs)


class SequenceCallers:
    """Their steps go through ``callers``, which counts them with the other requests."""

    def __init__(self, callers):
        self.engines = []
        self.outcomes = Counter()
        self._callers, self._loop, self._chance = callers, callers.loop, callers.chance
        self._lock = threading.Lock()
        self._numbers = np.random.default_rng(0).integers(1, 10, (4096, 4)).astype("f")

    async def warm(self):
        for engine in self.engines:
            steps = [step_inputs(engine, self._positions(count), 0) for count in (1, PROMPT)]
            await self._loop.call(engine.warmup, *steps)

    def callers(self, turns):
        """They share the turns. Each has one sequence at a time, and ends it before it returns."""

        async def caller():
            for _ in left:
                await self._one_sequence(left)

        left = iter(range(turns))
        return [caller] * CALLERS

    def check_all_ended(self, harness):
        """Call this after a collection, when there are no callers."""
        assert not any(engine.statistics().sequences for engine in self.engines)
        notes = harness.report().runs[0].gates["ledger"].notes
        assert not any("slots" in note for note in notes), notes

    async def _one_sequence(self, left):
        chance = self._chance
        start = self._positions(chance.randrange(1, LONGEST) if chance.random() < 0.2 else 0)
        try:
            tracked = Tracked(chance.choice(self.engines), start)
        except trt_async.Overloaded:
            self._count("too many sequences")
            gc.collect(1)  # Some of them may be garbage.
            await self._loop.sleep(0.01)
            return
        for _ in zip(range(chance.choice((0, 3, 10, 10, 30))), left, strict=False):
            self._count(outcome := await self._turn(tracked))
            assert tracked.sequence.steps == tracked.steps
            if outcome.startswith("ended"):
                await self._refused(tracked, 1, trt_async.Closed)
                return
        self._count(ending := chance.choice(("closed", "closed", "dropped", "left in a cycle")))
        if ending == "closed":
            tracked.sequence.close()
            if chance.random() < 0.1:
                await self._refused(tracked, 1, trt_async.Closed)
        elif ending == "left in a cycle":  # The collector ends it, on any thread and at any time.
            cycle = [tracked]
            cycle.append(cycle)

    async def _turn(self, tracked):
        chance, cancellers = self._chance, self._loop.cancellers
        try:
            if not cancellers or chance.random() > 0.1:
                return await self._step(tracked)
            seconds = chance.random() * chance.choice((0.001, 0.005, 0.02))
            steps = tracked.steps
            outcome = await chance.choice(cancellers)(self._step(tracked), seconds)
            if tracked.steps == steps and outcome != "too long":
                tracked.doubt = "a cancellation"
            return outcome
        except trt_async.OutOfMemory:
            tracked.doubt = tracked.doubt or "refused memory"
            return "refused memory"
        except trt_async.Expired:
            return "expired"
        except trt_async.Overloaded:
            await self._loop.sleep(0.005)
            return "overloaded"
        except trt_async.Closed:
            assert tracked.doubt, "a sequence ended for no reason"
            return f"ended by {tracked.doubt}"

    async def _step(self, tracked):
        count = PROMPT if self._chance.random() < (0.15 if len(tracked.xs) else 0.7) else 1
        if len(tracked.xs) + count > LONGEST:
            await self._refused(tracked, count, trt_async.InvalidInput)
            return "too long"
        x, doubt = self._positions(count), tracked.doubt
        tracked.took(x, await self._infer(tracked, x, **self._callers.urgency()))
        return f"right after {doubt}" if doubt else "right"

    async def _refused(self, tracked, count, error):
        with contextlib.suppress(error):
            await self._infer(tracked, self._positions(count))
            raise AssertionError(f"a step was answered, which should have raised {error.__name__}")

    async def _infer(self, tracked, x, **options):
        inputs = step_inputs(tracked.engine, x, len(tracked.xs))
        return await self._callers.infer(tracked.sequence, inputs, **options)

    def _positions(self, count):
        return self._numbers[self._chance.randrange(len(self._numbers) - count) :][:count]

    def _count(self, outcome):
        with self._lock:
            self.outcomes[outcome] += 1
