"""distilgpt2 with its published weights, against ONNX Runtime with no cache and no batching."""

import numpy as np
import pytest

from benchmarks import decoder
from tests.support import gather, reference_session

PROMPTS = [
    "Hello",
    "The capital of France is",
    "One, two, three, four,",
    "When the rain had stopped, the two of them walked down to the harbour and",
    "It was the best of times, it was the worst of times, it was the age of wisdom, it was the age"
    " of foolishness, it",
]
NEW_TOKENS = 10


@pytest.fixture(scope="module")
def distilgpt2(tmp_path_factory):
    """The growing form's file, and each prompt's tokens with their greedy continuation."""
    import huggingface_hub
    import tokenizers

    vocabulary = huggingface_hub.hf_hub_download("distilbert/distilgpt2", "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(vocabulary).compile()
    path = tmp_path_factory.mktemp("distilgpt2") / "growing.onnx"
    decoder.save_decoder(decoder.published_weights(), path)
    session = reference_session(path)
    caches = [each.name for each in session.get_inputs() if each.name.startswith("past")]
    empty = dict.fromkeys(caches, np.zeros((1, 12, 0, 64), np.float32))
    texts = [list(tokenizer.encode(prompt).ids) for prompt in PROMPTS]
    for text in texts * NEW_TOKENS:
        inputs = decoder.step(text, 0) | {"attention_mask": np.ones((1, len(text)), np.int64)}
        text.append(session.run(["next_token"], inputs | empty)[0].item())
    assert tokenizer.decode(texts[2]).startswith("One, two, three, four, five, six")
    yield path, texts
    path.unlink()  # It is large, and pytest keeps the folders of several runs.


async def test_concurrent_prompts_of_different_lengths_get_onnx_runtimes_tokens(dry, distilgpt2):
    path, expected = distilgpt2
    engine = await dry.load(path, max_batch=4, lanes=1, **decoder.load_options(positions=64))

    async def generate(text):
        async with engine.sequence() as sequence:
            for _ in range(NEW_TOKENS):
                step = decoder.step(text[sequence.length :], sequence.length)
                outputs = await sequence.infer(step, outputs=["next_token"])
                text.append(outputs["next_token"].item())
        return text

    assert await gather(*(generate(text[:-NEW_TOKENS]) for text in expected)) == expected
    statistics = engine.statistics()
    assert statistics.executions < 0.75 * statistics.requests
