"""Every endpoint but inference: health, metadata, statistics and the repository."""

from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST

from trt_async.errors import InvalidInput
from trt_async.serving import parameters, protocol
from trt_async.serving.http import bodies, messages
from trt_async.serving.http.exchanges import Exchange, Reply
from trt_async.serving.interface import Models, NotFound, TooLarge


class _Control(msgspec.Struct):
    ready: bool = False
    parameters: dict[str, Any] | None = None


class Endpoints:
    """Each method takes the model and version from the path, or "" and 0 if it has none."""

    def __init__(self, models: Models) -> None:
        self._models = models

    async def live(self, exchange: Exchange, model: str, version: int) -> Reply:
        # Only a restart recovers from a fault of the GPU, and failing this probe causes one.
        return _probe("live", await self._models.is_live())

    async def ready(self, exchange: Exchange, model: str, version: int) -> Reply:
        return _probe("ready", await self._models.is_ready())

    async def model_ready(self, exchange: Exchange, model: str, version: int) -> Reply:
        self._models.find(model, version)
        return _probe("ready", await self._models.is_ready(model, version), name=model)

    async def metadata(self, exchange: Exchange, model: str, version: int) -> Reply:
        return _json(protocol.server_metadata())

    async def model_metadata(self, exchange: Exchange, model: str, version: int) -> Reply:
        return _json(protocol.model_metadata(self._models, model, version))

    async def config(self, exchange: Exchange, model: str, version: int) -> Reply:
        return _json(self._models.find(model, version).config)

    async def statistics(self, exchange: Exchange, model: str, version: int) -> Reply:
        try:
            return _json({"model_stats": await self._models.statistics(model, version)})
        except NotFound as error:  # For this endpoint only, Triton answers 400 and not 404.
            raise InvalidInput(str(error)) from error

    async def index(self, exchange: Exchange, model: str, version: int) -> Reply:
        return _json(await self._models.index(ready_only=(await _control(exchange)).ready))

    async def load(self, exchange: Exchange, model: str, version: int) -> Reply:
        try:
            config = parameters.load_config(model, (await _control(exchange)).parameters)
        except TooLarge as error:
            raise TooLarge(f"model {model!r} loads only from the repository, and {error}") from None
        await self._models.load(model, config)
        return 200, (), ()

    async def unload(self, exchange: Exchange, model: str, version: int) -> Reply:
        given = (await _control(exchange)).parameters
        await self._models.unload(model, parameters.unloads_dependents(given))
        return 200, (), ()

    async def verdicts(self, exchange: Exchange, model: str, version: int) -> Reply:
        report = await self._models.verdicts()
        return 200, messages.JSON, [report.encode()]

    async def metrics(self, exchange: Exchange, model: str, version: int) -> Reply:
        page = await self._models.metrics()
        return 200, ((b"content-type", CONTENT_TYPE_LATEST.encode()),), [page]


async def _control(exchange: Exchange) -> _Control:
    body = await bodies.read(exchange, protocol.MAX_ENVELOPE)
    try:
        return msgspec.json.decode(body.strip() or b"{}", type=_Control)
    except messages.NOT_JSON as error:
        raise InvalidInput(f"not a request to the repository: {error}") from None


def _json(content: object, status: int = 200) -> Reply:
    return status, messages.JSON, [msgspec.json.encode(content)]


def _probe(question: str, answer: bool, **more: str) -> Reply:
    """The protocol says no with a 4xx status."""
    return _json({**more, question: answer}, 200 if answer else 400)
