"""The models behind the transports, in the process that has the GPU."""

from trt_async.serving.models.spec import ModelSpec

__all__ = ["ModelSpec"]
