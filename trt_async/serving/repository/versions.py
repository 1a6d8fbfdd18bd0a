"""Which versions of a model to serve, and the file of each."""

import os
import re
from pathlib import Path

from trt_async.errors import InvalidModel
from trt_async.serving.repository import files
from trt_async.serving.repository.config import Message

#: For each of Triton's backends whose models we run, its platform and its usual file.
BACKENDS = {
    "tensorrt": ("tensorrt_plan", "model.plan"),
    "onnxruntime": ("onnxruntime_onnx", "model.onnx"),
    "python": ("", "model.py"),
}
ENSEMBLE = "ensemble"  # A platform, which has neither a backend nor a file.


_EXPORTS = {
    "pytorch": 'torch.onnx.export(model, example_inputs, "model.onnx")',
    "tensorflow": "python -m tf2onnx.convert --saved-model model.savedmodel --output model.onnx",
}


def backend_of(config: Message) -> str | None:
    """The backend that the configuration names as ``backend`` or ``platform``, if any."""
    platforms = {platform: backend for backend, (platform, _) in BACKENDS.items() if platform}
    platforms[ENSEMBLE] = ENSEMBLE
    for field, known in (("backend", BACKENDS), ("platform", platforms)):
        if (asked := getattr(config, field)) and asked not in known:
            raise InvalidModel(
                f"{field} {asked!r} is refused: only {', '.join(known)} are supported. "
                + _how_to_export(asked)
            )
    backend: str | None = platforms.get(config.platform)
    if backend and config.backend not in ("", backend):
        raise InvalidModel(f"platform {config.platform!r} is not of backend {config.backend!r}")
    if config.HasField("ensemble_scheduling") and backend != ENSEMBLE:
        raise InvalidModel(f'ensemble_scheduling needs platform: "{ENSEMBLE}"')
    return backend or config.backend or None


def _how_to_export(backend_or_platform: str) -> str:
    if (command := _EXPORTS.get(backend_or_platform.partition("_")[0])) is None:
        return "Export the model to ONNX, or wrap it in a Python model."
    return (
        f"Export the model to ONNX with `{command}`, put that file in the version's folder, and "
        'set backend: "onnxruntime" with no platform. Or call it from a model.py, with '
        'backend: "python" and --allow-python-models.'
    )


def versions_to_serve(folder: Path, config: Message) -> list[int]:
    """As in Triton, a specific version that has no folder is passed over."""
    folders = files.folders_in(folder)
    present = sorted(int(name) for name in folders if re.fullmatch(r"0|[1-9][0-9]{0,17}", name))
    policy = config.version_policy
    if not present and config.platform == ENSEMBLE:
        raise InvalidModel(
            f"there is no version. An ensemble needs a folder for one, though it is empty: make "
            f"{folder / '1'}. Git keeps such a folder only if it has a file in it."
        )
    if not present:
        raise InvalidModel(
            "there is no version. Put the model's file in a folder that is named by a number "
            f"with no leading zero, as {folder / '1' / 'model.onnx'}."
        )
    match policy.WhichOneof("policy_choice"):
        case "latest":
            chosen = present[max(len(present) - policy.latest.num_versions, 0) :]
        case "specific":
            chosen = [version for version in present if version in policy.specific.versions]
        case _:
            chosen = present
    if not chosen:
        raise InvalidModel(f"version_policy chooses none of the versions, which are {present}")
    if 0 in chosen:
        raise InvalidModel(f"versions begin at 1, so give {folder / '0'} another number")
    return chosen


def model_file(folder: Path, backend: str | None, filename: str) -> Path:
    """Find the model in a version's folder. An ONNX model with external weights may be a folder."""
    usual = [file for name, (_, file) in BACKENDS.items() if backend in (None, name)]
    wanted = [filename] if filename else usual
    for name in wanted:
        path = files.inside(folder, name, "default_model_filename")
        if os.path.lexists(path):
            return path / "model.onnx" if os.path.isdir(path) else path
    raise InvalidModel(
        f"{folder} has no {' or '.join(wanted)}. Only plans, ONNX files and Python models are "
        "served, and one with another name needs default_model_filename."
    )
