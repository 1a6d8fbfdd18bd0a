"""Streams distilgpt2's greedy continuation of a prompt, to several users at once, from FastAPI.

    pip install "fastapi>=0.118" huggingface-hub "tokenizers>=1"
    python -m benchmarks.decoder distilgpt2.onnx
    BACKEND=dry-run uvicorn --app-dir examples/serving stream_tokens:api
    curl --no-buffer localhost:8000/generate --json '{"prompt": "One, two,", "max_tokens": 20}'

Each user has a sequence, whose key-value cache stays on the GPU. Users join and leave the batch
between tokens. ``MODEL`` may name any export whose inputs, outputs and axes have the same names.
"""

import os
from typing import Annotated

import numpy as np
from fastapi import Body, Depends, FastAPI, HTTPException
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import trt_async
from trt_async.serving import InferenceApp

POSITIONS = 256  # The most tokens in a prompt and its continuation together.
PIECES = (16, 4, 1)  # A prompt is fed in steps of these lengths, so that few shapes need kernels.
OUTPUTS = ["next_token"]  # The logits are not copied to the host.

tokenizer = Tokenizer.from_file(
    hf_hub_download("distilbert/distilgpt2", "tokenizer.json")
).compile()
END = tokenizer.token_to_id("<|endoftext|>")


def step(tokens, position):
    """The harness supplies the other inputs, which are the cache and the attention mask."""
    places = np.arange(position, position + len(tokens))
    return {"input_ids": np.array([tokens], np.int64), "position_ids": places[None]}


async def load(harness):
    engine = await harness.load(
        os.getenv("MODEL", "distilgpt2.onnx"),
        # The mask's total must be the length and the past together, at each of the three points.
        axes={
            "length": (1, 1, PIECES[0]),
            "past": (0, 127, POSITIONS),
            "total": (1, 128, POSITIONS + PIECES[0]),
        },
        max_batch=8,
        state={"past_key_values.*": "present.*"},
        mask="attention_mask",  # With this, users at different positions share a batch.
        max_sequences=int(os.getenv("USERS", "32")),
    )
    if harness.backend == "tensorrt":  # Or the first step of each shape waits for its kernels.
        await engine.warmup(*(step([END] * length, 0) for length in PIECES), outputs=OUTPUTS)
    return {"distilgpt2": engine}


inference = InferenceApp(
    load, log=os.getenv("LOG", "tokens.jsonl"), backend=os.getenv("BACKEND", "tensorrt")
)
api = FastAPI(lifespan=inference.lifespan)


@api.exception_handler(RequestValidationError)
async def refuse(request, error):
    # FastAPI's own handler repeats the input, and so fails on a NaN or half an emoji.
    return JSONResponse({"detail": [problem["msg"] for problem in error.errors()]}, 422)


@api.exception_handler(trt_async.Overloaded)
@api.exception_handler(trt_async.OutOfMemory)
async def too_busy(request, error):
    return JSONResponse({"detail": str(error)}, 503, {"retry-after": "1"})


async def open_sequence():
    """FastAPI leaves this block however the response ends, even if the client has gone.

    The same block in the response's generator would not do, as nothing closes an abandoned one.
    """
    async with inference.engines["distilgpt2"].sequence() as sequence:
        yield sequence


async def next_token(sequence, tokens):
    """Append the tokens to the sequence, and return the likeliest to follow them."""
    while tokens:
        length = next(length for length in PIECES if length <= len(tokens))
        outputs = await sequence.infer(step(tokens[:length], sequence.length), outputs=OUTPUTS)
        tokens = tokens[length:]
    return outputs["next_token"].item()


@api.post("/generate")
async def generate(
    sequence: Annotated[trt_async.Sequence, Depends(open_sequence)],
    prompt: Annotated[str, Body(min_length=1, max_length=10_000)],
    max_tokens: Annotated[int, Body(ge=1)] = 32,
) -> StreamingResponse:
    tokens = list(tokenizer.encode(prompt).ids)
    if len(tokens) + max_tokens > POSITIONS:
        problem = f"{len(tokens)} tokens and {max_tokens} new ones are more than {POSITIONS}"
        raise HTTPException(422, problem)

    async def text(token):
        decoder = tokenizer.decode_stream(tokens)  # It holds back a character until it is whole.
        if token != END:
            yield decoder.step(token) or ""
        if token != END and max_tokens > 1:
            async for outputs in sequence.generate(
                step([token], sequence.length),
                feedback={"input_ids": "next_token"},
                positions="position_ids",
                stop={"next_token": [END]},
                steps=max_tokens - 1,
                outputs=OUTPUTS,
            ):
                if (token := outputs["next_token"].item()) != END:
                    yield decoder.step(token) or ""

    # The prompt is run before the stream starts, while a refusal can still set the status.
    return StreamingResponse(text(await next_token(sequence, tokens)), media_type="text/plain")


api.include_router(inference.api_router())  # Health, metrics and verdicts.
