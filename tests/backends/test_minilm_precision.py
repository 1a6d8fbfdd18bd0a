"""A real encoder in 16 bits, on real sentences with padding."""

import numpy as np
import pytest

from tests.support import logged, reference_session
from trt_async.backends.nvidia.building import build_file
from trt_async.events import Converted
from trt_async.models.conversion import converted
from trt_async.models.files import identify
from trt_async.models.options import LoadOptions

SENTENCES = [
    "The cat sat.",
    "A much longer sentence, which says rather more than that, and takes its time in doing so.",
    "Hi",
    "How do I reset my password?",
]
NAMES = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
SHAPES = dict.fromkeys(NAMES, ((1, 1), (4, 16), (8, 64)))


@pytest.fixture(scope="module")
def minilm():
    import huggingface_hub
    import tokenizers

    model, vocabulary = (
        huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", name)
        for name in ("onnx/model.onnx", "tokenizer.json")
    )
    tokenizer = tokenizers.Tokenizer.from_file(vocabulary).compile()
    encoded = [tokenizer.encode(text, padding=None) for text in SENTENCES]
    inputs = {name: np.zeros((len(encoded), 32), np.int64) for name in NAMES}
    for row, tokens in enumerate(encoded):
        for name, attribute in NAMES.items():
            inputs[name][row, : len(tokens.ids)] = getattr(tokens, attribute)
    return model, inputs


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
async def test_minilm_keeps_a_cosine_of_0_999(dry, log, minilm, precision):
    model, inputs = minilm
    engine = await dry.load(model, SHAPES, precision=precision, example=inputs)
    real = inputs["attention_mask"] == 1
    ours = (await engine.infer(inputs))["last_hidden_state"][real]
    theirs = reference_session(model).run(None, inputs)[0][real]
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    (event,) = logged(dry, log, Converted)
    print(cosines.min(), event)
    assert cosines.min() > 0.999
    assert (event.level, event.relative_error > 1e-4) == ("info", True)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_tensorrt_builds_minilm_in_half_the_space(minilm, precision):
    pytest.importorskip("tensorrt_rtx")
    file = identify(minilm[0])
    with converted(file, LoadOptions(precision=precision)) as copy:
        plan = build_file(copy.path, LoadOptions(SHAPES), lambda event: None)
    assert 0.45 < memoryview(plan).nbytes / file.path.stat().st_size < 0.6
