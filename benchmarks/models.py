"""The models that the benchmarks and the GPU tests run, with seeded weights.

``python -m benchmarks.models [NAME ...]`` makes them side by side, or else each is made when it is
first needed. They are kept in ``TRT_ASYNC_MODELS``.
"""

import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

from benchmarks import encoder, networks
from benchmarks.encoder import VOCABULARY

FOLDER = Path(os.environ.get("TRT_ASYNC_MODELS", Path(tempfile.gettempdir(), "trt-async-models")))

IMAGE = (3, 224, 224)
TEXTS = {
    "small-tail": networks.tail,
    "slow": networks.slow,
    "detector": networks.detector,
    "upscaler": networks.upscaler,
    "recommender": networks.recommender,
    "speech": networks.speech,
    "encoder": encoder.network,
    "encoder-unpooled": encoder.unpooled_network,
}


def _rows(most, *shape):
    return (1, *shape), (most, *shape), (most, *shape)


#: The others have the first one's weights, each in an order of its own.
RESNETS = ["resnet50", *(f"resnet50-{seed}" for seed in range(1, 12))]

SHAPES = {
    **{name: {"x": _rows(32, *IMAGE)} for name in RESNETS},
    "resnet50-fp32": {"x": _rows(32, *IMAGE)},
    "bert": dict.fromkeys(["input_ids", "attention_mask"], ((1, 1), (16, 128), (32, 256))),
    "small": None,
    "small-batched": {"x": _rows(32, 256)},
    "small-bulk": {"x": _rows(2048, 256)},
    "small-tail": None,
    "slow": None,
    "detector": {"x": _rows(8, 640, 640, 3)},
    "upscaler": None,
    "recommender": {name: _rows(256, width) for name, (_, width) in networks.FEATURES.items()},
    "speech": {"x": ((1, 4000), (16, 32000), (16, 64000))},
    "encoder": dict.fromkeys(["input_ids", "attention_mask"], ((1, 1), (128, 128), (128, 256))),
    "encoder-unpooled": {"x": _rows(32, encoder.SHORT)},
}


def resnet50():
    import torch
    import torchvision

    torch.manual_seed(0)
    return torchvision.models.resnet50().eval().half().cuda()


def bert():
    """Six layers of width 384, as in all-MiniLM-L6-v2, in fp32. It returns the hidden states."""
    import torch
    import transformers

    class Hidden(torch.nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
            config = transformers.BertConfig(vocab_size=VOCABULARY, **sizes)
            self.bert = transformers.BertModel(config, add_pooling_layer=False)

        def forward(self, input_ids, attention_mask):
            return self.bert(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    torch.manual_seed(0)
    return Hidden().eval()


def gpt2(weights):
    """The PyTorch twin of the file that ``benchmarks.decoder`` writes from the same weights."""
    import torch
    import transformers

    (vocabulary, width), positions = weights["wte.weight"].shape, len(weights["wpe.weight"])
    layers = sum(name.endswith(".ln_1.weight") for name in weights)
    sizes = {"n_positions": positions, "n_embd": width, "n_layer": layers, "n_head": width // 64}
    config = transformers.GPT2Config(vocab_size=vocabulary, bos_token_id=0, eos_token_id=0, **sizes)
    model = transformers.GPT2LMHeadModel(config)  # Its head is tied to the embedding.
    names = model.transformer.state_dict()
    model.transformer.load_state_dict({name: torch.tensor(weights[name]) for name in names})
    return model.eval().requires_grad_(False)


def images(count, seed=0):
    """Each has a brightness and a contrast of its own, so that their answers are far apart."""
    random = np.random.default_rng(seed)
    noise = random.standard_normal((count, 1, *IMAGE), np.float32)
    tint, contrast = random.normal(size=(count, 1, 3, 1, 1)), random.uniform(0.2, 2, count)
    return list((noise * contrast.reshape(-1, 1, 1, 1, 1) + tint).astype(np.float16))


def sentence(length, random, rows=1):
    ids = random.integers(VOCABULARY, size=(rows, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def _shuffle(source, seed, path):
    import onnx

    model, random = onnx.load(source), np.random.default_rng(seed)
    for tensor in model.graph.initializer:
        if len(tensor.dims) > 1:
            values = random.permuted(onnx.numpy_helper.to_array(tensor))
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    onnx.save(model, path)


def _export(name, path):
    if name in ("small", "small-batched", "small-bulk"):
        from trt_async.models.sample import save_perceptron

        save_perceptron(path, rows=8 if name == "small" else "rows")
    elif name in RESNETS[1:]:
        _shuffle(onnx_file(RESNETS[0]), RESNETS.index(name), path)
    elif name in TEXTS:
        networks.save(*TEXTS[name](), path)
    else:
        import torch

        warnings.simplefilter("ignore")
        if name.startswith("resnet50"):
            kind = torch.float32 if name.endswith("fp32") else torch.float16
            example = (torch.from_numpy(images(1)[0]).to("cuda", kind),)
            axes = {"x": {0: "batch"}, "y": {0: "batch"}}
            options = {"input_names": ["x"], "dynamic_axes": axes, "dynamo": False}
            torch.onnx.export(resnet50().to(kind), example, path, output_names=["y"], **options)
        else:
            example = sentence(16, np.random.default_rng(0), rows=2)
            axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
            options = {"dynamic_shapes": (axes, axes), "external_data": False, "verbose": False}
            tensors = tuple(map(torch.from_numpy, example.values()))
            torch.onnx.export(bert(), tensors, path, output_names=["y"], dynamo=True, **options)


def onnx_file(name):
    return _made(name, FOLDER / f"{name}.onnx")


def plan(name):
    from trt_async.backends.nvidia.library import find_library

    return _made(name, FOLDER / f"{name}-{find_library().version}.plan")


def _made(name, path):
    if not path.exists():  # In a process of its own, so that PyTorch stays out of the caller's.
        subprocess.run([sys.executable, "-m", "benchmarks.models", name], check=True)
    return path


def _make(name):
    import fcntl

    from trt_async.backends.nvidia.building import build_file
    from trt_async.backends.nvidia.library import find_library
    from trt_async.models.options import LoadOptions

    FOLDER.mkdir(exist_ok=True)
    source, target = FOLDER / f"{name}.onnx", FOLDER / f"{name}-{find_library().version}.plan"
    draft = FOLDER / f"{name}-draft.onnx"
    with (FOLDER / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not source.exists():
            _export(name, draft)
            draft.rename(source)
        if not target.exists():
            draft.write_bytes(build_file(source, LoadOptions(SHAPES[name]), lambda event: None))
            draft.rename(target)


if __name__ == "__main__":
    names = sys.argv[1:] or list(SHAPES)
    if len(names) == 1:
        _make(*names)
    else:
        makers = [subprocess.Popen([sys.executable, "-m", __spec__.name, name]) for name in names]
        sys.exit(max([maker.wait() for maker in makers]))
