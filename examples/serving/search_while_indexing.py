"""Queries stay quick while the same engine embeds a whole collection of documents.

    pip install huggingface-hub "tokenizers>=1"
    BACKEND=dry-run python examples/serving/search_while_indexing.py

The documents are one request, far above ``max_batch``, so the harness splits it. It has
``priority=1``, so the queries, at the default of 0, run between its parts and not after them.
"""

import os

import anyio
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, Truncation

import trt_async

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
INPUTS = ("input_ids", "attention_mask", "token_type_ids")
LENGTHS = (16, 32, 64, 128)
MAX_BATCH = 8
TIMEOUT = float(os.getenv("TIMEOUT", "2"))  # The seconds that a query may wait to start.

FACTS = ("Cats sleep for most of the day.", "Bread needs yeast to rise.", "Mars has two moons.")
DOCUMENTS = [f"Note {number}: {fact}" for number in range(128) for fact in FACTS]
QUERIES = ("How long does a kitten nap?", "baking a loaf", "Which planets have satellites?")

model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()


def tokenize(texts):
    """One row for each text, padded to the longest."""
    encoded = [tokenizer.encode(t, padding=None, truncation=Truncation(LENGTHS[-1])) for t in texts]
    arrays = np.zeros((len(INPUTS), len(texts), max(len(e.ids) for e in encoded)), np.int64)
    for row, tokens in enumerate(encoded):
        arrays[:, row, : len(tokens.ids)] = tokens.ids, tokens.attention_mask, tokens.type_ids
    return dict(zip(INPUTS, arrays, strict=True))


async def embed(engine, inputs, **urgency):
    outputs = await engine.infer(inputs, **urgency)
    sums = (outputs["last_hidden_state"] * inputs["attention_mask"][..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


async def main(documents, queries):
    """Return the embedding of each text, in the order in which they were finished."""
    embeddings = {}

    async def index(task_status):
        inputs = await anyio.to_thread.run_sync(tokenize, documents)
        task_status.started()
        vectors = await embed(engine, inputs, priority=1)
        embeddings.update(zip(documents, vectors, strict=True))
        print(f"Indexed {len(documents)} documents")

    async def ask(query):
        try:
            (embeddings[query],) = await embed(engine, tokenize([query]), timeout=TIMEOUT)
            print(f"Embedded {query!r}")
        except trt_async.Expired as error:
            print(f"Gave up on {query!r}: {error}")

    log, backend = os.getenv("LOG", "search.jsonl"), os.getenv("BACKEND", "tensorrt")
    async with trt_async.open_harness(log, backend=backend) as harness:
        engine = await harness.load(
            model,
            shapes=dict.fromkeys(INPUTS, ((1, 1), (MAX_BATCH, 32), (MAX_BATCH, LENGTHS[-1]))),
            max_batch=MAX_BATCH,
            # A mask of 0 hides the padding from the real tokens, so it does not change the answer.
            lengths=trt_async.LengthBuckets(
                axis=1, sizes=LENGTHS, fill=dict.fromkeys(INPUTS, 0), cut=["last_hidden_state"]
            ),
        )
        if backend == "tensorrt":  # Or the first text of each length waits for its kernels.
            await engine.warmup(*(dict.fromkeys(INPUTS, (1, length)) for length in LENGTHS))
        async with anyio.create_task_group() as tasks:
            await tasks.start(index)  # The documents are in the queue before any query is.
            for query in queries:
                tasks.start_soon(ask, query)
    return embeddings


if __name__ == "__main__":
    embeddings = anyio.run(main, DOCUMENTS, QUERIES)
    matrix = np.array([embeddings[document] for document in DOCUMENTS])
    for query in QUERIES:
        if query in embeddings:
            print(f"{query!r} finds {DOCUMENTS[np.argmax(matrix @ embeddings[query])]!r}")
