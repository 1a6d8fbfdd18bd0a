"""TensorRT's tensors need distinct names, so its parser renames an input that is also an output."""

from collections.abc import Collection

_PREFIX = "__"


def input_names(inputs: Collection[str], outputs: Collection[str]) -> dict[str, str]:
    """Map the ONNX file's name for each input to TensorRT's, such as ``s`` to ``__s``."""
    renamed = {_PREFIX + name: name for name in outputs}
    return {renamed.get(name, name): name for name in inputs}
