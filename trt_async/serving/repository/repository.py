"""A folder of models, each with numbered versions and perhaps a ``config.pbtxt``."""

import os
from dataclasses import replace
from pathlib import Path

from trt_async.errors import InvalidInput, InvalidModel
from trt_async.serving.interface import NotFound
from trt_async.serving.models.fingerprints import fingerprint
from trt_async.serving.models.spec import ModelSpec, Unreadable
from trt_async.serving.repository import checksums, files
from trt_async.serving.repository.config import CONFIG_FILE, read_config
from trt_async.serving.repository.overrides import overridden
from trt_async.serving.repository.specs import check_complete, spec_of, versions_of

_DEEPEST = 4  # Enough for 1/model.onnx/weights/file.
_NOT_MODELS = {"lost+found", "__MACOSX"}  # A fresh volume has one, and a zip from a Mac the other.


class Repository:
    """Each call looks at the disk afresh, and may block.

    Without ``auto_complete``, a configuration must declare its model's tensors, and requests are
    batched only if it says so.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        auto_complete: bool = True,
        allow_python: bool = False,
    ) -> None:
        self._allow_python = allow_python
        self._auto_complete = auto_complete
        self.path = Path(path).absolute()
        self.names()
        if os.path.isfile(self.path / CONFIG_FILE):
            raise InvalidModel(
                f"{self.path} has a {CONFIG_FILE}, so it is one model. The repository is the "
                "folder above it."
            )

    def names(self) -> list[str]:
        folders = files.folders_in(self.path)
        return [name for name in folders if name.isprintable() and name not in _NOT_MODELS]

    def read(self, name: str, override: str = "") -> list[ModelSpec]:
        """Return a spec for each version to serve, in ascending order."""
        folder = self._folder(name)
        config_file = folder / CONFIG_FILE if os.path.lexists(folder / CONFIG_FILE) else None
        specs, version, place = [], 0, str(config_file or folder)
        try:
            config = read_config(config_file)
            if override:
                place, config_file = "the load request's configuration", None
                config = overridden(folder, config, override)
            if not self._auto_complete:
                check_complete(config)
            versions = versions_of(folder, config)
            checksums.verify(folder, config)
            for version in versions:
                specs.append(spec_of(folder, version, config, config_file))
                if specs[-1].python and not self._allow_python:
                    raise InvalidModel(
                        "it is a Python model, whose code would run with all of the server's "
                        "rights. If you trust the repository, pass --allow-python-models."
                    )
        except (InvalidInput, InvalidModel) as error:
            message = f"model {name!r}, in {place}: {error}"
            raise Unreadable(_presentable(message), version) from error
        if self._auto_complete:
            return specs
        return [_as_it_stands(spec) for spec in specs]

    def fingerprint(self, name: str) -> str:
        """A value that changes when any of the model's files does. The files are not read."""
        return fingerprint(self._folder(name), _DEEPEST, hidden=False)

    def _folder(self, name: str) -> Path:
        """A client chooses the name, so it is found in the listing, and not taken as a path."""
        if name not in self.names():
            raise NotFound(f"the repository has no model {name[:200]!r}")
        return self.path / name


def _as_it_stands(spec: ModelSpec) -> ModelSpec:
    python = spec.python and replace(spec.python, completed=None)
    return replace(spec, joined=bool(spec.joined), python=python)


def _presentable(message: str) -> str:
    """Escape and shorten a message, which may quote any file, for terminals and gRPC's trailers."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in message)
    return text if len(text) <= 1500 else f"{text[:1000]} ... {text[-400:]}"
