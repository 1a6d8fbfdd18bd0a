import numpy as np
import onnxruntime
import pytest

import trt_async
from tests.support import gather

SENTENCES = ["The cat sat.", "A much longer sentence, which says rather more than that.", "Hi"] * 4


@pytest.fixture(scope="module")
def minilm():
    import huggingface_hub
    import tokenizers

    names = ("onnx/model.onnx", "tokenizer.json")
    model, vocabulary = (
        huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", n) for n in names
    )
    tokenizer = tokenizers.Tokenizer.from_file(vocabulary).compile()
    requests = [
        {
            "input_ids": np.array([tokens.ids]),
            "attention_mask": np.array([tokens.attention_mask]),
            "token_type_ids": np.array([tokens.type_ids]),
        }
        for tokens in (tokenizer.encode(text, padding=None) for text in SENTENCES)
    ]
    session = onnxruntime.InferenceSession(model)
    return model, requests, [session.run(None, inputs)[0] for inputs in requests]


@pytest.mark.parametrize("batched", [False, True])
async def test_minilm_matches_onnx_runtime(dry, minilm, batched):
    model, requests, expected = minilm
    shapes = dict.fromkeys(requests[0], ((1, 1), (4, 16), (8, 64)))
    lengths = trt_async.LengthBuckets(1, (8, 32), dict.fromkeys(shapes, 0), ["last_hidden_state"])
    engine = await dry.load(
        model, shapes, lanes=2, **({"max_batch": 8, "lengths": lengths} if batched else {})
    )
    for _ in range(2):
        for outputs, answer in zip(
            await gather(*map(engine.infer, requests)), expected, strict=True
        ):
            np.testing.assert_allclose(outputs["last_hidden_state"], answer, atol=1e-4, strict=True)
        await engine.warmup(*requests[:3])
    assert engine.statistics().replays
