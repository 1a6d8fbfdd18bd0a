"""Engines over HTTP, in the Open Inference Protocol. Needs the ``serve`` extra."""

from trt_async.serving.http.app import InferenceApp

__all__ = ["InferenceApp"]
