"""Ordinary architectures from ``transformers``, in fp32 and with seeded weights.

``python -m tests.gpu.architectures NAME PATH`` exports one.
"""

import sys
import warnings
from typing import NamedTuple

import numpy as np


class Architecture(NamedTuple):
    model: str  # The name of its class.
    config: dict
    inputs: dict  # The shape of one row of each input. None is a text's length.


TEXT = {"input_ids": (None,), "attention_mask": (None,)}
PAIRS = TEXT | {"token_type_ids": (None,)}
IMAGE = {"pixel_values": (3, 224, 224)}
MINI = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}

ARCHITECTURES = {
    "resnet50": Architecture("ResNetForImageClassification", {"num_labels": 1000}, IMAGE),
    "bert": Architecture("BertModel", {}, PAIRS),
    "minilm": Architecture("BertModel", MINI, PAIRS),
    "segformer": Architecture("SegformerForSemanticSegmentation", {"num_labels": 19}, IMAGE),
    "segformer-classifier": Architecture(
        "SegformerForImageClassification", {"num_labels": 1000}, IMAGE
    ),
    "convnext": Architecture("ConvNextModel", {}, IMAGE),
    "vit": Architecture("ViTModel", MINI, IMAGE),
    "swin": Architecture("SwinModel", {}, IMAGE),
    "gpt2": Architecture("GPT2Model", {"n_layer": 4, "use_cache": False}, TEXT),
    "t5": Architecture("T5EncoderModel", {}, TEXT),
    "wav2vec2": Architecture(
        "Wav2Vec2ForCTC", MINI | {"hidden_size": 192}, {"input_values": (16000,)}
    ),
}


def module(name):
    """It takes the inputs in order, and gives the first output."""
    import torch
    import transformers

    kind, config, inputs = ARCHITECTURES[name]

    class First(torch.nn.Module):
        def __init__(self):
            super().__init__()
            model = getattr(transformers, kind)
            self.model = model(model.config_class(**config))

        def forward(self, *tensors):
            return self.model(**dict(zip(inputs, tensors, strict=True)))[0]

    torch.manual_seed(0)
    return First().eval().requires_grad_(False)


def request(name, random, rows=1, length=16):
    makers = {
        "input_ids": lambda shape: random.integers(1, 30_000, shape),
        "attention_mask": lambda shape: np.ones(shape, np.int64),
        "token_type_ids": lambda shape: random.integers(0, 2, shape),
    }

    def noise(shape):
        return (random.standard_normal(shape) * random.uniform(0.2, 2) + random.normal()).astype(
            "f"
        )

    return {
        key: makers.get(key, noise)((rows, *(size or length for size in shape)))
        for key, shape in ARCHITECTURES[name].inputs.items()
    }


def export(name, path):
    import torch

    warnings.simplefilter("ignore")
    inputs, example = ARCHITECTURES[name].inputs, request(name, np.random.default_rng(0), rows=2)
    batch, length = torch.export.Dim("batch", max=64), torch.export.Dim("length", max=512)
    axes = tuple({0: batch} | ({1: length} if None in shape else {}) for shape in inputs.values())
    torch.onnx.export(
        module(name),
        tuple(map(torch.from_numpy, example.values())),
        path,
        input_names=list(inputs),
        output_names=["y"],
        dynamic_shapes=(axes,),
        external_data=False,
        verbose=False,
    )


if __name__ == "__main__":
    export(*sys.argv[1:])
