"""The token streaming example, against ONNX Runtime with no cache and no batching."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import trt_async
from tests.serving.support import connect, fetch, listening, logged, running, wait_for
from trt_async.events import Stepped

pytest.importorskip("onnxruntime")

from tests.backends.test_distilgpt2 import NEW_TOKENS, PROMPTS, distilgpt2  # noqa: F401

EXAMPLES = Path(__file__).parents[2] / "examples" / "serving"
USERS = len(PROMPTS)
JSON = {"content-type": "application/json"}
MANY_TOKENS = 240  # These take many seconds.


def generate(port, prompt, max_tokens):
    return fetch(port, "/generate", json.dumps({"prompt": prompt, "max_tokens": max_tokens}), JSON)


def when_free(port, prompt, max_tokens):
    while (answer := generate(port, prompt, max_tokens)).status == 503:
        pass
    return answer


def begin_long_stream(port, connections):
    """Whether it was accepted. If so, it goes on until the connections are closed."""
    connection = connections.enter_context(connect(port))
    body = json.dumps({"prompt": PROMPTS[2], "max_tokens": MANY_TOKENS})
    connection.request("POST", "/generate", body, JSON)
    response = connections.enter_context(connection.getresponse())
    return response.status == 200 and response.read(6) == b" five,"


def test_users_get_onnx_runtimes_text_and_those_who_leave_free_their_slots(distilgpt2, log):  # noqa: F811
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    model, texts = distilgpt2
    vocabulary = hf_hub_download("distilbert/distilgpt2", "tokenizer.json")
    tokenizer = Tokenizer.from_file(vocabulary).compile()
    variables = {"BACKEND": "dry-run", "LOG": str(log), "MODEL": str(model), "USERS": str(USERS)}
    with listening() as (listener, port):
        server = ("-m", "uvicorn", "stream_tokens:api", "--app-dir", EXAMPLES)
        options = ("--fd", listener.fileno(), "--no-access-log")
        with running(*server, *options, pass_fds=[listener.fileno()], env=os.environ | variables):
            listener.close()
            for bad in (("word " * 300, 1), ("word", 256), ("word", 0), ("", 1), ("\ud83d", 1)):
                assert generate(port, *bad).status == 422
            for _ in range(2):  # The second round needs every slot that the first one took.
                with contextlib.ExitStack() as connections:
                    for _ in range(USERS):
                        wait_for(lambda: begin_long_stream(port, connections))
                    refused = generate(port, "Hello", 1)
                    assert (refused.status, refused.headers["retry-after"]) == (503, "1")
            with ThreadPoolExecutor(USERS) as threads:
                answers = list(threads.map(lambda p: when_free(port, p, NEW_TOKENS), PROMPTS))
    expected = [tokenizer.decode(text[-NEW_TOKENS:]) for text in texts]
    assert [answer.body.decode() for answer in answers] == expected
    batches = logged(log, Stepped)
    assert max(max(batch.steps) for batch in batches) < MANY_TOKENS, "a stream ran on for nobody"
    checked = set(sorted({each for batch in batches for each in batch.sequences})[-USERS:])
    assert any(len(checked.intersection(batch.sequences)) > 1 for batch in batches)
    assert trt_async.check(log).verdict == "passed"
