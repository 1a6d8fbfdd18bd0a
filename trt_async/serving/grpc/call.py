"""One gRPC call, and the ways in which the server can end it."""

import asyncio
from contextlib import suppress
from typing import Any

import grpc

from trt_async.errors import Error
from trt_async.serving.budget import Budget
from trt_async.serving.grpc.resets import tasks_of_this_call
from trt_async.serving.grpc.room import Room
from trt_async.serving.grpc.statuses import status_of


class Call:
    """Make it in its handler. It lasts until the handler's task has sent the status."""

    def __init__(self, context: Any, budget: Budget, *, is_stream: bool) -> None:
        self.context = context
        self.metadata = context.invocation_metadata()
        self.is_stream = is_stream
        self.last_size: int | None = None  # Of the last message that it has brought.
        self.has_pending = False  # Whether a stream has requests that have not been answered.
        self.counted_as: str | None = None  # The model whose share of the calls it is in.
        self.room = Room(budget)  # A stream's requests each have their own.
        self.task, self._creator = tasks_of_this_call()
        self._refusal: Error | None = None
        self._aborting: asyncio.Task[None] | None = None

    def header(self, name: str) -> str:
        return next((value for key, value in self.metadata if key == name), "")

    async def client_waits(self) -> bool:
        # gRPC's threads may know already that the client has gone. The news takes one pass of the
        # loop to be picked up, and another to cancel our task.
        for _ in range(3):
            await asyncio.sleep(0)
        if self.task.done() or self.task.cancelling() or self._refusal:
            return False
        return bool(self.context.time_remaining() != 0)

    def cause_of(self, error: BaseException) -> BaseException:
        """A read that we interrupt raises an error of gRPC's, and not the one that we gave."""
        return self._refusal or error

    def interrupt(self, error: Error) -> None:
        """End the call from another task. The read that it waits in then raises.

        To cancel the read instead would leak its message, should that arrive before the call ends.
        """
        self._refusal = error
        self._aborting = asyncio.create_task(self._abort(error))

    async def _abort(self, error: Error) -> None:
        # ``abort`` always raises, and the call may also have just ended.
        with suppress(grpc.aio.BaseError):
            if not self.context.done():
                await self.context.abort(*status_of(error))

    def reset(self) -> None:
        """End the call without waiting for its client to read anything."""
        self.task.cancel()
        self._creator.cancel()

    def close(self) -> None:
        self.room.give_back()
        self.context = None  # A reset takes effect only once nothing refers to this.
        if self._aborting:
            self._aborting.cancel()
