"""ModelStreamInfer. Its requests start in order, run together, and are answered in order."""

import asyncio
from typing import NamedTuple

from tritonclient.grpc import service_pb2

from trt_async.errors import Closed, Error, copy_of
from trt_async.serving import clock
from trt_async.serving.grpc import messages
from trt_async.serving.grpc.call import Call
from trt_async.serving.grpc.calls import ROUND, SLOW, Calls
from trt_async.serving.grpc.statuses import status_of
from trt_async.serving.interface import Models
from trt_async.serving.refusal_counts import count_refusal
from trt_async.serving.trace_context import trace_headers

MAX_PENDING = 256  # Requests that have been read and not answered. Flow control holds the rest.
_SHARE = 1 / 16  # A stream that holds more than this share of the budget is not read meanwhile.


class _Reply(NamedTuple):
    message: bytes
    error: Error | None = None


class Stream:
    def __init__(self, models: Models, calls: Calls, call: Call) -> None:
        self._models = models
        self._calls = calls
        self._call = call
        self._replies: asyncio.Queue[asyncio.Task[_Reply] | None] = asyncio.Queue()
        self._pending = 0
        self._answered = asyncio.Event()
        metadata = call.context.invocation_metadata()
        self._trace = trace_headers(metadata)
        # Triton's header, by which a client asks that the first error end the stream.
        self._strict = ("triton_grpc_error", "true") in metadata

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._read(tasks))
                closer = tasks.create_task(self._close_when_idle())
                await self._write()
                closer.cancel()
        except ExceptionGroup as group:  # gRPC knows its own exceptions only when they are bare.
            raise group.exceptions[0] from None

    async def _read(self, tasks: asyncio.TaskGroup) -> None:
        share = _SHARE * self._calls.budget.limit
        while (message := await self._read_next()) is not None:
            # Tasks start in the order of their creation, and this one submits before it waits.
            self._replies.put_nowait(tasks.create_task(self._reply(message)))
            self._pending += 1
            del message
            await asyncio.sleep(0)  # This lets the task start, and so take its bytes of the budget.
            while self._pending >= MAX_PENDING or (self._pending and self._call.held > share):
                self._answered.clear()
                await self._answered.wait()
        self._replies.put_nowait(None)

    async def _read_next(self) -> bytes | None:
        try:
            return await self._call.read_next()
        except Error as error:  # The request that was on its way is refused with the stream.
            count_refusal(self._models.refused, error)
            raise

    async def _reply(self, message: bytes) -> _Reply:
        request_id, passed_on = "", False
        try:
            envelope, raw = messages.open_envelope(message, self._models)
            request_id = envelope.id
            self._call.take(held := len(message))
            try:
                request = messages.decode(envelope, raw, self._models)
                del envelope
                request.inference.trace = self._trace
                expected = await self._models.expect(request.inference)
                held += self._call.reserve(expected.nbytes, held)
                passed_on = True
                answer = await self._models.infer(request.inference)
            finally:
                self._call.give_back(held)
            reply = _Reply(messages.encode(request, answer, self._models, streamed=True))
        except Error as error:
            if not passed_on:
                count_refusal(self._models.refused, error)
            response = service_pb2.ModelStreamInferResponse(error_message=status_of(error)[1])
            response.infer_response.id = request_id
            # A copy has no traceback, which would keep the request alive.
            reply = _Reply(response.SerializeToString(), copy_of(error))
        self._call.charge(len(reply.message))
        return reply

    async def _write(self) -> None:
        while task := await self._replies.get():
            message, error = await task
            if error and self._strict:
                raise error
            await self._call.write(message)
            self._call.give_back(len(message))
            del task, message
            self._pending -= 1
            self._answered.set()

    async def _close_when_idle(self) -> None:
        """A client may keep its stream open for good, which must not hold up a shutdown."""
        await self._calls.draining.wait()
        while True:
            if not (self._pending or self._call.peer.inflow.moving) and self._call.rounds >= SLOW:
                raise Closed("the server is shutting down")
            await clock.sleep(ROUND)
