"""Reads a Triton model repository. It loads nothing, and runs no code that it finds there."""

from trt_async.serving.repository.repositories import Repositories
from trt_async.serving.repository.repository import Repository

__all__ = ["Repositories", "Repository"]
