"""The inference endpoint. This is the hot path."""

from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from trt_async.events import Shape
from trt_async.serving import protocol
from trt_async.serving.classification import answered_by, check_step
from trt_async.serving.http import bodies, compression, messages
from trt_async.serving.http.exchanges import BUSY, INFERRING, Exchange, Headers, Reply
from trt_async.serving.interface import (
    RESPONSE_WINDOW,
    Answer,
    Inference,
    ModelInfo,
    Models,
    Tensor,
    TooLarge,
)
from trt_async.serving.protocol import TEXT_OUT, room_for_answer
from trt_async.serving.strings import BYTES
from trt_async.serving.trace_context import TraceHeaders, trace_headers

_TEXT_IN = 64  # Bytes of JSON that a value may take: every digit of a double, deeply indented.

_Decode = Callable[
    [bytes, int | None, ModelInfo, messages.Take],
    Awaitable[tuple[messages.Envelope, dict[str, Tensor]]],
]


class Precedent(Struct, frozen=True, gc=False):
    """What holds for any request to the same model that has the same head and the same JSON."""

    envelope: messages.Envelope
    request: Inference  # It has no inputs.
    room: int  # Its bytes of the budget.
    #: If the answer has just these outputs, it is ``headers``, ``text`` and then their bytes.
    outputs: list[tuple[str, np.dtype[Any], Shape]]
    headers: Headers
    text: bytes


async def read(
    decode: _Decode, models: Models, max_body: int, exchange: Exchange, model: str, version: int
) -> tuple[messages.Envelope, Inference]:
    """Read a request, and take room for its answer. Pass it to ``Models.infer`` at once."""
    info = models.find(model, version)
    exchange.model = model
    headers = exchange.headers
    json_size = bodies.size_in(headers, bodies.JSON_SIZE)
    body = await bodies.read(exchange, min(body_limit(info, json_size), max_body))

    exchange.enter(INFERRING)
    info = models.find(model, version)
    while True:  # The model may be replaced during the upload, or at any wait in this loop.
        envelope, inputs = await decode(body, json_size, info, exchange.take)
        request = Inference(model, version, inputs, envelope.named, **envelope.fields)
        # JSON text is larger than its tensors, and need not wait in the queue.
        given = exchange.held - (len(body) if json_size is None else 0)
        expected = await models.expect(request)
        room = room_for_answer(expected, envelope.outputs, exchange.budget.limit - given)
        if info.decoupled:
            room += RESPONSE_WINDOW + protocol.room_for_steps(info, expected)
        if (needed := given + room) > exchange.budget.limit:
            raise TooLarge(
                f"it needs {given:,} bytes for its inputs and {room:,} for its answer, "
                f"and the server's budget is {exchange.budget.limit:,}"
            )
        if needed > exchange.held:
            await exchange.take(needed - exchange.held)
        read_for, info = info, models.find(model, version)
        if info is read_for or _reads_alike(info, read_for):
            break
        exchange.hold(len(body))
    del body
    if needed < exchange.held:
        exchange.hold(needed)
    request.id = envelope.id or headers.get(b"x-request-id", b"").decode("latin-1")
    if b"traceparent" in headers:
        request.trace = _trace_of(exchange)
    if request.sequence_id:
        for name, form in envelope.outputs.items():
            check_step(info, name, form.classes)
        exchange.watch()
        request.client_waits = exchange.client_waits
    exchange.uncounted = False
    return (envelope if envelope.info is info else replace(envelope, info=info)), request


async def infer(
    models: Models, max_body: int, exchange: Exchange, model: str, version: int
) -> Reply:
    envelope, request = await read(messages.decode, models, max_body, exchange, model, version)
    return await reply_with(models, exchange, envelope, request, await models.infer(request))


async def reply_with(
    models: Models,
    exchange: Exchange,
    envelope: messages.Envelope,
    request: Inference,
    answer: Answer,
) -> Reply:
    exchange.enter(BUSY)
    request.inputs.clear()
    info = answered_by(models, envelope.info, answer)
    if envelope.has_text:  # That is written over several turns of the loop, so it counts now.
        exchange.hold(size_of(answer, envelope))
    about, parts = await messages.encode(info, envelope, answer, exchange.hold_more)
    if exchange.on_precedent and _sets_precedent(exchange, envelope, request, answer):
        tensors = [(name, answer.outputs[name]) for name in envelope.named or answer.outputs]
        outputs = [(name, tensor.dtype, tensor.shape) for name, tensor in tensors]
        text = b"".join(parts[: len(parts) - len(outputs)])
        exchange.on_precedent(Precedent(envelope, request, exchange.held, outputs, about, text))
    if accepted := exchange.headers.get(b"accept-encoding"):
        size = sum(map(len, parts))
        if coding := compression.choose(accepted, size, text=about is messages.JSON):
            del answer
            exchange.hold(size)
            if exchange.try_to_take(size):  # Without room for a second copy, it goes as it is.
                about += ((b"content-encoding", coding),)
                parts = await compression.compress(parts, coding)
    return 200, about, parts


def _sets_precedent(
    exchange: Exchange, envelope: messages.Envelope, request: Inference, answer: Answer
) -> bool:
    """It does not if anything depends on the tensors' values, or is this request's own."""
    return not (
        not envelope.text
        or (request.id or envelope.id is not None or request.sequence_id or request.trace)
        or any(form.classes or not form.binary for form in envelope.outputs.values())
        or b"content-encoding" in exchange.headers
        or compression.choose(exchange.headers.get(b"accept-encoding", b""), 0, text=False)
        or answer.version != envelope.info.version
        or answer.outputs.keys() != envelope.outputs.keys()  # A Python model may leave some out.
        or answer.parameters
    )


def body_limit(info: ModelInfo, json_size: int | None) -> int:
    """The limit is generous, so that a slightly large request gets an error that names the axis."""
    binary = 2 * (info.max_input_bytes + protocol.MAX_ENVELOPE)
    if json_size is not None and json_size <= protocol.MAX_ENVELOPE:
        return binary
    narrowest = min([spec.dtype.itemsize for spec in info.inputs.values()], default=1)
    text = info.max_input_bytes // narrowest * _TEXT_IN + 2 * protocol.MAX_ENVELOPE
    return text if json_size is None else min(text, json_size + binary)


def _reads_alike(one: ModelInfo, other: ModelInfo) -> bool:
    same_tensors = (one.inputs, one.outputs) == (other.inputs, other.outputs)
    return same_tensors and one.decoupled == other.decoupled


def _trace_of(exchange: Exchange) -> TraceHeaders | None:
    """This reads the fields, because ``exchange.headers`` has only one of a repeated header."""
    return trace_headers(
        (name.decode("latin-1"), value.decode("latin-1"))
        for name, value in exchange.fields
        if name.startswith(b"trace")
    )


def size_of(answer: Answer, envelope: messages.Envelope) -> int:
    size = 0
    for name, tensor in answer.outputs.items():
        form = envelope.outputs.get(name, envelope.usual)
        size += tensor.nbytes
        if not (form.binary or form.classes or tensor.dtype == BYTES):
            size += tensor.size * TEXT_OUT
    return size
