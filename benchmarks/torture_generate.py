"""The torture's callers of ``generate``, on a model with constants and a cache that slides."""

import threading
from collections import Counter

import numpy as np
import onnx

CALLERS = 8
WINDOW, PRIME, LONGEST_KEYS = 6, 251, 9
FED = {"feedback": {"ids": "next"}, "positions": "at"}

#: A token follows from the window, from the sum of all that came before, and from the constants.
#: Their padding counts as ones unless it is masked.
MODEL = f"""
<ir_version: 10, opset_import: ["" : 21]>
sliding (int64[n, 1] ids, int64[n, 1] at, float[n, 1] total, float[n, p] past,
         float[n, s] keys, float[n, s] key_mask)
=> (int64[n, 1] next, float[n, 1] sum, float[n, 1] next_total, float[n, q] present)
<int64[1] one = {{1}}, int64[1] back = {{{-WINDOW}}}, int64[1] end = {{99}},
 int64 prime = {{{PRIME}}}, float unit = {{1}}> {{
    mixed = Add(ids, at)  term = Cast<to = 1>(mixed)  next_total = Add(total, term)
    all = Concat<axis = 1>(past, term)  present = Slice(all, back, end, one)
    raised = Add(keys, unit)  shown = Mul(raised, key_mask)  bias = ReduceSum(shown, one)
    recent = ReduceSum(all, one)  own = Add(recent, next_total)  sum = Add(own, bias)
    whole = Cast<to = 7>(sum)  next = Mod(whole, prime)
}}"""
OPTIONS = {
    "axes": {"p": (0, WINDOW, WINDOW), "s": (1, 4, LONGEST_KEYS)},
    "max_batch": 4,
    "lanes": 2,
    "graphs": 12,
    "state": {"total": "next_total", "past": "present"},
    "constants": ["key*"],
}


def saved_model(folder):
    onnx.save(onnx.parser.parse_model(MODEL), path := folder / "sliding.onnx")
    return path, OPTIONS


def tokens_after(token, keys, steps):
    terms, tokens = [], []
    for position in range(steps):
        terms.append(token + position)
        token = int(sum(terms[-WINDOW - 1 :]) + sum(terms) + (keys + 1).sum()) % PRIME
        tokens.append(token)
    return tokens


class GeneratingCallers:
    """They cannot see how many requests their steps make, so ``callers`` gets only a bound."""

    def __init__(self, callers, engine):
        self.engine = engine
        self.outcomes = Counter()
        self._callers, self._loop, self._chance = callers, callers.loop, callers.chance
        self._lock = threading.Lock()

    async def warm(self):
        """Until the window is full each length is a shape, and only traffic gives those graphs."""
        await self._loop.call(self.engine.warmup)
        for _ in range(20):
            await self._callers.stretch(0, self.callers(100))
            if self.engine.statistics().graphs == OPTIONS["lanes"] * OPTIONS["graphs"]:
                break

    def callers(self, turns):
        async def caller():
            for _ in left:
                outcome = await self._callers.attempt(self._generate, self.engine)
                with self._lock:
                    self.outcomes[outcome] += 1

        left = iter(range(turns))
        return [caller] * CALLERS

    async def _generate(self, engine):
        chance, seen = self._chance, 0
        keys = np.float32([chance.choices(range(9), k=chance.randint(1, LONGEST_KEYS))])
        token, steps = chance.randrange(PRIME), chance.choice((1, 5, 20, 60))
        expected, stop = tokens_after(token, keys, steps), None
        ending = chance.choice(("read to the end", "stopped", "left early"))
        if ending == "stopped":
            stop = {"next": [chance.choice(expected)]}
            del expected[expected.index(stop["next"][0]) + 1 :]
        elif ending == "left early":
            steps = 10**9
        first = {"ids": np.array([[token]]), "at": np.array([[0]])}
        sequence = engine.sequence({"keys": keys, "key_mask": np.ones_like(keys)})
        try:
            options = {**FED, "steps": steps, "stop": stop, **self._callers.urgency()}
            next_outputs = self._loop.reader(sequence.generate(first, **options))
            for token in expected:
                assert (await next_outputs())["next"].item() == token, "a wrong token"
                seen += 1
            if ending != "left early":
                assert await next_outputs() is None, "a step past the last was given out"
                assert sequence.closed == (ending == "stopped")
            return ending
        finally:
            self._callers.count_unseen(seen + 2)
            sequence.close()
