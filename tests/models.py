"""Small ONNX models, written in ONNX's own text form."""

import numpy as np
import onnx

DOUBLE = "double (float[n, 4] x) => (float[n, 4] y) { y = Add(x, x) }"
ROWS = {"x": ((1, 4), (2, 4), (16, 4))}


def save(folder, text, name="model.onnx", opset=21, **weights):
    graph = onnx.parser.parse_graph("_" + text.strip())  # A graph's name must be no keyword.
    graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    opsets = [onnx.helper.make_opsetid("", opset)]
    path = folder / name
    onnx.save(onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets), path)
    return path


def rows(count, seed=0):
    """An input for DOUBLE that no other seed shares."""
    return np.random.default_rng(seed).random((count, 4), np.float32)
