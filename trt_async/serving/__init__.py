"""Engines over HTTP, in the Open Inference Protocol. Needs the ``serve`` extra."""

from trt_async.serving.app import InferenceApp

__all__ = ["InferenceApp"]
