"""Triton's gRPC service and the standard health service. Needs the ``triton`` extra."""

from trt_async.serving.grpc.server import serving_grpc

__all__ = ["serving_grpc"]
