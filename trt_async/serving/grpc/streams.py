"""ModelStreamInfer. Its requests start in order, run together, and are answered in order."""

import asyncio
from collections import deque
from functools import partial
from typing import Any, NamedTuple

import grpc

from trt_async.errors import Closed, Error, copy_of
from trt_async.serving import clock
from trt_async.serving.grpc import messages
from trt_async.serving.grpc.call import Call
from trt_async.serving.grpc.calls import Calls
from trt_async.serving.grpc.inference import respond
from trt_async.serving.grpc.room import Room
from trt_async.serving.grpc.statuses import status_of
from trt_async.serving.grpc.uploads import ROUND, SLOW
from trt_async.serving.interface import Models
from trt_async.serving.refusal_counts import count_refusal

MAX_PENDING = 256  # Requests that have been read and not answered. Flow control holds the rest.
_SHARE = 1 / 16  # A stream that holds more than this share of the budget is not read meanwhile.


class _Reply(NamedTuple):
    message: bytes
    error: Error | None = None


class _Pending(NamedTuple):
    room: Room
    is_next: asyncio.Event  # It is set once the replies before this one have been written.


class Stream:
    def __init__(self, models: Models, decoder: messages.Decoder, calls: Calls, call: Call) -> None:
        self._models = models
        self._decoder = decoder
        self._calls = calls
        self._call = call
        self._replies: asyncio.Queue[asyncio.Task[_Reply] | None] = asyncio.Queue()
        self._pending: deque[_Pending] = deque()  # The requests that have not been answered.
        self._has_ended = False
        self._answered = asyncio.Event()
        self._last_answered = calls.uploads.round
        # Triton's header, by which a client asks that the first error end the stream.
        self._strict = call.header("triton_grpc_error") == "true"

    async def run(self) -> None:
        # Left to the first write, these would be sent twice if an abort met that write.
        await self._call.context.send_initial_metadata(())
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._read(tasks))
                closer = tasks.create_task(self._close_when_idle())
                await self._write()
                closer.cancel()
        except ExceptionGroup as group:  # gRPC knows its own exceptions only when they are bare.
            raise group.exceptions[0] from None
        finally:
            self._has_ended = True
            for room, is_next in self._pending:
                room.give_back()
                is_next.set()

    async def _read(self, tasks: asyncio.TaskGroup) -> None:
        while (message := await self._read_next()) is not grpc.aio.EOF:
            self._call.last_size = len(message)
            self._pending.append(pending := _Pending(Room(self._calls.budget), asyncio.Event()))
            self._note_pending()
            # Tasks start in the order of their creation, and a step is submitted before it waits.
            self._replies.put_nowait(tasks.create_task(self._reply(message, *pending)))
            del message
            await asyncio.sleep(0)  # This lets the task start, and so take its room.
            while self._is_full():
                self._answered.clear()
                await self._answered.wait()
        self._replies.put_nowait(None)

    def _note_pending(self) -> None:
        self._call.has_pending = bool(self._pending)
        if self._pending:
            self._pending[0].is_next.set()

    def _is_full(self) -> bool:
        held = sum([room.size for room, _ in self._pending])
        return len(self._pending) >= MAX_PENDING or held > _SHARE * self._calls.budget.limit

    async def _read_next(self) -> Any:
        try:
            return await self._calls.read(self._call)
        except BaseException as error:  # Any request that was on its way is refused too.
            count_refusal(self._models.refused, self._call.cause_of(error))
            raise

    async def _reply(self, message: bytes, room: Room, is_next: asyncio.Event) -> _Reply:
        heading = messages.Heading()
        try:
            try:
                request = self._decoder.decode(message, heading)
            except Error as error:
                count_refusal(self._models.refused, error)
                raise
            del message
            client_waits = partial(self._client_waits, is_next)
            return _Reply(await respond(self._models, request, self._call, room, client_waits))
        except Error as error:
            room.hold_response(response := messages.encode_error(heading, status_of(error)[1]))
            # A copy has no traceback, which would keep the request alive.
            return _Reply(response, copy_of(error))

    async def _client_waits(self, is_next: asyncio.Event) -> bool:
        """The stream may end while an answer queues behind others, so it is too early to say yes.

        The step keeps its sequence's turn meanwhile. That cannot deadlock, even across streams,
        because both a reply and a turn wait only for requests that reached the models earlier.
        """
        await is_next.wait()
        return await self._call.client_waits() and not self._has_ended

    async def _write(self) -> None:
        while task := await self._replies.get():
            message, error = await task
            if error and self._strict:
                # To raise would cancel the read first, which can leak its message.
                await self._call.context.abort(*status_of(error))
            await self._calls.write(self._call, message)
            del task, message
            self._pending.popleft().room.give_back()
            self._note_pending()
            self._last_answered = self._calls.uploads.round
            self._answered.set()

    async def _close_when_idle(self) -> None:
        """A client may keep its stream open for good, which must not hold up a shutdown."""
        await self._calls.draining.wait()
        uploads = self._calls.uploads
        began = uploads.round  # A message that is on its way now has some time to arrive.
        while self._pending or uploads.round - max(began, self._last_answered) < SLOW:
            await clock.sleep(ROUND)
        raise Closed("the server is shutting down")
