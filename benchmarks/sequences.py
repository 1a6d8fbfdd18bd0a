"""Measures a decoder of GPT-2's size, in tokens a second: python -m benchmarks.sequences.

The model is in fp16. Its callers either take each step themselves, or read from ``generate``. The
peers are eager PyTorch and the limit, which is the fastest bare CUDA graph that holds as many rows.
As in ``benchmarks.inference``, the cases prepare side by side and are measured one at a time.
Prompts are not timed. Afterwards, PyTorch checks every token that was.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from time import perf_counter

import anyio
import numpy as np

from benchmarks import decoder, models, peers, runner, targets
from benchmarks.targets import Row
from trt_async.backends.nvidia.building import build_file
from trt_async.models.options import LoadOptions

FILES = {False: models.FOLDER / "gpt2-growing.onnx", True: models.FOLDER / "gpt2-in-place.onnx"}
BATCHES = (1, 2, 4, 8, 16, 32)
TOTALS = (128, 256)  # The lengths of a growing cache with its step, for its limit.
STEPS = 190  # With the longest prompt, these fill the 256 positions.
PROMPTS = [np.random.default_rng(n).integers(50257, size=n).tolist() for n in range(66, 2, -2)]
WANTED = ["next_token"]
#: How far a token's logit may be below the best, by rounding. A random token's is about 4 below.
TOLERANCE = 0.25

ROWS = [
    Row("In place, 1 sequence / limit", lambda f: f["in place 1"] / f["limit 1"], ">=", 0.8),
    Row("In place, 32 sequences / limit", lambda f: f["in place 32"] / f["limit 32"], ">=", 0.7),
    Row("Generating, 1 / limit", lambda f: f["in place 1, generating"] / f["limit 1"], ">=", 0.9),
    Row(
        "Generating, 32 / limit", lambda f: f["in place 32, generating"] / f["limit 32"], ">=", 0.9
    ),
    Row(
        "Generating with a growing cache, 32 / its limit",
        lambda f: f["growing 32, generating"] / f["growing limit 32"],
        ">=",
        0.7,
    ),
    Row("Growing, 1 sequence / PyTorch", lambda f: f["growing 1"] / f["pytorch 1"], ">=", 4),
    Row("Growing, 32 sequences / PyTorch", lambda f: f["growing 32"] / f["pytorch 32"], ">=", 3),
]


async def _continue(engine, prompts, in_place, generating=False):
    """Continue the prompts at once. Return the tokens a second, the mean batch and the texts."""
    texts = [list(prompt) for prompt in prompts]

    async def advance(sequence, text, positions):
        for position in positions:
            step = decoder.step(text[position], position, in_place=in_place)
            token = (await sequence.infer(step, outputs=WANTED))["next_token"].item()
            if position + 1 == len(text):
                text.append(token)

    async def generate(sequence, text, positions):
        async for outputs in sequence.generate(
            decoder.step(text[-1], positions[0], in_place=in_place),
            feedback={"input_ids": "next_token"},
            positions="position" if in_place else "position_ids",
            steps=len(positions),
            outputs=WANTED,
        ):
            text.append(outputs["next_token"].item())

    async with AsyncExitStack() as stack:
        pairs = [(await stack.enter_async_context(engine.sequence()), text) for text in texts]
        # Prompts go in token by token, because TensorRT-RTX would compile for each length.
        async with anyio.create_task_group() as tasks:
            for sequence, text in pairs:
                tasks.start_soon(advance, sequence, text, range(len(text)))
        before, started = engine.statistics().executions, perf_counter()
        async with anyio.create_task_group() as tasks:
            for sequence, text in pairs:
                positions = range(len(text) - 1, len(text) + STEPS - 1)
                tasks.start_soon(generate if generating else advance, sequence, text, positions)
        seconds, executions = perf_counter() - started, engine.statistics().executions - before
    return len(texts) * STEPS / seconds, len(texts) * STEPS / executions, texts


async def _ours(harness, name, in_place):
    options = decoder.load_options(in_place=in_place)
    engine = await harness.load(FILES[in_place], max_batch=BATCHES[-1], **options)
    await engine.warmup(decoder.step(0, 0, in_place=in_place), outputs=WANTED)
    for generating in (False, True):
        await _continue(engine, PROMPTS, in_place, generating)
    yield
    while True:
        figures, before = {}, engine.statistics()
        figures[f"{name} 1"], _, alone = await _continue(engine, PROMPTS[:1], in_place)
        figures[f"{name} 32"], batch, together = await _continue(engine, PROMPTS, in_place)
        for count in (1, 32):
            rate, _, texts = await _continue(engine, PROMPTS[:count], in_place, generating=True)
            figures[f"{name} {count}, generating"] = rate
            together += texts
        after = engine.statistics()
        replayed = (after.replays - before.replays) / (after.executions - before.executions)
        assert harness.report().verdict == "passed", harness.report()
        yield figures | {
            f"{name} 32: mean batch": batch,
            f"{name}: replayed, %": 100 * replayed,
            f"{name}: ledger MiB": harness.statistics().live_bytes / 2**20,
            "texts": alone + together,
        }


def in_place(harness, unlogged):
    return _ours(harness, "in place", in_place=True)


def growing(harness, unlogged):
    return _ours(harness, "growing", in_place=False)


async def limit(harness, unlogged):
    options = LoadOptions(max_batch=BATCHES[-1], axes=decoder.load_options(in_place=True)["axes"])
    bare = peers.BareDecoder(bytes(build_file(FILES[True], options, lambda event: None)), BATCHES)
    yield
    while True:
        seconds = {rows: bare.step_seconds(rows) for rows in BATCHES}
        figures = {f"bare graph of {rows}, us": each * 1e6 for rows, each in seconds.items()}
        yield figures | {"limit 1": 1 / min(seconds.values()), "limit 32": 32 / seconds[32]}


async def growing_limit(harness, unlogged):
    """Each step takes the bare graph of the shortest bucket that holds the longest sequence."""
    options = LoadOptions(max_batch=BATCHES[-1], axes=decoder.load_options()["axes"])
    plan = bytes(build_file(FILES[False], options, lambda event: None))
    bare, longest = peers.BareDecoder(plan, [32], TOTALS), max(map(len, PROMPTS))
    totals = [min(n for n in TOTALS if n > longest + step) for step in range(STEPS)]
    yield
    while True:
        seconds = {total: bare.step_seconds(32, total) for total in TOTALS}
        yield {"growing limit 32": 32 * STEPS / sum(seconds[total] for total in totals)}


async def pytorch(harness, unlogged):
    """Its prompts are all of the mean length, which spares it a mask."""
    model = models.gpt2(decoder.seeded_weights()).half().cuda()
    prompts = np.random.default_rng(0).integers(50257, size=(32, 35))
    for rows in (1, 32):  # Some of its attention kernels are prepared anew for each length.
        peers.eager_decoder(model, prompts[:rows], STEPS)
    yield
    while True:
        yield {f"pytorch {n}": peers.eager_decoder(model, prompts[:n], STEPS) for n in (1, 32)}


CASES = {case.__name__: case for case in (in_place, growing, limit, growing_limit, pytorch)}


def _save_models(weights):
    models.FOLDER.mkdir(exist_ok=True)
    for in_place, path in FILES.items():
        if not path.exists():
            draft = path.with_name(f"{path.stem}-draft.onnx")
            decoder.save_decoder(weights, draft, in_place=in_place, dtype=np.float16)
            draft.rename(path)


def _shortfall(model, text):
    """The most that the logit of any generated token is below the best, according to PyTorch."""
    import torch

    ids = torch.tensor(text, device=model.device)
    logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0, -STEPS:]
    return (logits.amax(1) - logits.gather(1, ids[-STEPS:, None])[:, 0]).max().item()


def main(names, loop, rounds):
    weights = decoder.seeded_weights()
    _save_models(weights)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as thread:
        twin = thread.submit(models.gpt2, weights)  # It is ready long before the cases are.
        results = runner.measure([(CASES[name], loop) for name in names], rounds, folder)
    texts = [text for each in results.figures[loop].pop("texts", []) for text in each]
    targets.show(results.figures, ROWS)
    model = twin.result().cuda()
    worst = np.max([_shortfall(model, text) for text in texts], initial=0)
    print(f"\nIn {len(texts)} texts, no token's logit is more than {worst:.3f} below the best.")
    assert worst < TOLERANCE, "the tokens are not PyTorch's"
    assert not results.problems, results.problems


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--loop", choices=runner.LOOPS, default="asyncio")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    main(arguments.cases, arguments.loop, arguments.rounds)
