"""The models behind the transports, in the process that has the GPU."""

from trt_async.serving.models.served import ServedModels, of_engines
from trt_async.serving.models.spec import ModelSpec

__all__ = ["ModelSpec", "ServedModels", "of_engines"]
