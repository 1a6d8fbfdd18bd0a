"""Triton's Python models. Each instance is a process, which runs what is in ``backend``."""

from trt_async.serving.python.host import PythonModels

__all__ = ["PythonModels"]
