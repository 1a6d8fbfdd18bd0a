"""One inference request, from its message to its response, on a call or on a stream."""

from collections.abc import Awaitable, Callable

from trt_async.serving.grpc import messages
from trt_async.serving.grpc.call import Call
from trt_async.serving.grpc.room import Room
from trt_async.serving.interface import Models
from trt_async.serving.refusal_counts import count_refusal
from trt_async.serving.trace_context import trace_headers


async def respond(
    models: Models,
    request: messages.Request,
    call: Call,
    room: Room,
    client_waits: Callable[[], Awaitable[bool]],
) -> bytes:
    """Take room for the request and its answer, and only then run it.

    A step of a sequence gets as far as ``infer`` without waiting, so steps keep their order.
    """
    inference = request.inference
    try:
        room.take(request.size, inference.model)
        room.take_for_answer((await models.expect(inference)).nbytes)
    except BaseException as error:
        count_refusal(models.refused, error)
        raise
    inference.trace = trace_headers(call.metadata)
    if inference.sequence_id:
        inference.client_waits = client_waits
    response = messages.encode(
        request, await models.infer(inference), models, streamed=call.is_stream
    )
    room.hold_response(response)
    return response
