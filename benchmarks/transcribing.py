"""Measures Whisper-tiny with random weights, in tokens a second: python -m benchmarks.transcribing.

The model is in fp16, and the time runs from spectrograms on the host to tokens on the host. Each of
our 32 recordings starts when the one before has its first token, so no two are at the same
position, and each caller reads every token as it comes. The peer is transformers' ``generate``,
which is given all 32 as one batch. Afterwards, PyTorch checks every token in fp32.

``--dry-run`` runs a far smaller model with no GPU. It tests this script, and its figures mean
nothing.
"""

import argparse
import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import anyio
import numpy as np

from benchmarks import runner, targets
from benchmarks.targets import Row, ratio

PROMPT = [50258, 50259, 50359, 50363]  # It asks for an English transcript with no timestamps.
END, VOCABULARY = 50257, 51865
POSITIONS = 128
#: How far a token's logit may be below the best, by rounding. A random token's is about 4 below.
TOLERANCE = 0.25

ROWS = [Row("Staggered recordings / transformers' batch", ratio("ours", "transformers"), ">=", 3)]


@dataclass(frozen=True)
class Size:
    recordings: int
    tokens: int
    layers: int
    heads: int
    frames: int
    on_gpu: bool


FULL = Size(32, POSITIONS - len(PROMPT), layers=4, heads=6, frames=3000, on_gpu=True)
SMALL = Size(4, 12, layers=1, heads=1, frames=40, on_gpu=False)


def seeded_whisper(size):
    """Whisper's own initialisation would repeat one token for ever, whatever it heard. Here the
    embeddings are strong and attention is sharp, so a token depends on all of its context."""
    import torch
    import transformers

    each = {"layers": size.layers, "attention_heads": size.heads, "ffn_dim": 256 * size.heads}
    config = transformers.WhisperConfig(
        vocab_size=VOCABULARY,
        d_model=64 * size.heads,
        max_source_positions=size.frames // 2,
        tie_word_embeddings=False,
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in each.items()},
    )
    model = transformers.WhisperForConditionalGeneration(config).eval().requires_grad_(False)
    random = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if "embed" in name:
            weight.normal_(generator=random)
        elif weight.ndim > 1:
            gain = {"q_proj": 1.5, "k_proj": 1.5, "out_proj": 0.5}.get(name.split(".")[-2], 1)
            weight.normal_(0, gain * weight[0].numel() ** -0.5, generator=random)
            weight -= weight.mean(1, keepdim=True)  # Or the same few tokens would be favoured.
    # With the end and the timestamps suppressed, every recording has the same number of tokens.
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=PROMPT[0],
        no_timestamps_token_id=PROMPT[-1],
        eos_token_id=END,
        pad_token_id=END,
        suppress_tokens=list(range(END, VOCABULARY)),
    )
    return model


def spectrograms(size):
    """Each has a spectrum of its own under the noise, which attention cannot average away."""
    random = np.random.default_rng(0)
    noise = random.standard_normal((size.recordings, 80, size.frames))
    features = noise + random.standard_normal((size.recordings, 80, 1))
    return features.astype(np.float16 if size.on_gpu else np.float32)


async def _transcribe(encoder, decoder, features, tokens):
    texts = [[] for _ in features]
    prompt = {"input_ids": np.array([PROMPT]), "position_ids": np.arange(len(PROMPT))[None]}
    options = {"feedback": {"input_ids": "next"}, "positions": "position_ids", "steps": tokens}

    async def one(n):
        heard = await encoder.infer({"input_features": features[n : n + 1]}, device_outputs=True)
        async with decoder.sequence(initial=heard) as sequence:
            async for outputs in sequence.generate(prompt, **options):
                if not texts[n] and n + 1 < len(texts):
                    tasks.start_soon(one, n + 1)
                texts[n].append(outputs["next"].item())

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(one, 0)
    return texts


async def ours(size, folder, harness, unlogged):
    encoder = await harness.load(folder / "encoder.onnx", axes={"batch": (1, 1, 1)})
    decoder = await harness.load(
        folder / "decoder.onnx",
        axes={"length": (1, 1, 4), "past": (0, 63, POSITIONS - 1), "total": (1, 64, POSITIONS)},
        max_batch=size.recordings,
        state={"past.*": "present.*"},
        mask="attention_mask",
        constants=["cross.*"],
    )
    features = spectrograms(size)
    await encoder.warmup()
    await decoder.warmup()
    for _ in range(8 if size.on_gpu else 1):  # The prompt gets its graphs meanwhile, on each lane.
        await _transcribe(encoder, decoder, features, size.tokens)
    yield
    while True:
        before, started = decoder.statistics(), perf_counter()
        texts = await _transcribe(encoder, decoder, features, size.tokens)
        seconds, after = perf_counter() - started, decoder.statistics()
        tokens, executions = sum(map(len, texts)), after.executions - before.executions
        yield {
            "ours": tokens / seconds,
            "ours: mean batch": tokens / executions,
            "ours: replayed, %": 100 * (after.replays - before.replays) / executions,
            "ours: ledger MiB": harness.statistics().live_bytes / 2**20,
            "texts": texts,
        }


async def transformers(size, folder, harness, unlogged):
    import torch

    model, features = seeded_whisper(size), torch.from_numpy(spectrograms(size))
    if size.on_gpu:
        model = model.half().cuda()
    prompts = torch.tensor([PROMPT] * size.recordings, device=model.device)

    def generate():
        inputs = {"input_features": features.to(model.device), "decoder_input_ids": prompts}
        return model.generate(**inputs, max_new_tokens=size.tokens).tolist()

    generate()
    yield
    while True:
        started = perf_counter()
        texts = generate()
        yield {"transformers": sum(map(len, texts)) / (perf_counter() - started), "texts": texts}


CASES = {case.__name__: case for case in (ours, transformers)}


def shortfall(model, features, texts):
    """The most that the logit of any generated token is below the best, according to PyTorch."""
    import torch

    ids = torch.tensor([PROMPT + text for text in texts], device=model.device)
    features = torch.from_numpy(features).to(model.device, model.dtype)
    logits = model(input_features=features, decoder_input_ids=ids[:, :-1], use_cache=False).logits
    logits, chosen = logits[:, len(PROMPT) - 1 :], ids[:, len(PROMPT) :, None]
    return (logits[..., :END].amax(2) - logits.gather(2, chosen)[..., 0]).max().item()


def main(names, loop, rounds, size):
    from examples.encoder_decoders.export import export

    with tempfile.TemporaryDirectory() as folder:
        export(seeded_whisper(size).half() if size.on_gpu else seeded_whisper(size), folder)
        cases = [
            (functools.wraps(case)(functools.partial(case, size, Path(folder))), loop)
            for case in map(CASES.get, names)
        ]
        backend = "tensorrt" if size.on_gpu else "dry-run"
        results = runner.measure(cases, rounds, folder, backend=backend)
    runs = results.figures[loop].pop("texts", [])
    targets.show(results.figures, ROWS)
    assert not results.problems, results.problems
    assert {len(text) for texts in runs for text in texts} == {size.tokens}

    model, features = seeded_whisper(size).to("cuda" if size.on_gpu else "cpu"), spectrograms(size)
    worst = np.max([shortfall(model, features, texts) for texts in runs])
    print(f"\nIn {len(runs)} runs, no token's logit is more than {worst:.3f} below the best.")
    assert worst < TOLERANCE, "the tokens are not PyTorch's"
    assert shortfall(model, np.roll(features, 1, 0), runs[0]) > TOLERANCE, "the check is blind"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--loop", choices=runner.LOOPS, default="asyncio")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dry-run", action="store_true", help="a small model, and no GPU")
    arguments = parser.parse_args()
    main(arguments.cases, arguments.loop, arguments.rounds, SMALL if arguments.dry_run else FULL)
