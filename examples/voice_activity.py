"""Finds the speech in several audio streams at once, with the model in the silero-vad package.

    pip install --no-deps silero-vad  # Only its ONNX file is used, so it needs no PyTorch.
    BACKEND=dry-run python examples/voice_activity.py meeting.wav call.wav

Each stream is a sequence, so the model's recurrent state stays on the GPU, and chunks from
different streams share batches. ``MODEL`` may name a copy of the ONNX file instead of the package.
"""

import argparse
import os
import wave
from importlib.util import find_spec
from pathlib import Path

import anyio
import numpy as np

import trt_async

RATE = 16_000
CHUNK = 512  # The samples in a step, which is 32 ms.
CONTEXT = 64  # The model also takes this many samples from before each chunk.
BEGINS, ENDS = 0.5, 0.35  # Speech begins above one probability, and ends below the other.


def installed_model():
    if package := find_spec("silero_vad"):  # To import it would import PyTorch.
        return Path(package.origin).parent / "data" / "silero_vad_16k_op15.onnx"
    raise SystemExit("Install silero-vad, or set MODEL to its silero_vad_16k_op15.onnx.")


def read_wav(path):
    try:
        with wave.open(path) as file:
            if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2):
                raise wave.Error("it has another rate or format")
            return np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(2**15)
    except (OSError, EOFError, wave.Error) as error:
        raise SystemExit(f"{path} must be a 16 kHz mono 16-bit WAV file: {error}") from error


def step(samples):
    # The rate has no batch axis, so it is a setting. Steps with equal settings can share a batch.
    return {"input": samples[None], "sr": np.array(RATE)}


async def listen(engine, audio):
    """The probability of speech in each chunk. A live source would wait for each one here."""
    padded, probabilities = np.pad(audio, (CONTEXT, -len(audio) % CHUNK)), []
    async with engine.sequence() as sequence:
        for start in range(0, len(audio), CHUNK):
            outputs = await sequence.infer(step(padded[start : start + CONTEXT + CHUNK]))
            probabilities.append(outputs["output"].item())
    return probabilities


def segments(probabilities):
    """The start and the end of each stretch of speech, in seconds."""
    start = None
    for chunk, probability in enumerate([*probabilities, 0]):
        if start is None and probability > BEGINS:
            start = chunk
        elif start is not None and probability < ENDS:
            yield start * CHUNK / RATE, chunk * CHUNK / RATE
            start = None


async def detect(model, streams):
    """Return the probabilities for each of the streams, which are arrays of samples by name."""
    found = dict.fromkeys(streams)

    async def one(name):
        found[name] = await listen(engine, streams[name])

    log, backend = os.getenv("LOG", "voice.jsonl"), os.getenv("BACKEND", "tensorrt")
    async with trt_async.open_harness(log, backend=backend) as harness:
        engine = await harness.load(
            model,
            axes={"sequence": (CONTEXT + CHUNK,) * 3},
            max_batch=8,
            state={"state": "stateN"},  # Its batch axis is the second, which the harness finds out.
            max_sequences=len(streams),
            # The check that batching is safe uses this. It would learn nothing from silence.
            example=step(np.sin(np.arange(CONTEXT + CHUNK, dtype=np.float32))),
        )
        async with anyio.create_task_group() as tasks:
            for name in streams:
                tasks.start_soon(one, name)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print when there is speech in each file.")
    parser.add_argument("files", nargs="+", help="WAV files: 16 kHz, mono, 16-bit")
    streams = {path: read_wav(path) for path in parser.parse_args().files}
    found = anyio.run(detect, os.getenv("MODEL") or installed_model(), streams)
    for path, probabilities in found.items():
        times = [f"{start:.2f}-{end:.2f} s" for start, end in segments(probabilities)]
        print(f"{path}: {', '.join(times) or 'no speech'}")
