"""The built-in model: a 256→256→16 perceptron with seeded weights and a dynamic batch."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_async.errors import Unavailable


def _weights() -> dict[str, NDArray[np.float32]]:
    random = np.random.default_rng(0)
    shapes = {"w1": (256, 256), "b1": (256,), "w2": (256, 16), "b2": (16,)}
    return {name: random.normal(0, 1 / 16, s).astype(np.float32) for name, s in shapes.items()}


def perceptron(x: NDArray[Any]) -> NDArray[Any]:
    """What the model should answer."""
    w = _weights()
    answer: NDArray[Any] = np.maximum(x @ w["w1"] + w["b1"], 0) @ w["w2"] + w["b2"]
    return answer


def save_perceptron(path: str | os.PathLike[str], rows: int | str = "rows") -> None:
    try:
        import onnx
    except ImportError as error:
        raise Unavailable("the built-in model needs trt-async's 'dry-run' extra") from error

    graph = onnx.parser.parse_graph(f"""
        perceptron (float[{rows}, 256] x) => (float[{rows}, 16] y) {{
            hidden = Gemm(x, w1, b1)
            active = Relu(hidden)
            y = Gemm(active, w2, b2)
        }}""")
    graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in _weights().items())
    opset = onnx.helper.make_opsetid("", 21)  # Newer than this, ONNX Runtime may refuse.
    onnx.save(onnx.helper.make_model(graph, ir_version=10, opset_imports=[opset]), path)
