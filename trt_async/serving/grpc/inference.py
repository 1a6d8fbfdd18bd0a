"""One inference request, from its decoding to its answer, on a call or on a stream."""

from collections.abc import Awaitable, Callable

from trt_async.serving.grpc import messages
from trt_async.serving.grpc.call import Call
from trt_async.serving.grpc.room import Room
from trt_async.serving.interface import RESPONSE_WINDOW, Answer, Models
from trt_async.serving.protocol import room_for_steps
from trt_async.serving.refusal_counts import count_refusal
from trt_async.serving.trace_context import trace_headers


async def run(
    models: Models,
    request: messages.Request,
    call: Call,
    room: Room,
    client_waits: Callable[[], Awaitable[bool]],
) -> Answer:
    """Take room for the answer, and only then run the request.

    A step of a sequence gets as far as ``infer`` without waiting, so steps keep their order.
    """
    inference = request.inference
    try:
        room.take_for_answer(expected := await models.expect(inference))
        if inference.respond:
            room.take(RESPONSE_WINDOW + room_for_steps(request.info, expected), inference.model)
    except BaseException as error:
        count_refusal(models.refused, error)
        raise
    inference.trace = trace_headers(call.metadata)
    if inference.sequence_id:
        inference.client_waits = client_waits
    return await models.infer(inference)
