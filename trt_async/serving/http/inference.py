"""The inference endpoint. This is the hot path."""

from trt_async.serving import protocol
from trt_async.serving.classification import answered_by, check_step
from trt_async.serving.http import bodies, compression, messages
from trt_async.serving.http.exchanges import BUSY, INFERRING, SMALL, Exchange
from trt_async.serving.interface import Answer, Inference, ModelInfo, Models
from trt_async.serving.protocol import TEXT_OUT, room_for_answer
from trt_async.serving.trace_context import TraceHeaders, trace_headers

_TEXT_IN = 64  # Bytes of JSON that a value may take: every digit of a double, deeply indented.


async def infer(
    models: Models, max_body: int, exchange: Exchange, model: str, version: int
) -> bodies.Reply:
    info = models.find(model, version)
    exchange.model = model
    headers = exchange.headers
    json_size = bodies.size_in(headers, bodies.JSON_SIZE)
    body = await bodies.read(exchange, min(body_limit(info, json_size), max_body))

    exchange.enter(INFERRING)
    info = models.find(model, version)
    while True:  # The model may be replaced during the upload, or while large JSON is read.
        call = await messages.decode(body, json_size, info, exchange.take)
        # JSON text is larger than its tensors, and need not wait in the queue.
        needed = exchange.held - (len(body) if json_size is None else 0)
        # The answer replaces the inputs in the budget.
        asked = Inference(model, version, call.inputs, tuple(call.outputs), **call.scheduling)
        if (size := room_for_answer(await models.expect(asked), call.outputs)) > SMALL:
            needed = max(needed, min(size, exchange.budget.limit))
            if needed > exchange.held:
                await exchange.take(needed - exchange.held)
        read_for, info = info, models.find(model, version)
        if info is read_for or (info.inputs, info.outputs) == (read_for.inputs, read_for.outputs):
            break
        exchange.hold(len(body))
    del body
    if needed < exchange.held:
        exchange.hold(needed)
    request_id = call.id or headers.get(b"x-request-id", b"").decode("latin-1")
    if call.scheduling.get("sequence_id"):
        for name, form in call.outputs.items():
            check_step(info, name, form.classes)
    outputs = tuple(call.outputs) if call.named else None
    trace = _trace_of(exchange) if b"traceparent" in headers else None
    exchange.uncounted = False
    answer = await models.infer(
        Inference(model, version, call.inputs, outputs, request_id, trace=trace, **call.scheduling)
    )

    exchange.enter(BUSY)
    call.inputs.clear()
    info = answered_by(models, info, answer)
    if (size := _size_of(answer, call)) > SMALL:
        exchange.hold(size)
    parts, json_size = await messages.encode(info, call, answer)
    kind = b"application/json" if json_size is None else b"application/octet-stream"
    about = [(b"content-type", kind)]
    if json_size is not None:
        about.append((bodies.JSON_SIZE, b"%d" % json_size))
    if accepted := headers.get(b"accept-encoding"):
        size = sum(map(len, parts))
        if coding := compression.choose(accepted, size, text=json_size is None):
            exchange.hold(exchange.held + size)
            about.append((b"content-encoding", coding))
            return 200, about, await compression.compress(parts, coding)
    return 200, about, parts


def body_limit(info: ModelInfo, json_size: int | None) -> int:
    """The limit is generous, so that a slightly large request gets an error that names the axis."""
    binary = 2 * (info.max_input_bytes + protocol.MAX_ENVELOPE)
    if json_size is not None and json_size <= protocol.MAX_ENVELOPE:
        return binary
    narrowest = min([spec.dtype.itemsize for spec in info.inputs.values()], default=1)
    text = info.max_input_bytes // narrowest * _TEXT_IN + 2 * protocol.MAX_ENVELOPE
    return text if json_size is None else min(text, json_size + binary)


def _trace_of(exchange: Exchange) -> TraceHeaders | None:
    """This reads the ASGI scope, because ``exchange.headers`` has only one of a repeated header."""
    return trace_headers(
        (name.decode("latin-1"), value.decode("latin-1"))
        for name, value in exchange.scope["headers"]
        if name.startswith(b"trace")
    )


def _size_of(answer: Answer, call: messages.Request) -> int:
    size = 0
    for name, tensor in answer.outputs.items():
        form = call.outputs.get(name, call.usual)
        size += tensor.nbytes + (0 if form.binary or form.classes else tensor.size * TEXT_OUT)
    return size
