"""The requests of one ``Submit``, in the engine's process, until each has had its reply.

They go to an engine in bundles where they can, and otherwise each gets a task that calls ``infer``.
A reply lets the front end reuse the request's block, so it is sent only once nothing can touch it.
"""

import asyncio
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from trt_async.errors import Closed, Error
from trt_async.serving.frontends import messages
from trt_async.serving.frontends.channel import call_soon
from trt_async.serving.frontends.formats import Format
from trt_async.serving.frontends.messages import CODES, Submit, Tensor
from trt_async.serving.frontends.segments import SharedSegment
from trt_async.serving.interface import Inference, TooLarge
from trt_async.serving.models import ServedModels
from trt_async.serving.models.adapter import Arrays
from trt_async.serving.models.bundles import Accepted, Bundles
from trt_async.serving.models.version import Version
from trt_async.serving.trace_context import uses_opentelemetry


class Sender(Protocol):
    loop: asyncio.AbstractEventLoop
    largest_answer: int

    def reply(self, message: messages.Reply, *, last: bool) -> None: ...

    async def client_waits(self, number: int) -> bool: ...


class Submission:
    __slots__ = ("_accepted", "_form", "_left", "_message", "_segment", "_sender", "_tasks")

    def __init__(
        self, sender: Sender, message: Submit, form: Format, segment: SharedSegment
    ) -> None:
        self._sender = sender
        self._message = message
        self._form = form
        self._segment = segment
        self._left = len(message.offsets)
        self._accepted: Accepted | None = None
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def start(self, models: ServedModels, bundles: Bundles | None) -> None:
        message = self._message
        # A step may belong to an earlier version, and a span's parent is found from its task.
        if bundles is not None and not (message.step or (message.trace and uses_opentelemetry())):
            terms = (message.labels, message.priority, message.timeout_us)
            self._accepted = bundles.submit(self._segment.pinned_in, message.offsets, *terms, self)
            if self._accepted is not None:
                if not self._left:
                    self._accepted.close()
                return
        # Tasks start in the order of their creation, as a sequence's steps must.
        for index, offset in enumerate(message.offsets):
            label = message.labels[index] if message.labels else ""
            self._tasks[offset] = self._sender.loop.create_task(self._infer(models, offset, label))

    def cancel(self, offset: int | None = None) -> None:
        if self._accepted is not None:
            self._accepted.cancel(offset)
        for own, task in self._tasks.items():
            if offset in (None, own):  # Later, since a task that has not begun would send no reply.
                self._sender.loop.call_soon(task.cancel)

    # Replies

    def done(self, offsets: Sequence[int], version: Version) -> None:
        number, labels = self._message.number, version.info.labels if version.is_retired else None
        self._reply(messages.Done(number, offsets, version.spec.version, labels))

    def answered(self, offset: int, version: Version, misfits: Arrays) -> None:
        in_place = {p.name: (p.name, p.code, p.shape, p.offset) for p in self._form.outputs}
        try:
            outputs = in_place | self._place(offset, misfits)
        except TooLarge as error:
            self.failed([offset], error)
            return
        number, labels = self._message.number, version.info.labels if version.is_retired else None
        self._reply(
            messages.Answered(number, [offset], version.spec.version, labels, [*outputs.values()])
        )

    def failed(self, offsets: Sequence[int], error: Error) -> None:
        self._reply(messages.Failed(self._message.number, offsets, messages.Failure.of(error)))

    def _reply(self, message: messages.Reply) -> None:
        self._left -= len(message.offsets)
        if not self._left and self._accepted is not None:
            self._accepted.close()
        self._sender.reply(message, last=not self._left)

    def _place(self, offset: int, outputs: Arrays) -> dict[str, Tensor]:
        """Copy each output into its place. One that is too large goes through the socket."""
        places, tensors = {place.name: place for place in self._form.outputs}, {}
        for name, array in outputs.items():
            data: Any
            if (place := places.get(name)) and array.nbytes <= place.size:
                data = place.offset
                np.ndarray(array.shape, array.dtype, self._segment.memory, offset + data)[...] = (
                    array
                )
            elif array.nbytes > (most := self._sender.largest_answer):
                raise TooLarge(
                    f"model {self._form.model!r}: output {name!r} has {array.nbytes:,} bytes, and "
                    f"the server can give at most {most:,}"
                )
            else:  # The encoder takes any buffer for bytes.
                data = array.ravel().view(np.uint8).data
            tensors[name] = (name, CODES[array.dtype], array.shape, data)
        return tensors

    # One request at a time

    async def _infer(self, models: ServedModels, offset: int, label: str) -> None:
        message, form = self._message, self._form
        block = np.frombuffer(self._segment.memory, np.uint8, form.block, offset)
        request = Inference(
            form.model,
            form.version,
            {p.name: np.ndarray(p.shape, p.dtype, block, p.offset) for p in form.inputs},
            form.wanted,
            label,
            message.priority,
            message.timeout_us,
            trace=message.trace,
        )
        if step := message.step:
            request.sequence_id, request.sequence_start, request.sequence_end, asks = step
            if asks:
                request.client_waits = partial(self._sender.client_waits, message.number)
        try:
            answer = await models.infer(request)
            placed = self._place(offset, answer.outputs)
        except asyncio.CancelledError:
            self._fail_once_unread(offset, list(request.inputs.values()))
            request.inputs.clear()
        except Exception as error:
            self.failed([offset], messages.as_error(form.model, error))
        else:
            outputs = [placed.pop(p.name) for p in form.outputs if p.name in placed]
            about = (answer.version, answer.labels, [*outputs, *placed.values()])
            self._reply(messages.Answered(message.number, [offset], *about))
        finally:
            del self._tasks[offset]

    def _fail_once_unread(self, offset: int, inputs: list[NDArray[Any]]) -> None:
        """A batch that has started may still read a cancelled request's inputs."""
        fail = partial(self.failed, [offset], Closed("the request was cancelled"))
        if inputs:
            weakref.finalize(inputs[0].base, call_soon, self._sender.loop, fail)
        else:
            fail()
