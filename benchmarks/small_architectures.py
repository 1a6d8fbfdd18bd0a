"""Ordinary architectures at small sizes, in fp32 and with seeded weights.

``python -m benchmarks.small_architectures NAME PATH`` exports one. That needs no GPU.
"""

import sys

from benchmarks.exporting import TEXT, Architecture
from trt_async.models.sample import save_perceptron

VOCABULARY, LONGEST = 2000, 32

IMAGE = {"pixel_values": (3, 32, 32)}

_WORDS = {"vocab_size": VOCABULARY}
_LAYERS = {"hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
_LAYERS |= {"intermediate_size": 512}
_STAGES = {"hidden_sizes": [32, 64, 128, 256], "depths": [1, 1, 1, 1], "num_labels": 100}
_SPEECH = {"conv_dim": [32] * 7, "num_conv_pos_embeddings": 16}

ARCHITECTURES = {
    "bert": Architecture("BertModel", _LAYERS | _WORDS, TEXT),
    "resnet": Architecture("ResNetForImageClassification", _STAGES | {"embedding_size": 32}, IMAGE),
    "vit": Architecture(
        "ViTForImageClassification", _LAYERS | {"image_size": 32, "patch_size": 8}, IMAGE
    ),
    "convnext": Architecture(
        "ConvNextForImageClassification",
        _STAGES | {"layer_scale_init_value": 1.0},
        IMAGE,
    ),
    "regnet": Architecture("RegNetForImageClassification", _STAGES | {"groups_width": 16}, IMAGE),
    "swin": Architecture(
        "SwinForImageClassification",
        {"image_size": 32, "embed_dim": 32, "depths": [2, 1], "num_heads": [2, 4]}
        | {"window_size": 4, "num_labels": 100},
        IMAGE,
    ),
    "gpt2": Architecture(
        "GPT2Model",
        _WORDS | {"n_embd": 128, "n_layer": 3, "n_head": 4, "use_cache": False},
        TEXT,
    ),
    "t5": Architecture(
        "T5EncoderModel",
        _WORDS | {"d_model": 128, "d_kv": 32, "d_ff": 512, "num_layers": 3, "num_heads": 4},
        TEXT,
    ),
    "distilbert": Architecture(
        "DistilBertForSequenceClassification",
        _WORDS | {"dim": 128, "n_layers": 3, "n_heads": 4, "hidden_dim": 512, "num_labels": 10},
        TEXT,
    ),
    "llama": Architecture("LlamaModel", _LAYERS | _WORDS | {"use_cache": False}, TEXT),
    "wav2vec2": Architecture("Wav2Vec2ForCTC", _LAYERS | _SPEECH, {"input_values": (4000,)}),
    "perceptron": Architecture(None, {}, {"x": (256,)}),  # This one needs no PyTorch.
}


if __name__ == "__main__":
    name, path = sys.argv[1:]
    if ARCHITECTURES[name].model:
        ARCHITECTURES[name].export(path, LONGEST)
    else:
        save_perceptron(path, rows="batch")
