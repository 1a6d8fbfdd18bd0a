"""Helpers that several test modules share."""

import shutil
import subprocess
import sys
import time

import anyio
import numpy as np
import pytest

import trt_async


async def gather(*coroutines):
    """Run together, and return each one's result or exception."""
    results = [None] * len(coroutines)

    async def run(index, coroutine):
        try:
            results[index] = await coroutine
        except Exception as error:
            results[index] = error

    async with anyio.create_task_group() as tasks:
        for index, coroutine in enumerate(coroutines):
            tasks.start_soon(run, index, coroutine)
    return results


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            # A loop that is never idle lets go of the GIL too briefly for a thread to take it. So
            # enough tasks that only polled would starve the threads that they wait for.
            time.sleep(1e-4)
            await anyio.sleep(0.001)


async def settled(engine):
    """Wait until the engine is making no graph."""
    await until(lambda: engine._schedule.instances._drafting is None)


def during_captures(monkeypatch, harness, action):
    """Call ``action`` in each capture, once its work has been recorded and before it ends."""
    backend = harness._device.backend
    capture = backend.capture
    monkeypatch.setattr(
        backend, "capture", lambda submit: capture(lambda raw: (submit(raw), action()))
    )


def reference_session(model):
    """ONNX Runtime on its own. Its idle threads would otherwise spin, and slow the other tests."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options)


def minilm_embeddings(texts):
    """What ONNX Runtime says of each text alone, with no padding."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer, Truncation

    name = "Xenova/all-MiniLM-L6-v2"
    session = reference_session(hf_hub_download(name, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).compile()
    embeddings = []
    for text in texts:
        ids = np.array([tokenizer.encode(text, padding=None, truncation=Truncation(128)).ids])
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = session.run(None, feed)[0][0].mean(axis=0)
        embeddings.append(mean / np.linalg.norm(mean))
    return embeddings


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


def command(*arguments, **options):
    """Run ``trt-async`` as a user would."""
    return python("-m", "trt_async", *arguments, **options)


def sanitized(*arguments):
    """Run Python under compute-sanitizer, which must find nothing. Return the last line printed."""
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    # "Not ready" and the like are answers, not errors, so API errors are left to our own checks.
    tool = ["compute-sanitizer", "--track-stream-ordered-races", "all", "--report-api-errors", "no"]
    program = [sys.executable, *map(str, arguments)]
    result = subprocess.run([*tool, *program], capture_output=True, text=True, timeout=280)
    lines = result.stdout.splitlines()
    assert (result.returncode, lines[-1:]) == (0, ["========= ERROR SUMMARY: 0 errors"]), "\n".join(
        [result.stderr[-2000:], *(line for line in lines[:2000] if "Host Frame" not in line)]
    )
    return lines[-2]


def logged(harness, log, kind):
    """The events of one kind that an open harness has written so far."""
    harness.report()
    harness._recording._writer.flush()
    return [event for event in trt_async.read(log) if isinstance(event, kind)]
