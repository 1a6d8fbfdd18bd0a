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


def heavy(folder, number, nbytes, name=None):
    """It adds ``number`` to ROWS, by way of weights of about ``nbytes`` that no build can fold."""
    text = """heavy (float[n, 4] x) => (float[n, 4] y) <float low = {0}, float high = {1000}> {
        near = Clip(x, low, high)  places = Cast <to = 7> (near)  found = Gather(w, places)
        y = Add(x, found) }"""
    weights = np.random.default_rng(number).random(nbytes // 4, np.float32)
    weights[:1001] = number
    return save(folder, text, name or f"heavy{number}.onnx", w=weights)
