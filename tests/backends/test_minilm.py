import numpy as np
import pytest

import trt_async
from tests.support import gather, reference_session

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
    session = reference_session(model)
    return model, requests, [session.run(None, inputs)[0] for inputs in requests]


@pytest.mark.parametrize("batched", [False, True])
async def test_minilm_matches_onnx_runtime(dry, minilm, batched):
    model, requests, expected = minilm
    shapes = dict.fromkeys(requests[0], ((1, 1), (4, 16), (8, 64)))
    lengths = trt_async.LengthBuckets(1, (8, 32), dict.fromkeys(shapes, 0))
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


async def test_minilm_with_dynamic_quantisation_cannot_be_batched(dry, minilm):
    import huggingface_hub

    model = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    shapes = dict.fromkeys(minilm[1][0], ((1, 1), (4, 16), (8, 64)))
    for example in (None, minilm[1][0]):
        with pytest.raises(trt_async.InvalidModel, match="'last_hidden_state' cannot be batched"):
            await dry.load(model, shapes, max_batch=8, example=example)


async def test_minilm_cannot_be_padded_with_a_mask_of_ones(dry, minilm):
    model, requests, _ = minilm
    shapes = dict.fromkeys(requests[0], ((1, 1), (4, 16), (8, 64)))
    lengths = trt_async.LengthBuckets(1, (8, 32), dict.fromkeys(shapes, 0) | {"attention_mask": 1})
    for example in (None, requests[0]):
        with pytest.raises(trt_async.InvalidModel, match="the fill changes output"):
            await dry.load(model, shapes, max_batch=8, lengths=lengths, example=example)
