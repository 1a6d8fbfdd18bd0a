"""Transcribes several recordings at once with Whisper.

    python examples/encoder_decoders/export.py openai/whisper-tiny whisper-tiny
    BACKEND=dry-run python examples/encoder_decoders/transcribe.py meeting.wav call.wav

Each recording is a sequence. What the encoder made of it stays on the GPU, and its steps share
batches with those of the others, however far each has got.
"""

import argparse
import os
import wave
from pathlib import Path

import anyio
import numpy as np
from transformers import WhisperProcessor

import trt_async

RATE, SECONDS = 16_000, 30  # Whisper hears this much at a time.
POSITIONS = 448  # The most tokens that it can hold, with the prompt.
AT_ONCE = 8


def read_wav(path):
    try:
        with wave.open(path) as file:
            if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2):
                raise wave.Error("it has another rate or format")
            if file.getnframes() > RATE * SECONDS:
                raise wave.Error("it is longer")
            return np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(2**15)
    except (OSError, EOFError, wave.Error) as error:
        wanted = f"a 16 kHz mono 16-bit WAV file of at most {SECONDS} seconds"
        raise SystemExit(f"{path} must be {wanted}: {error}") from error


async def load(harness, folder):
    encoder = await harness.load(folder / "encoder.onnx", axes={"batch": (1, 1, 1)})
    decoder = await harness.load(
        folder / "decoder.onnx",
        axes={"length": (1, 1, 4), "past": (0, 63, POSITIONS - 1), "total": (1, 64, POSITIONS)},
        max_batch=AT_ONCE,
        state={"past.*": "present.*"},
        mask="attention_mask",
        constants=["cross.*"],
    )
    return encoder, decoder


async def transcribe(encoder, decoder, processor, audio):
    def spectrogram():
        return processor(audio, sampling_rate=RATE, return_tensors="np").input_features

    features = await anyio.to_thread.run_sync(spectrogram)
    heard = await encoder.infer({"input_features": features}, device_outputs=True)
    prompt = processor.tokenizer.prefix_tokens  # It names the language and the task.
    async with decoder.sequence(initial=heard) as sequence:
        steps = sequence.generate(
            {"input_ids": np.array([prompt]), "position_ids": np.arange(len(prompt))[None]},
            feedback={"input_ids": "next"},
            positions="position_ids",
            stop={"next": [processor.tokenizer.eos_token_id]},
            steps=POSITIONS - len(prompt),
        )
        tokens = [outputs["next"].item() async for outputs in steps]
    return processor.decode(tokens, skip_special_tokens=True).strip()


async def transcribe_all(folder, processor, recordings):
    """Return the text of each of the recordings, which are arrays of samples by name."""
    texts, places = dict.fromkeys(recordings), anyio.Semaphore(AT_ONCE)

    async def one(name):
        async with places:  # The encoder's outputs are large, so only a few are held at a time.
            texts[name] = await transcribe(encoder, decoder, processor, recordings[name])

    log, backend = os.getenv("LOG", "transcribe.jsonl"), os.getenv("BACKEND", "tensorrt")
    async with trt_async.open_harness(log, backend=backend) as harness:
        encoder, decoder = await load(harness, folder)
        async with anyio.create_task_group() as tasks:
            for name in recordings:
                tasks.start_soon(one, name)
    return texts


def main():
    parser = argparse.ArgumentParser(description="Print what is said in each file.")
    parser.add_argument("files", nargs="+", help="WAV files: 16 kHz, mono, 16-bit, up to 30 s")
    parser.add_argument("--model", type=Path, default="whisper-tiny", help="export.py's folder")
    parser.add_argument("--language", default="english", help="the language that is spoken")
    arguments = parser.parse_args()
    folder, recordings = arguments.model, {path: read_wav(path) for path in arguments.files}
    if not (folder / "decoder.onnx").exists():
        parser.error(f"there is no model in {folder}. Run: export.py openai/whisper-tiny {folder}")
    processor = WhisperProcessor.from_pretrained(folder)
    processor.tokenizer.set_prefix_tokens(arguments.language, "transcribe")
    for path, text in anyio.run(transcribe_all, folder, processor, recordings).items():
        print(f"{path}: {text}")


if __name__ == "__main__":
    main()
