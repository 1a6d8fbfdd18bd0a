"""A small model for each kind of state, and callers that run sequences through it.

Every input is chosen in advance, so a near tie between two tokens cannot change what follows.
``python -m tests.gpu.stateful KIND PATH`` runs a few sequences without PyTorch, for the sanitizer.
"""

import sys
import warnings

import anyio
import numpy as np
from cuda.bindings import driver as cu

import trt_async
from benchmarks import decoder, models
from tests.support import gather
from trt_async.backends.nvidia.driver import check
from trt_async.backends.nvidia.pool import Pool
from trt_async.owners.scope import current_scope

#: On the relative error of one step. It allows for fp16 and TF32, but not for a lost step.
TOLERANCE = 0.02


class Recurrent:
    """An LSTM of two layers. Its states are ``[layers, batch, hidden]``, so batch is not first."""

    output = "y"

    def __init__(self):
        self.options = {"state": {"h": "next_h", "c": "next_c"}}

    def _twin(self):
        import torch

        torch.manual_seed(0)
        lstm = torch.nn.LSTM(24, 40, num_layers=2).requires_grad_(False)
        for weights in lstm.parameters():
            weights *= 2  # With larger weights, the state counts for more.
        return lstm.eval()

    def save(self, path):
        import torch

        class Step(torch.nn.Module):
            """The cells are written out, because ONNX's LSTM would become a loop in TensorRT."""

            def forward(self, x, h, c):
                hs, cs = [], []
                for layer, (w_x, w_h, b_x, b_h) in enumerate(self.lstm.all_weights):
                    gates = x @ w_x.T + b_x + h[layer] @ w_h.T + b_h
                    enter, keep, new, leave = gates.split(40, dim=1)
                    cs.append(keep.sigmoid() * c[layer] + enter.sigmoid() * new.tanh())
                    hs.append(x := leave.sigmoid() * cs[-1].tanh())
                return x, torch.stack(hs), torch.stack(cs)

        step = Step()
        step.lstm = self._twin()
        inputs, outputs = ["x", "h", "c"], ["y", "next_h", "next_c"]
        axes = {name: {0 if name in ("x", "y") else 1: "batch"} for name in inputs + outputs}
        example = (torch.zeros(3, 24), torch.zeros(2, 3, 40), torch.zeros(2, 3, 40))
        names = {"input_names": inputs, "output_names": outputs, "dynamic_axes": axes}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(step, example, path, dynamo=False, **names)

    def steps(self, random, count):
        return [{"x": x} for x in random.standard_normal((count, 1, 24), np.float32)]

    def by_pytorch(self, scripts):
        import torch

        lstm = self._twin()
        inputs = (np.concatenate([step["x"] for step in steps]) for steps in scripts)
        return [lstm(torch.from_numpy(x))[0].numpy() for x in inputs]


class Decoder:
    """GPT-2 with two layers. Some sequences begin with a prompt of several tokens."""

    output = "logits"

    def __init__(self, in_place, dtype):
        self._form = {"in_place": in_place}
        self._dtype = dtype
        self.options = decoder.load_options(prompt=5, positions=96, **self._form)

    def _weights(self):
        return decoder.seeded_weights(layers=2, width=128, vocabulary=500, positions=128)

    def save(self, path):
        decoder.save_decoder(self._weights(), path, dtype=self._dtype, positions=96, **self._form)

    def steps(self, random, count):
        prompt = random.choice([1, 5])  # TensorRT-RTX compiles for each length, so there are few.
        ids = random.integers(500, size=prompt + count - 1)
        later = (decoder.step(ids[at], at, **self._form) for at in range(prompt, len(ids)))
        return [decoder.step(ids[:prompt], 0, **self._form), *later]

    def by_pytorch(self, scripts):
        import torch

        model, answers = models.gpt2(self._weights()), []
        for steps in scripts:
            ids = torch.from_numpy(np.concatenate([step["input_ids"] for step in steps], axis=1))
            answers.append(model(input_ids=ids).logits[0, -len(steps) :].numpy())
        return answers


KINDS = {
    "fixed": Recurrent(),
    "in-place": Decoder(in_place=True, dtype=np.float16),
    "growing": Decoder(in_place=False, dtype=np.float32),
}


async def run(engine, steps, output, pauses=None):
    """One sequence's outputs, with a row for each step. ``pauses`` are seconds before each step."""
    rows = []
    async with engine.sequence() as sequence:
        for number, step in enumerate(steps):
            if pauses is not None and pauses[number]:
                await anyio.sleep(pauses[number])
            rows.append((await sequence.infer(step))[output])
    return np.concatenate(rows)


async def run_together(engine, scripts, output, random):
    """Half start at once. The others start as those end, and so take over their used slots."""
    places = anyio.Semaphore(len(scripts) // 2)

    async def caller(steps):
        pauses = random.uniform(0, 0.003, len(steps)) * (random.random(len(steps)) < 0.1)
        async with places:
            return await run(engine, steps, output, pauses)

    results = await gather(*map(caller, scripts))
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def assert_close(results, expected):
    for number, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        ours, theirs = np.asarray(ours, "d"), np.asarray(theirs, "d")
        assert ours.shape == theirs.shape
        errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
        assert errors.max() < TOLERANCE, f"sequence {number}, by step: {errors.round(3)}"


async def main(kind, path):
    random = np.random.default_rng(0)
    scripts = [kind.steps(random, count) for count in (3, 66, 5, 2, 8, 4)]
    async with trt_async.open_harness() as harness:
        engine = await harness.load(path, max_batch=2, lanes=2, **kind.options)
        together = await run_together(engine, scripts, kind.output, random)
        assert_close(together, [await run(engine, steps, kind.output) for steps in scripts])
        assert engine.statistics().replays
    print(harness.report().verdict)


def weights_outside_the_pool(pool, size, alignment, stream, allocate=Pool.allocate):
    """As it makes a context, TensorRT may read its weights on a stream that it has just made.
    compute-sanitizer takes no earlier wait of the host's to come before such a stream, not even one
    for the whole device. So here the weights, and they alone, are not allocated in stream order."""
    if (scope := current_scope()).phase != "load" or stream == scope.stream:
        return allocate(pool, size, alignment, stream)
    address = int(check(cu.cuMemAlloc(size)))
    pool._blocks[address] = (address, stream)
    return address


if __name__ == "__main__":
    Pool.allocate = weights_outside_the_pool
    anyio.run(main, KINDS[sys.argv[1]], sys.argv[2])
