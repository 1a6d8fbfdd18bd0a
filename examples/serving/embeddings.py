"""A text-embedding service on FastAPI. Texts of any length, from any client, share batches.

    pip install fastapi huggingface-hub "tokenizers>=1"
    BACKEND=dry-run uvicorn --app-dir examples/serving embeddings:api --workers 2
    curl localhost:8000/embed --json '{"text": "A cat sits on the mat."}'

Each worker has a harness of its own. All append to one log, which ``trt-async check`` judges.
"""

import os
from typing import Annotated

import numpy as np
from fastapi import Body, FastAPI, HTTPException
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, Truncation

import trt_async
from trt_async.serving import InferenceApp

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
INPUTS = ("input_ids", "attention_mask", "token_type_ids")
LENGTHS = (16, 32, 64, 128)
MAX_BATCH = 8

model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()


async def load(harness):
    engine = await harness.load(
        model,
        shapes=dict.fromkeys(INPUTS, ((1, 1), (MAX_BATCH, 32), (MAX_BATCH, LENGTHS[-1]))),
        max_batch=MAX_BATCH,
        # A mask of 0 hides the padding from the real tokens, so it does not change the answer.
        lengths=trt_async.LengthBuckets(
            axis=1, sizes=LENGTHS, fill=dict.fromkeys(INPUTS, 0), cut=["last_hidden_state"]
        ),
    )
    if harness.backend == "tensorrt":  # Or the first text of each length waits for its kernels.
        await engine.warmup(*(dict.fromkeys(INPUTS, (1, length)) for length in LENGTHS))
    return {"minilm": engine}


inference = InferenceApp(
    load, log=os.getenv("LOG", "embeddings.jsonl"), backend=os.getenv("BACKEND", "tensorrt")
)
api = FastAPI(lifespan=inference.lifespan)


@api.exception_handler(RequestValidationError)
async def refuse(request, error):
    # FastAPI's own handler repeats the input, and so fails on a NaN or half an emoji.
    return JSONResponse({"detail": [problem["msg"] for problem in error.errors()]}, 422)


@api.post("/embed")
async def embed(text: Annotated[str, Body(embed=True, max_length=10_000)]) -> list[float]:
    tokens = tokenizer.encode(text, padding=None, truncation=Truncation(LENGTHS[-1]))
    rows = (tokens.ids, tokens.attention_mask, tokens.type_ids)
    inputs = {name: np.array([row], np.int64) for name, row in zip(INPUTS, rows, strict=True)}
    try:
        outputs = await inference.engines["minilm"].infer(inputs)
    except trt_async.Overloaded as error:
        raise HTTPException(503, str(error)) from error
    mean = outputs["last_hidden_state"][0].mean(axis=0)
    return (mean / np.linalg.norm(mean)).tolist()


api.include_router(inference.api_router())  # Health, metrics, verdicts and raw tensors.
