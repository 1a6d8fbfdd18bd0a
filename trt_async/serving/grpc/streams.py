"""ModelStreamInfer. Its requests start in order, run together, and are answered in order.

A decoupled model's responses are the exception: each is written as soon as it comes, so it neither
waits for another request nor holds one up. Its model waits until it has been written.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import grpc

from trt_async.errors import Closed, Error, copy_of
from trt_async.serving import clock
from trt_async.serving.answers import learn
from trt_async.serving.grpc import inference, messages
from trt_async.serving.grpc.call import Call
from trt_async.serving.grpc.calls import Calls
from trt_async.serving.grpc.messages import Heading, Request
from trt_async.serving.grpc.room import Room
from trt_async.serving.grpc.statuses import status_of
from trt_async.serving.grpc.uploads import ROUND, SLOW
from trt_async.serving.interface import Answer, Models
from trt_async.serving.refusal_counts import count_refusal

MAX_PENDING = 256  # Requests that have been read and not answered. Flow control holds the rest.
_SHARE = 1 / 16  # A stream that holds more than this share of the budget is not read meanwhile.


class _Reply(NamedTuple):
    message: bytes
    error: Error | None = None


class _Pending(NamedTuple):
    room: Room
    reply: "asyncio.Future[_Reply]"
    is_next: asyncio.Event  # It is set once the replies before this one have been written.


class Stream:
    def __init__(self, models: Models, decoder: messages.Decoder, calls: Calls, call: Call) -> None:
        self._models = models
        self._decoder = decoder
        self._calls = calls
        self._call = call
        self._rooms: set[Room] = set()  # Of the requests that have not been answered.
        self._in_order: deque[_Pending] = deque()  # Those of them that are not decoupled.
        self._replies: asyncio.Queue[_Pending | None] = asyncio.Queue()  # The same, for the writer.
        #: Decoupled responses, each with an event for when it has been written.
        self._responses: asyncio.Queue[tuple[_Reply, asyncio.Event]] = asyncio.Queue()
        self._unwritten: set[asyncio.Event] = set()
        self._writing = asyncio.Lock()  # gRPC takes one write at a time.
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
                chores = [self._close_when_idle(), self._write_responses()]
                endless = [tasks.create_task(chore) for chore in chores]
                await self._write_in_order()
                await self._until(lambda: not self._rooms)
                for task in endless:
                    task.cancel()
        except ExceptionGroup as group:  # gRPC knows its own exceptions only when they are bare.
            raise group.exceptions[0] from None
        finally:
            self._has_ended = True
            for room in self._rooms:
                room.give_back()
            for event in [*self._unwritten, *[pending.is_next for pending in self._in_order]]:
                event.set()

    async def _read(self, tasks: asyncio.TaskGroup) -> None:
        while (message := await self._read_next()) is not grpc.aio.EOF:
            self._call.last_size, self._call.has_pending = len(message), True
            self._rooms.add(room := Room(self._calls.budget))
            heading = Heading()
            # Decoding may wait, so it is done here, where a later step cannot overtake it.
            try:
                request = await self._decoder.decode(message, heading, room.take)
            except Error as error:
                count_refusal(self._models.refused, error)
                self._refuse(heading, error, room)
            else:
                self._start(tasks, request, heading, room)
                del request
            del message
            await asyncio.sleep(0)  # This lets the task start, and so take room for its answer.
            await self._until(self._has_room)
        self._replies.put_nowait(None)

    def _refuse(self, heading: Heading, error: Error, room: Room) -> None:
        reply: asyncio.Future[_Reply] = asyncio.Future()
        reply.set_result(_failure(heading, error, room))
        self._queue(_Pending(room, reply, asyncio.Event()))

    def _start(
        self, tasks: asyncio.TaskGroup, request: Request, heading: Heading, room: Room
    ) -> None:
        """Tasks start in the order of their creation, and a step is submitted before it waits."""
        if request.info.decoupled:
            tasks.create_task(self._converse(request, heading, room))
        else:
            reply = self._reply(request, heading, room, is_next := asyncio.Event())
            self._queue(_Pending(room, tasks.create_task(reply), is_next))

    def _queue(self, pending: _Pending) -> None:
        self._in_order.append(pending)
        self._in_order[0].is_next.set()
        self._replies.put_nowait(pending)

    def _has_room(self) -> bool:
        held = sum([room.size for room in self._rooms])
        return len(self._rooms) < MAX_PENDING and held <= _SHARE * self._calls.budget.limit

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._answered.clear()
            await self._answered.wait()

    async def _read_next(self) -> Any:
        try:
            return await self._calls.read(self._call)
        except BaseException as error:  # Any request that was on its way is refused too.
            count_refusal(self._models.refused, self._call.cause_of(error))
            raise

    async def _reply(
        self, request: Request, heading: Heading, room: Room, is_next: asyncio.Event
    ) -> _Reply:
        try:
            client_waits = partial(self._client_waits, is_next)
            answer = await inference.run(self._models, request, self._call, room, client_waits)
        except Error as error:
            return _failure(heading, error, room)
        return self._encoded(request, heading, answer, room, final=True)

    async def _converse(self, request: Request, heading: Heading, room: Room) -> None:
        """Run a request for a decoupled model."""
        last: Answer | Error
        request.inference.respond = partial(self._respond, request, heading)
        try:
            last = await inference.run(
                self._models, request, self._call, room, self._call.client_waits
            )
        except Error as error:
            last = copy_of(error)
        finally:
            request.inference.respond = None  # It refers to the request, which would linger.
        is_empty = isinstance(last, Answer) and last.is_only_the_end
        if request.wants_empty_final or not is_empty:
            await self._send(self._encoded(request, heading, last, room, final=True))
        self._finish(room)

    async def _respond(self, request: Request, heading: Heading, response: Answer | Error) -> None:
        if isinstance(response, Answer) and (expected := request.inference.expected):
            learn(expected, response.outputs)
        room = Room(self._calls.budget, request.info.name)
        try:
            await self._send(self._encoded(request, heading, response, room, final=False))
        finally:
            room.give_back()

    def _encoded(
        self, request: Request, heading: Heading, answer: Answer | Error, room: Room, *, final: bool
    ) -> _Reply:
        if isinstance(answer, Error):
            return _failure(heading, answer, room, final=final)
        try:
            message = messages.encode(request, answer, self._models, final=final)
        except Error as error:
            return _failure(heading, error, room, final=final)
        room.hold_response(message)
        return _Reply(message)

    async def _send(self, reply: _Reply) -> None:
        """Another task does the write, since a model's may be cancelled in the middle of it."""
        if not self._has_ended:
            self._unwritten.add(written := asyncio.Event())
            self._responses.put_nowait((reply, written))
            await written.wait()

    async def _client_waits(self, is_next: asyncio.Event) -> bool:
        """The stream may end while an answer queues behind others, so it is too early to say yes.

        The step keeps its sequence's turn meanwhile. That cannot deadlock, even across streams,
        because both a reply and a turn wait only for requests that reached the models earlier.
        """
        await is_next.wait()
        return await self._call.client_waits() and not self._has_ended

    async def _write_in_order(self) -> None:
        while pending := await self._replies.get():
            await self._write(await pending.reply)
            del pending
            self._finish(self._in_order.popleft().room)
            if self._in_order:
                self._in_order[0].is_next.set()

    async def _write_responses(self) -> None:
        while True:
            reply, written = await self._responses.get()
            await self._write(reply)
            del reply
            self._unwritten.remove(written)
            written.set()

    async def _write(self, reply: _Reply) -> None:
        async with self._writing:
            if reply.error and self._strict:
                # To raise would cancel the read first, which can leak its message.
                await self._call.context.abort(*status_of(reply.error))
            await self._calls.write(self._call, reply.message)

    def _finish(self, room: Room) -> None:
        room.give_back()
        self._rooms.remove(room)
        self._call.has_pending = bool(self._rooms)
        self._last_answered = self._calls.uploads.round
        self._answered.set()

    async def _close_when_idle(self) -> None:
        """A client may keep its stream open for good, which must not hold up a shutdown."""
        await self._calls.draining.wait()
        uploads = self._calls.uploads
        began = uploads.round  # A message that is on its way now has some time to arrive.
        while self._rooms or uploads.round - max(began, self._last_answered) < SLOW:
            await clock.sleep(ROUND)
        raise Closed("the server is shutting down")


def _failure(heading: Heading, error: Error, room: Room, *, final: bool = True) -> _Reply:
    room.hold_response(message := messages.encode_error(heading, status_of(error)[1], final=final))
    return _Reply(message, copy_of(error))  # A copy has no traceback to keep the request alive.
