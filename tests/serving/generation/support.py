"""A decoder of whole numbers, each of whose tokens depends on its past, position and constant."""

import numpy as np

from tests.serving.repository.support import parameters, write
from trt_async.serving.interface import Inference

DECODER = """m (int64[n, t] ids, int64[n, t] at, int64[n, 1] bias, float[n, p] past,
    int64[n, total] mask) => (int64[n, 1] next, int64[n, 1] place, float[n, q] present)
    <int64[1] one = {1}, int64 prime = {97}> {
    new = Cast <to = 1> (ids)  present = Concat <axis = 1> (past, new)
    real = Cast <to = 1> (mask)  kept = Mul(present, real)
    sum = ReduceSum(kept, one)  whole = Cast <to = 7> (sum)
    place = ReduceMax(at, one)  placed = Add(whole, place)  biased = Add(placed, bias)
    next = Mod(biased, prime) }"""
LONGEST = 40
STEPPED = {
    "state": "past:present",
    "mask": "mask",
    "constants": "bi*",
    "axes": f"t:1,1,8,p:0,8,{LONGEST - 1},total:1,9,{LONGEST}",
    "warmup": "false",
}
GENERATING = {**STEPPED, "feedback": "ids:next", "positions": "at", "steps": "12"}

#: It counts its steps for as long as it is read, and each answer is 64 KiB.
COUNTER = """m (float[n, 1] x, float[n, 1] before) => (float[n, 16384] y, float[n, 1] after)
    <int64[2] wide = {1, 16384}> { after = Add(before, x)  y = Expand(after, wide) }"""
ENDLESS = {"state": "before:after", "steps": "1000000000", "max-sequences": "2", "warmup": "false"}

ENSEMBLE = """platform: "ensemble" max_batch_size: 4
input [{ name: "ids" data_type: TYPE_INT64 dims: -1 },
       { name: "at" data_type: TYPE_INT64 dims: -1 },
       { name: "seed" data_type: TYPE_INT64 dims: 1 }]
output { name: "next" data_type: TYPE_INT64 dims: 1 }
ensemble_scheduling { step [
    { model_name: "encoder" model_version: -1
      input_map { key: "x" value: "seed" } output_map { key: "y" value: "bias" } },
    { model_name: "m" model_version: -1 output_map { key: "next" value: "next" }
      input_map [{ key: "ids" value: "ids" }, { key: "at" value: "at" },
                 { key: "bias" value: "bias" }] } ] }"""


def repository(root, given=GENERATING, graph=DECODER, config="", **changes):
    texts = {key: text for key, text in (given | changes).items() if text is not None}
    return write(root, f"max_batch_size: 4 {config} {parameters(texts)}", graph)


def with_ensemble(root, config=ENSEMBLE):
    encoder = "m (int64[n, 1] x) => (int64[n, 1] y) { y = Add(x, x) }"
    (repository(root, {}, encoder).path / "m").rename(root / "encoder")
    (root / "both" / "1").mkdir(parents=True)
    (root / "both" / "config.pbtxt").write_text(config)
    return repository(root)


def tokens(prompt, bias, steps=12, stop=()):
    """What the decoder should give."""
    past = [*prompt]
    for _ in range(steps):
        past.append((sum(past) + len(past) - 1 + bias) % 97)
        if past[-1] in stop:
            break
    return past[len(prompt) :]


def inputs(prompt, bias):
    given = {"ids": prompt, "at": range(len(prompt)), "bias": [bias]}
    return {name: np.array([values], np.int64) for name, values in given.items()}


def flat(prompt, bias):
    """The same, as the generate routes take them."""
    return {name: x[0].tolist() for name, x in inputs(prompt, bias).items()}


async def generated(served, given, into=None, model="m", **fields):
    """Each response's tokens. Those before an error are left in ``into``."""
    into = [] if into is None else into

    async def respond(answer):
        into.append(answer.outputs["next"].item())

    last = await served.infer(Inference(model, 0, given, respond=respond, **fields))
    assert last.is_only_the_end
    return into


def open_sequences(version):
    return version.engines[0].statistics().sequences
