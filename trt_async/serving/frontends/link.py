"""The engine's end of the channel to one front end: it makes that front end's calls.

Every request of the whole server passes through here, on one thread. So like requests come many to
a message, and nothing is made for each of them.
"""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable

from trt_async.errors import Closed, Error, Overloaded, Unavailable
from trt_async.serving.frontends import messages
from trt_async.serving.frontends.channel import Channel, encoded
from trt_async.serving.frontends.intake import Intake
from trt_async.serving.frontends.messages import Failure, FromFrontEnd, Submit
from trt_async.serving.frontends.segments import SharedSegment
from trt_async.serving.frontends.submissions import Submission
from trt_async.serving.models import ServedModels
from trt_async.serving.models.errors import as_error


class Link(Channel[FromFrontEnd]):
    """The files of the front end's segments come through ``files``, which this closes.

    ``settle`` waits until every front end has caught up with the engine's process.
    All of a server's links share one ``intake``.
    """

    def __init__(
        self,
        models: ServedModels,
        files: socket.socket,
        settle: Callable[[], Awaitable[None]],
        budget: int,
        intake: Intake | None = None,
    ) -> None:
        super().__init__(FromFrontEnd)
        #: Its result is None, or why the front end will never listen.
        self.listening: asyncio.Future[Error | None] = self.loop.create_future()
        self.largest_answer = min(budget, 2**32 - 1)  # The second is MessagePack's limit.
        self.models = models
        self._intake = intake or Intake(models)
        self._files = files
        self._settle = settle
        self._segments: dict[int, SharedSegment] = {}
        self._submissions: dict[int, Submission] = {}
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._questions: dict[int, asyncio.Future[bool]] = {}
        self._pings: list[asyncio.Event] = []

    def ping(self) -> asyncio.Event:
        """The event is set when the front end has answered, or is dead."""
        self._pings.append(pong := asyncio.Event())
        self.send(messages.Ping())
        if self.closed.is_set():
            pong.set()
        return pong

    def received(self, incoming: list[FromFrontEnd]) -> None:
        for message in incoming:
            if type(message) is Submit:
                if (segment := self._segments.get(message.segment)) is None:
                    error = Overloaded("the server has run out of file descriptors or memory")
                    self.send(messages.Failed(message.number, message.offsets, Failure.of(error)))
                    for _ in message.offsets:
                        self.models.refused("overloaded")
                    continue
                form, bundles = self._intake.format_of(message)
                submission = Submission(self, message, form, segment)
                self._submissions[message.number] = submission
                submission.start(bundles, self._intake)
                continue
            match message:
                case messages.Call():
                    self._calls[message.number] = self.loop.create_task(self._call(message))
                case messages.Cancel():
                    self._cancel(message.number, message.offset)
                case messages.Acknowledged():
                    if responding := self._submissions.get(message.number):
                        responding.acknowledge(message.size)
                case messages.Share():
                    self._map(message)
                case messages.Unshare():
                    if segment := self._segments.pop(message.segment, None):
                        segment.close()
                case messages.ClientWaits():
                    if (question := self._questions.get(message.number)) and not question.done():
                        question.set_result(message.waits)
                case messages.Observed(model, status, seconds):
                    self.models.observe_many(model, status, seconds)
                case messages.Refused():
                    self.models.refused(message.reason)
                case messages.Pong():
                    self._pings.pop(0).set()
                case messages.Listening():
                    self.listening.set_result(None)
                case messages.CannotListen():
                    self.listening.set_result(Unavailable(message.reason))

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        for number in [*self._calls, *self._submissions]:
            self._cancel(number, None)
        while self._segments:  # Now, because the garbage collector may never reach a dead link.
            self._segments.popitem()[1].close()
        self._files.close()
        for pong in self._pings:
            pong.set()
        if not self.listening.done():
            self.listening.set_result(Unavailable("a front end ended before it could listen"))

    def reply(self, message: messages.Reply, *, last: bool) -> None:
        if last:
            del self._submissions[message.number]
        self.send(message, at_once=not self._submissions)  # The last does not wait for the loop.

    async def client_waits(self, number: int) -> bool:
        self._questions[number] = self.loop.create_future()
        try:
            self.send(messages.DoesClientWait(number))
            return await self._questions[number]
        finally:
            del self._questions[number]

    def _map(self, message: messages.Share) -> None:
        """Its file was sent first. If that cannot be had, the front end is told to make another."""
        for file in socket.recv_fds(self._files, 1, 1)[1]:
            try:
                self._segments[message.segment] = SharedSegment(file, message.size)
                return
            except OSError:
                os.close(file)
        self.send(messages.Unusable(message.segment))

    def _cancel(self, number: int, offset: int | None) -> None:
        if submission := self._submissions.get(number):
            submission.cancel(offset)
        elif task := self._calls.get(number):  # Later, or it might not begin, and not reply.
            self.loop.call_soon(task.cancel)

    async def _call(self, call: messages.Call) -> None:
        try:
            if call.method in ("metrics", "verdicts"):  # So that they count every request so far.
                await self._settle()
            if shapes := call.arguments.get("shapes"):  # MessagePack has no tuples.
                call.arguments["shapes"] = {name: tuple(shape) for name, shape in shapes.items()}
            value = await getattr(self.models, call.method)(**call.arguments)
            if call.method in ("load", "unload"):  # Every front end must see the change first.
                await self._settle()
            self.send(encoded(messages.Returned(call.number, value)))
        except asyncio.CancelledError:
            self.send(messages.Raised(call.number, Failure.of(Closed("the call was cancelled"))))
        except Exception as error:
            failure = Failure.of(as_error(call.arguments.get("name", ""), error))
            self.send(messages.Raised(call.number, failure))
        finally:
            del self._calls[call.number]
