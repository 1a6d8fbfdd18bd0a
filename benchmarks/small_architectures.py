"""Ordinary architectures at small sizes, in fp32 and with seeded weights.

``python -m benchmarks.small_architectures NAME PATH`` exports one. That needs no GPU.
"""

import sys
import warnings
from pathlib import Path

import numpy as np

VOCABULARY, LONGEST = 2000, 32

#: The shape of one row of each input. None is a text's length.
TEXT = {"input_ids": (None,), "attention_mask": (None,)}
IMAGE = {"pixel_values": (3, 32, 32)}

_WORDS = {"vocab_size": VOCABULARY}
_LAYERS = {"hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
_LAYERS |= {"intermediate_size": 512}
_STAGES = {"hidden_sizes": [32, 64, 128, 256], "depths": [1, 1, 1, 1], "num_labels": 100}
_SPEECH = {"conv_dim": [32] * 7, "num_conv_pos_embeddings": 16}

#: For each, its class in ``transformers``, its configuration and its inputs.
ARCHITECTURES = {
    "bert": ("BertModel", _LAYERS | _WORDS, TEXT),
    "resnet": ("ResNetForImageClassification", _STAGES | {"embedding_size": 32}, IMAGE),
    "vit": ("ViTForImageClassification", _LAYERS | {"image_size": 32, "patch_size": 8}, IMAGE),
    "convnext": (
        "ConvNextForImageClassification",
        _STAGES | {"layer_scale_init_value": 1.0},
        IMAGE,
    ),
    "regnet": ("RegNetForImageClassification", _STAGES | {"groups_width": 16}, IMAGE),
    "swin": (
        "SwinForImageClassification",
        {"image_size": 32, "embed_dim": 32, "depths": [2, 1], "num_heads": [2, 4]}
        | {"window_size": 4, "num_labels": 100},
        IMAGE,
    ),
    "gpt2": (
        "GPT2Model",
        _WORDS | {"n_embd": 128, "n_layer": 3, "n_head": 4, "use_cache": False},
        TEXT,
    ),
    "t5": (
        "T5EncoderModel",
        _WORDS | {"d_model": 128, "d_kv": 32, "d_ff": 512, "num_layers": 3, "num_heads": 4},
        TEXT,
    ),
    "distilbert": (
        "DistilBertForSequenceClassification",
        _WORDS | {"dim": 128, "n_layers": 3, "n_heads": 4, "hidden_dim": 512, "num_labels": 10},
        TEXT,
    ),
    "llama": ("LlamaModel", _LAYERS | _WORDS | {"use_cache": False}, TEXT),
    "wav2vec2": ("Wav2Vec2ForCTC", _LAYERS | _SPEECH, {"input_values": (4000,)}),
    "perceptron": (None, {}, {"x": (256,)}),  # This one needs no PyTorch.
}


def request(name, random, rows=1, length=16):
    def make(key, shape):
        if key == "input_ids":
            return random.integers(1, VOCABULARY, shape)
        if key == "attention_mask":
            return np.ones(shape, np.int64)
        noise = random.standard_normal(shape, np.float32)
        return noise * np.float32(random.uniform(0.2, 2)) + np.float32(random.normal())

    return {
        key: make(key, (rows, *(size or length for size in shape)))
        for key, shape in ARCHITECTURES[name][2].items()
    }


def export(name, path):
    kind, config, inputs = ARCHITECTURES[name]
    if kind is None:
        from trt_async.models.sample import save_perceptron

        save_perceptron(path, rows="batch")
        return
    import torch
    import transformers

    class First(torch.nn.Module):
        def __init__(self):
            super().__init__()
            model = getattr(transformers, kind)
            self.model = model(model.config_class(**config))

        def forward(self, *tensors):
            return self.model(**dict(zip(inputs, tensors, strict=True)))[0]

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    batch, length = torch.export.Dim("batch", max=64), torch.export.Dim("length", max=LONGEST)
    axes = tuple({0: batch} | ({1: length} if None in shape else {}) for shape in inputs.values())
    example = request(name, np.random.default_rng(0), rows=2)
    torch.onnx.export(
        First().eval().requires_grad_(False),
        tuple(map(torch.from_numpy, example.values())),
        path,
        input_names=list(inputs),
        output_names=["y"],
        dynamic_shapes=(axes,),
        external_data=False,
        verbose=False,
    )


if __name__ == "__main__":
    target = Path(sys.argv[2])
    export(sys.argv[1], draft := target.with_name(f"draft-{target.name}"))
    draft.rename(target)
