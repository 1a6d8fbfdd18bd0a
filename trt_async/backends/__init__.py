"""The only code that imports TensorRT, CUDA or ONNX Runtime, and then only when asked to."""

from trt_async.backends.base import Backend
from trt_async.backends.nvidia.compatibility import require_linux, what_to_install
from trt_async.errors import InvalidInput, Unavailable

BACKENDS = ("tensorrt", "dry-run")


def open_backend(name: str, device: int = 0) -> Backend:
    if name not in BACKENDS:
        raise InvalidInput(f"the backend is 'tensorrt' or 'dry-run', got {name!r}")
    try:
        if name == "dry-run":
            from trt_async.backends.dry_run.backend import DryRunBackend

            return DryRunBackend()
        require_linux()
        from trt_async.backends.nvidia.backend import TensorRTBackend

        return TensorRTBackend(device)
    except ImportError as error:
        if name == "dry-run":
            raise Unavailable(
                f"the dry-run backend needs trt-async's 'dry-run' extra: {error}."
            ) from error
        raise lacks_gpu_packages(error) from error


def lacks_gpu_packages(error: ImportError) -> Unavailable:
    missing = isinstance(error, ModuleNotFoundError)
    what = "are not installed" if missing else f"do not load ({error})"
    return Unavailable(
        f"the packages for running on a GPU {what}. {what_to_install()} "
        "With no GPU, use the dry-run backend."
    )


def why_no_gpu() -> str | None:
    """What keeps the ``tensorrt`` backend from opening, or None if nothing does."""
    try:
        open_backend("tensorrt")
    except Unavailable as error:
        return str(error)
    return None
