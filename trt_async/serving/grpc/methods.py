"""The methods besides inference and health. Each gives the fields of its response."""

from collections.abc import Awaitable, Callable
from typing import Any

from trt_async.errors import InvalidInput
from trt_async.serving import parameters
from trt_async.serving.grpc.messages import plain
from trt_async.serving.interface import Models, NotFound, Unsupported
from trt_async.serving.protocol import model_metadata, server_metadata, version_of

Fields = dict[str, Any]
Method = Callable[[Models, Any], Awaitable[Fields]]


async def _model_ready(models: Models, request: Any) -> Fields:
    try:
        number = version_of(request.name, request.version)
        return {"ready": bool(request.name) and await models.is_ready(request.name, number)}
    except NotFound:
        return {"ready": False}


async def _server_metadata(models: Models, request: Any) -> Fields:
    return server_metadata()


async def _model_metadata(models: Models, request: Any) -> Fields:
    return model_metadata(models, request.name, version_of(request.name, request.version))


async def _model_config(models: Models, request: Any) -> Fields:
    return {"config": models.find(request.name, version_of(request.name, request.version)).config}


async def _model_statistics(models: Models, request: Any) -> Fields:
    number = version_of(request.name, request.version)
    try:
        return {"model_stats": await models.statistics(request.name, number)}
    except NotFound as error:  # Triton's status differs in this one method.
        raise InvalidInput(str(error)) from None


async def _repository_index(models: Models, request: Any) -> Fields:
    _check_repository(request)
    return {"models": await models.index(ready_only=request.ready)}


async def _load(models: Models, request: Any) -> Fields:
    _check_repository(request)
    config = parameters.load_config(request.model_name, plain(request.parameters))
    await models.load(_named(request), config)
    return {}


async def _unload(models: Models, request: Any) -> Fields:
    _check_repository(request)
    await models.unload(_named(request), parameters.unloads_dependents(plain(request.parameters)))
    return {}


async def _no_regions(models: Models, request: Any) -> Fields:
    """No shared memory can be registered, but clients routinely list and unregister it."""
    return {}


def _lacking(reason: str) -> Method:
    async def refuse(models: Models, request: Any) -> Fields:
        raise Unsupported(reason)

    return refuse


def _check_repository(request: Any) -> None:
    if request.repository_name:
        raise Unsupported("repository_name is not supported: the server has one repository")


def _named(request: Any) -> str:
    if not request.model_name:
        raise InvalidInput("model_name is empty")
    return str(request.model_name)


_no_shared_memory = _lacking("shared memory is not supported: send tensors in the request")

METHODS: dict[str, Method] = {
    "ModelReady": _model_ready,
    "ServerMetadata": _server_metadata,
    "ModelMetadata": _model_metadata,
    "ModelConfig": _model_config,
    "ModelStatistics": _model_statistics,
    "RepositoryIndex": _repository_index,
    "RepositoryModelLoad": _load,
    "RepositoryModelUnload": _unload,
    "SystemSharedMemoryStatus": _no_regions,
    "SystemSharedMemoryRegister": _no_shared_memory,
    "SystemSharedMemoryUnregister": _no_regions,
    "CudaSharedMemoryStatus": _no_regions,
    "CudaSharedMemoryRegister": _no_shared_memory,
    "CudaSharedMemoryUnregister": _no_regions,
    "TraceSetting": _lacking("Triton's tracing is not supported: use OpenTelemetry, or --log"),
    "LogSettings": _lacking("log settings are not supported: the log is set when serving starts"),
}
