"""Ordinary architectures at their usual sizes.

``python -m tests.gpu.architectures NAME PATH`` exports one.
"""

import sys

from benchmarks.exporting import TEXT, Architecture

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


if __name__ == "__main__":
    ARCHITECTURES[sys.argv[1]].export(sys.argv[2], longest=512)
