"""Triton's generate extension: one response as JSON, or any number as server-sent events."""

from functools import partial

import anyio

from trt_async.errors import Closed, Error, InvalidInput, InvalidType, Overloaded
from trt_async.serving.answers import learn
from trt_async.serving.http import flat_json, inference, messages
from trt_async.serving.http.exchanges import BUSY, INFERRING, Exchange, Parts, Reply
from trt_async.serving.http.messages import Envelope
from trt_async.serving.http.refusals import refusal
from trt_async.serving.interface import Answer, Inference, ModelInfo, Models

_read = partial(inference.read, flat_json.decode)


async def generate(
    models: Models, max_body: int, exchange: Exchange, model: str, version: int
) -> Reply:
    envelope, request = await _read(models, max_body, exchange, model, version)
    responses: list[Answer | Error] = []

    async def respond(response: Answer | Error) -> None:
        responses.append(response)
        if len(responses) > 1 or isinstance(response, Error):
            scope.cancel()  # It might never end by itself.
            await anyio.lowlevel.checkpoint()

    with anyio.CancelScope() as scope:
        request.respond = respond if envelope.info.decoupled else None
        if _is_response(last := await models.infer(request), envelope.info):
            responses.append(last)
    exchange.enter(BUSY)
    match responses:
        case [Answer() as answer]:
            exchange.hold(0)
            return 200, messages.JSON, await _encoded(exchange, envelope, answer)
        case [*_, Error() as error]:
            return refusal(error, model)
    raise InvalidInput(
        f"it gave {'several responses' if responses else 'no response'}, and generate needs "
        "exactly one. Use generate_stream."
    )


async def generate_stream(
    models: Models, max_body: int, exchange: Exchange, model: str, version: int
) -> Reply:
    """The reply has the last event, if there is one."""
    envelope, request = await _read(models, max_body, exchange, model, version)
    if envelope.info.decoupled:
        request.respond = partial(_send, exchange, envelope, request)
    exchange.watch()  # Events may follow each other too quickly for the watchdog to do this.
    try:
        last = await models.infer(request)
    except Error as error:
        exchange.has_events |= not _is_refusal(error, envelope.info)
        raise
    finally:
        request.respond = None  # It refers to the request, which would linger.
    exchange.enter(BUSY)
    exchange.hold(0)
    exchange.has_events = True
    if not _is_response(last, envelope.info):
        return 200, (), ()
    return 200, (), await _encoded(exchange, envelope, last)


async def _send(
    exchange: Exchange, envelope: Envelope, request: Inference, response: Answer | Error
) -> None:
    """The model waits for this. As in Triton, an error is an event, and more may follow it."""
    held, exchange.has_events = exchange.held, True
    try:
        if isinstance(response, Error):
            status, _, parts = refusal(response, exchange.model)
        else:
            if request.expected and not request.expected.exact:
                learn(request.expected, response.outputs)
            status, parts = 200, await _encoded(exchange, envelope, response)
    except Error as error:
        status, _, parts = refusal(error, exchange.model)
    await exchange.send_event(status, parts)
    exchange.hold(held)
    exchange.enter(INFERRING)


async def _encoded(exchange: Exchange, envelope: Envelope, answer: Answer) -> Parts:
    exchange.hold_more(inference.size_of(answer, envelope))
    return await flat_json.encode(envelope, answer, exchange.hold_more)


def _is_response(last: Answer, info: ModelInfo) -> bool:
    return not (info.decoupled and last.is_only_the_end)


def _is_refusal(error: Error, info: ModelInfo) -> bool:
    """Whether the model never ran, for which Triton answers with plain JSON and not an event.

    A Python model may give any error, but the inputs that it would refuse have been checked here.
    """
    is_invalid = info.kind == "engine" and isinstance(error, InvalidInput | InvalidType)
    return is_invalid or isinstance(error, Overloaded | Closed)
