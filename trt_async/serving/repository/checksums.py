"""Triton's ``checksum`` agent, which is the only repository agent that needs no code of its own."""

import hashlib
from functools import partial
from pathlib import Path

from trt_async.errors import InvalidModel
from trt_async.serving.repository import files
from trt_async.serving.repository.config import Message


def verify(folder: Path, config: Message) -> None:
    """A parameter has a key such as ``MD5:1/model.onnx``, and that file's digest as its value."""
    for agent in config.model_repository_agents.agents:
        if agent.name != "checksum":
            raise InvalidModel(
                f"the repository agent {agent.name!r} is refused: only 'checksum' is supported"
            )
        for key, expected in sorted(agent.parameters.items()):
            algorithm, _, name = key.partition(":")
            if algorithm.lower() != "md5":
                raise InvalidModel(f"a checksum's key is spelt MD5:1/model.onnx, got {key!r}")
            path = files.inside(folder, name, f"the checksum {key!r}")
            with files.opened(path) as file:
                digest = hashlib.file_digest(file, partial(hashlib.md5, usedforsecurity=False))
            if (found := digest.hexdigest()) != expected.lower():
                raise InvalidModel(f"the MD5 checksum of {path} is {found}, expected {expected!r}")
