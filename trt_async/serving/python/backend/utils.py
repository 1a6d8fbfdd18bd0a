"""What a model imports as ``triton_python_backend_utils``."""

import os
from collections.abc import Iterable
from typing import Any

from . import messages, requests, senders
from .config import (
    ModelConfig,
    get_input_config_by_name,
    get_output_config_by_name,
    using_decoupled_model_transaction_policy,
)
from .errors import TritonError, TritonModelException
from .link import link
from .logger import Logger
from .metrics import MetricFamily
from .requests import InferenceRequest, InferenceTrace, PreferredMemory
from .responses import InferenceResponse
from .tensors import (
    TRITON_STRING_TO_NUMPY,
    Tensor,
    deserialize_bytes_tensor,
    numpy_to_triton_type,
    serialize_byte_tensor,
    triton_string_to_numpy,
    triton_to_numpy_type,
)
from .texts import plain

__all__ = [
    "TRITONSERVER_MEMORY_CPU",
    "TRITONSERVER_MEMORY_GPU",
    "TRITONSERVER_REQUEST_FLAG_SEQUENCE_END",
    "TRITONSERVER_REQUEST_FLAG_SEQUENCE_START",
    "TRITONSERVER_REQUEST_RELEASE_ALL",
    "TRITONSERVER_REQUEST_RELEASE_RESCHEDULE",
    "TRITONSERVER_RESPONSE_COMPLETE_FINAL",
    "TRITON_STRING_TO_NUMPY",
    "InferenceRequest",
    "InferenceResponse",
    "InferenceTrace",
    "Logger",
    "MetricFamily",
    "ModelConfig",
    "PreferredMemory",
    "Tensor",
    "TritonError",
    "TritonModelException",
    "deserialize_bytes_tensor",
    "get_input_config_by_name",
    "get_input_tensor_by_name",
    "get_model_dir",
    "get_output_config_by_name",
    "get_output_tensor_by_name",
    "is_model_ready",
    "load_model",
    "numpy_to_triton_type",
    "serialize_byte_tensor",
    "triton_string_to_numpy",
    "triton_to_numpy_type",
    "unload_model",
    "using_decoupled_model_transaction_policy",
]

TRITONSERVER_MEMORY_CPU = requests.MemoryType.CPU
TRITONSERVER_MEMORY_GPU = requests.MemoryType.GPU
TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = messages.SEQUENCE_START
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = messages.SEQUENCE_END
TRITONSERVER_REQUEST_RELEASE_ALL = requests.RELEASE_ALL
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = requests.RELEASE_RESCHEDULE
TRITONSERVER_RESPONSE_COMPLETE_FINAL = senders.FINAL

#: The variable that names the version's folder. The processes that a model starts inherit it.
_MODEL_DIR = "TRITON_MODEL_DIR"


def __getattr__(name: str) -> Any:
    raise AttributeError(
        f"trt-async's triton_python_backend_utils has no {name!r}. Its manual lists what it has."
    )


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return _named(inference_request.inputs(), name)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return _named(inference_response.output_tensors(), name)


def get_model_dir() -> str:
    """The version's folder."""
    return os.environ[_MODEL_DIR]


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    return bool(link.ask("is_ready", plain(model_name), int(model_version or 0)))


def load_model(model_name: str, config: str = "", files: object = None) -> None:
    if files:
        raise TritonModelException("a model loads only from the repository, so files is refused")
    link.ask("load", plain(model_name), plain(config))


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    if unload_dependents:
        raise TritonModelException("trt-async has no unload_dependents. Unload each by its name.")
    link.ask("unload", plain(model_name))


def _named(tensors: Iterable[Tensor], name: str) -> Tensor | None:
    for tensor in tensors:
        if tensor._name == name:
            return tensor
    return None
