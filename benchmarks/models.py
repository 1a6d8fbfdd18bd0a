"""The models that the benchmarks and the GPU tests run, with seeded weights.

``python -m benchmarks.models`` makes them all. They are kept in ``TRT_ASYNC_MODELS``.
"""

import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("TRT_ASYNC_MODELS", Path(tempfile.gettempdir(), "trt-async-models")))

IMAGE = (3, 224, 224)
VOCABULARY = 30522
SHAPES = {
    "resnet50": {"x": ((1, *IMAGE), (32, *IMAGE), (32, *IMAGE))},
    "resnet50-fp32": {"x": ((1, *IMAGE), (32, *IMAGE), (32, *IMAGE))},
    "bert": dict.fromkeys(["input_ids", "attention_mask"], ((1, 1), (16, 128), (32, 256))),
    "small": None,
    "small-batched": {"x": ((1, 256), (32, 256), (32, 256))},
    "small-tail": None,
    "slow": None,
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


def _export(name, path):
    if name in ("small", "small-batched"):
        from trt_async.backends.sample import save_perceptron

        save_perceptron(path, rows=8 if name == "small" else "rows")
    elif name == "small-tail":
        _export_tail(path)
    elif name == "slow":
        _export_slow(path)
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


def _export_tail(path):
    """A second small perceptron, 16→256→16, which takes the first one's output."""
    import onnx

    graph = onnx.parser.parse_graph("""tail (float[8, 16] x) => (float[8, 16] y) {
        hidden = MatMul(x, w1)  active = Relu(hidden)  y = MatMul(active, w2) }""")
    for name, shape in {"w1": (16, 256), "w2": (256, 16)}.items():
        weights = np.random.default_rng(0).standard_normal(shape, np.float32) / 16
        graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    opset = onnx.helper.make_opsetid("", 21)
    onnx.save(onnx.helper.make_model(graph, ir_version=10, opset_imports=[opset]), path)


def _export_slow(path):
    """Several milliseconds of matrix products, with next to nothing to copy."""
    import onnx

    steps = " ".join(f"p{i} = MatMul(h{i}, w) h{i + 1} = Tanh(p{i})" for i in range(7))
    graph = onnx.parser.parse_graph(f"""slow (float[4096, 1] x) => (float[1, 1] y) {{
        h0 = Mul(x, w) {steps} y = ReduceMean(h7) }}""")
    weights = np.random.default_rng(0).standard_normal((4096, 4096), np.float32) / 64
    graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    opset = onnx.helper.make_opsetid("", 21)
    onnx.save(onnx.helper.make_model(graph, ir_version=10, opset_imports=[opset]), path)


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

    from trt_async.backends.base import LoadOptions
    from trt_async.backends.nvidia.building import build_file
    from trt_async.backends.nvidia.library import find_library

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
    if sys.argv[1:]:
        _make(sys.argv[1])
    else:
        makers = [subprocess.Popen([sys.executable, "-m", __spec__.name, name]) for name in SHAPES]
        sys.exit(max([maker.wait() for maker in makers]))
