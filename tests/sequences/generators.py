"""A small decoder for each kind of state, with the tokens that it should give.

Each chooses its next token from every token and position that it remembers, modulo a prime. So one
wrong entry anywhere in its state changes all that follows.
"""

from dataclasses import dataclass, field

import numpy as np

from tests.models import save

PRIME = 251
WINDOW = 6
FED = {"feedback": {"ids": "next"}, "positions": "at"}

_WEIGHTS = {"zero": [0], "one": [1], "two": [2], "both": [1, 2], "back": [-WINDOW], "end": [999]}
_TERMS = "mixed = Add(ids, at)  squared = Mul(mixed, mixed)  terms = Cast<to = 1>(squared)"
_CHOICE = f"""whole = Cast<to = 7>(sum)  prime = Constant<value_int = {PRIME}>()
    next = Mod(whole, prime)"""
_STEP = "int64[n, t] ids, int64[n, t] at"
_OUT = "int64[n, 1] next, float[n, 1] sum"


@dataclass
class Generator:
    name: str
    text: str
    options: dict = field(default_factory=dict)
    longest: int = 0
    window: int = 0

    def save(self, folder):
        used = {k: np.array(v) for k, v in _WEIGHTS.items() if f", {k}" in self.text}
        return save(folder, self.text, f"{self.name}.onnx", 24, **used)

    def load(self, harness, folder, **options):
        axes = {"t": (1, 1, 8)} | self.options.get("axes", {})
        options = {"max_batch": 4, **self.options, "axes": axes, **options}
        return harness.load(self.save(folder), **options)

    def initial(self, seed):
        return None

    def tokens(self, prompt, steps, seed=0):
        """Those that follow a prompt."""
        ids, added = list(prompt), len(prompt)
        bias = self.bias(seed)
        for _ in range(steps):
            terms = [(token + position) ** 2 for position, token in enumerate(ids)]
            ids.append(
                (sum(terms[-self.window - added :] if self.window else terms) + bias) % PRIME
            )
            added = 1
        return ids[len(prompt) :]

    def bias(self, seed):
        return 0


class WithConstants(Generator):
    def initial(self, seed):
        keys = np.random.default_rng(seed).integers(1, 9, (1, 2, 1 + seed % 7)).astype("f")
        return {"cross.keys": keys, "cross.mask": np.ones((1, keys.shape[2]), np.int32)}

    def bias(self, seed):
        return int((self.initial(seed)["cross.keys"] + 1).sum())


def first_step(prompt, position=0):
    ids = np.array([prompt], np.int64)
    return {"ids": ids, "at": position + np.arange(len(prompt))[None]}


FIXED = Generator(
    "fixed",
    f"""m ({_STEP}, float[n, 1] total) => ({_OUT}, float[n, 1] new_total) {{ {_TERMS}
    added = ReduceSum(terms, one)  new_total = Add(total, added)  sum = Identity(new_total)
    {_CHOICE} }}""",
    {"state": {"total": "new_total"}},
)

_MASKED_SUM = """unit = Constant<value_float = 1.0>()  lowered = Sub(terms, unit)
    all = Concat<axis = 1>(past, lowered)  restored = Add(all, unit)  real = Cast<to = 1>(mask)
    kept = Mul(restored, real)"""
_GROWS = f"{_STEP}, float[n, p] past"
_MASK_AXES = {"p": (0, 8, 99), "total": (1, 9, 100)}

MASKED = Generator(
    "masked",
    f"""m ({_GROWS}, int64[n, total] mask) => ({_OUT}, float[n, q] present) {{ {_TERMS}
    {_MASKED_SUM}  present = Identity(all)  sum = ReduceSum(kept, one)  {_CHOICE} }}""",
    {"state": {"past": "present"}, "mask": "mask", "axes": _MASK_AXES},
    100,
)

UNMASKED = Generator(
    "unmasked",
    f"""m ({_GROWS}) => ({_OUT}, float[n, q] present) {{ {_TERMS}
    present = Concat<axis = 1>(past, terms)  sum = ReduceSum(present, one)  {_CHOICE} }}""",
    {"state": {"past": "present"}, "axes": {"p": (0, 8, 99)}},
    100,
)

IN_PLACE = Generator(
    "in-place",
    f"""m ({_STEP}, float[n, 1, 100, 1] cache) => ({_OUT}, float[n, 1, 100, 1] updated) {{ {_TERMS}
    wide = Unsqueeze(terms, one)  shaped = Constant<value_ints = [3]>()
    new = Unsqueeze(wide, shaped)
    first = Slice(at, zero, one, one)  start = Squeeze(first, one)
    updated = TensorScatter(cache, new, start)
    sum = ReduceSum<keepdims = 0>(updated, both)  {_CHOICE} }}""",
    {"state": {"cache": "updated"}},
    100,
)

SLIDING = Generator(
    "sliding",
    f"""m ({_GROWS}) => ({_OUT}, float[n, q] present) {{ {_TERMS}
    all = Concat<axis = 1>(past, terms)  present = Slice(all, back, end, one)
    sum = ReduceSum(all, one)  {_CHOICE} }}""",
    {"state": {"past": "present"}, "axes": {"p": (0, 2, WINDOW)}},
    window=WINDOW,
)

SLIDING_MASKED = Generator(
    "sliding-masked",
    f"""m ({_GROWS}, int64[n, total] mask) => ({_OUT}, float[n, q] present) {{ {_TERMS}
    {_MASKED_SUM}  present = Slice(all, back, end, one)
    sum = ReduceSum(kept, one)  {_CHOICE} }}""",
    MASKED.options,
    window=WINDOW,
)

#: Its constants have lengths from 1 to 7, and their padding counts as ones unless it is masked.
CROSS = WithConstants(
    "cross",
    f"""m ({_GROWS}, int64[n, total] mask, float[n, 2, s] "cross.keys", int32[n, s] "cross.mask")
    => ({_OUT}, float[n, q] present) {{ {_TERMS}  {_MASKED_SUM}  present = Identity(all)
    shown = Cast<to = 1>("cross.mask")  heads = Unsqueeze(shown, one)
    keys = Add("cross.keys", unit)  seen = Mul(keys, heads)  by_head = ReduceSum(seen, both)
    bias = Squeeze(by_head, two)  own = ReduceSum(kept, one)  sum = Add(own, bias)  {_CHOICE} }}""",
    MASKED.options | {"constants": ["cross.*"], "axes": _MASK_AXES | {"s": (1, 4, 12)}},
    100,
)

GENERATORS = [FIXED, MASKED, UNMASKED, IN_PLACE, SLIDING, SLIDING_MASKED, CROSS]
