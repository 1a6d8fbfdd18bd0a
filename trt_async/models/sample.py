"""The built-in models. The chief one is a 256→256→16 perceptron with seeded weights."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_async.models.onnx_writer import Node, encode_model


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
    nodes: list[Node] = [
        ("Gemm", ["x", "w1", "b1"], "hidden"),
        ("Relu", ["hidden"], "active"),
        ("Gemm", ["active", "w2", "b2"], "y"),
    ]
    x, y = ("float32", (rows, 256)), ("float32", (rows, 16))
    Path(path).write_bytes(encode_model("perceptron", {"x": x}, {"y": y}, nodes, _weights()))


def save_layered(path: Path) -> None:
    """Products keep its layers from being fused. Each row of its tensor ``shares`` sums to 1."""
    nodes: list[Node] = [
        ("MatMul", ["x", "w1"], "first"),
        ("Softmax", ["first"], "shares"),
        ("MatMul", ["shares", "w2"], "second"),
        ("Sqrt", ["second"], "root"),
        ("MatMul", ["root", "w3"], "third"),
        ("Softmax", ["third"], "y"),
    ]
    random = np.random.default_rng(0)
    weights = {name: random.random((64, 64), np.float32) / 8 for name in ("w1", "w2", "w3")}
    x = ("float32", (8, 64))
    path.write_bytes(encode_model("layered", {"x": x}, {"y": x}, nodes, weights))


def save_nonzero(path: Path) -> None:
    """The shape of its output depends on the data."""
    x, y = ("float32", (4,)), ("int64", (1, "count"))
    path.write_bytes(encode_model("nonzero", {"x": x}, {"y": y}, [("NonZero", ["x"], "y")], {}))


def save_unknown(path: Path) -> None:
    """Its one operator does not exist."""
    x = ("float32", (4,))
    path.write_bytes(encode_model("unknown", {"x": x}, {"y": x}, [("Unknown", ["x"], "y")], {}))
