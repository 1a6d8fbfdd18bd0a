"""The only code that imports TensorRT, CUDA or ONNX Runtime, and then only when asked to."""

from trt_async.backends.base import Backend
from trt_async.errors import InvalidInput, Unavailable

BACKENDS = ("tensorrt", "dry-run")


def open_backend(name: str, device: int = 0) -> Backend:
    if name not in BACKENDS:
        raise InvalidInput(f"the backend is 'tensorrt' or 'dry-run', got {name!r}")
    try:
        if name == "dry-run":
            from trt_async.backends.dry_run.backend import DryRunBackend

            return DryRunBackend()
        from trt_async.backends.nvidia.backend import TensorRTBackend

        return TensorRTBackend(device)
    except ImportError as error:
        extra = "'dry-run' extra" if name == "dry-run" else "'cu12', 'cu13' or 'rtx' extra"
        other = "" if name == "dry-run" else " With no GPU, use the dry-run backend."
        raise Unavailable(
            f"the {name} backend needs trt-async's {extra}: {error}.{other}"
        ) from error


def why_no_gpu() -> str | None:
    """What keeps the ``tensorrt`` backend from opening, or None if nothing does."""
    try:
        open_backend("tensorrt")
    except Unavailable as error:
        return str(error)
    return None
