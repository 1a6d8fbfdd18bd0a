"""One request's way through an ensemble's plan.

A step runs in the task of the last step that it waited for, so only a fork starts a task. The first
error keeps any further step from starting, and is raised once the running ones have ended.

A decoupled member keeps its room while its responses go through the later steps. So those never
wait for room in another ensemble, which might be the same one. Nor does a Python model's own call.
"""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, Self

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint_if_cancelled

from trt_async.errors import Error, copy_of
from trt_async.serving.interface import Answer, CustomParameters, Inference, Respond
from trt_async.serving.models.adapter import Arrays
from trt_async.serving.models.ensembles.admission import Admission, Room
from trt_async.serving.models.ensembles.members import Members
from trt_async.serving.models.ensembles.plan import Feed, Node, Stage
from trt_async.serving.models.errors import named
from trt_async.serving.models.spec import Step
from trt_async.serving.parameters import of_request
from trt_async.serving.stacks import joined
from trt_async.tensors.device_array import DeviceArray

#: The parameters of a member's response that hold for the steps after it, and reach the client.
_PASSED_ON = ("sequence_id", "sequence_start", "sequence_end")


class Tensors:
    """Those of one run of a stage. Each is let go when its last reader has it."""

    __slots__ = ("_arrays", "_parameters", "_readers")

    def __init__(self, stage: Stage, arrays: Arrays) -> None:
        self._arrays = arrays
        self._readers = stage.readers.copy()
        self._parameters: dict[str, CustomParameters] = {}  # What is passed on with each.

    def copy(self, change: Callable[[Any], Any] | None = None) -> Self:
        copy = object.__new__(type(self))
        copy._readers, copy._parameters = self._readers.copy(), self._parameters.copy()
        copy._arrays = {
            name: change(array) if change else array
            for name, array in self._arrays.items()
            if array is not None
        }
        return copy

    def joined(self, later: Self) -> Self | None:
        """For the stacks of two bundles that have come as far. None if they are not alike."""
        arrays = joined(self._arrays, later._arrays)
        if arrays is None or self._parameters or later._parameters:
            return None
        both = self.copy()
        both._arrays = arrays
        return both

    def take(self, feeds: list[Feed]) -> tuple[Arrays, CustomParameters]:
        """A tensor that was left out is left out here too."""
        arrays, readers, taken = self._arrays, self._readers, {}
        parameters: CustomParameters = {}
        for name, tensor, rebatch in feeds:
            readers[tensor] = left = readers[tensor] - 1
            array = arrays.get(tensor) if left else arrays.pop(tensor, None)
            if array is not None:
                taken[name] = rebatch(array) if rebatch else array
            if tensor in self._parameters:
                parameters |= self._parameters[tensor]
        return taken, parameters

    def put(self, node: Node, answer: Answer, parameters: CustomParameters) -> None:
        if own := answer.parameters:
            parameters = parameters | {key: own[key] for key in _PASSED_ON if key in own}
        for name, tensor in node.kept:
            self._arrays[tensor] = answer.outputs.get(name)
            if parameters:
                self._parameters[tensor] = parameters


class Run:
    __slots__ = (
        *("_admission", "_callers", "_device", "_error", "_is_streaming", "_largest", "_limits"),
        *("_members", "_request", "has_stepped", "may_wait", "priority"),
    )

    def __init__(
        self,
        members: Members,
        request: Inference,
        admission: Admission,
        limits: Mapping[Step, Room],
    ) -> None:
        self.may_wait = request.may_wait or not request.callers
        self.priority = request.priority  # The level at which it waits for room.
        self._admission = admission
        self._is_streaming = False
        self._largest = 0  # The most bytes that one of its steps has given.
        self._members = members
        self._request = request
        self._callers = (request,)
        self._device: int | None = None
        self._limits = limits if self.may_wait else {}
        self._error: Error | None = None
        self.has_stepped = False  # Whether a member's sequence may have moved on.

    def through(
        self, first: Stage, inputs: Mapping[str, Any], device: int | None
    ) -> Awaitable[Answer]:
        """Return the only response or, if it is decoupled, the last. With a ``device``, all of its
        engines run on that harness."""
        self._device = device
        return self._stage(first, Tensors(first, dict(inputs)))

    def resume(self, chain: Stage, done: int, tensors: Tensors, largest: int) -> Awaitable[Answer]:
        """The same for a request that has taken the first steps of a chain in a bundle."""
        self._largest = largest
        return self._stage(chain, tensors, done)

    async def _stage(self, stage: Stage, tensors: Tensors, done: int = 0) -> Answer:
        if stage.is_chain:
            for node in stage.nodes[done:]:
                await self._step(node, tensors)
        else:
            waits, ready = stage.waits.copy(), [n for n in stage.nodes if not stage.waits[n]]
            async with anyio.create_task_group() as tasks:
                await self._follow(ready, tensors, waits, tasks)
            await checkpoint_if_cancelled()  # A branch does not pass that on.
            if self._error:
                raise copy_of(self._error)
        results, parameters = tensors.take(stage.results)
        if stage.decoupled and stage.next:
            return await self._stream(stage.decoupled, results, parameters, stage.next)
        self._admission.note_answer(self._largest)
        return Answer(0, results, None, parameters or None)

    async def _follow(
        self, ready: list[Node], tensors: Tensors, waits: dict[Node, int], tasks: TaskGroup
    ) -> None:
        """Run these steps, and then each that has nothing else left to wait for."""
        while ready and not self._error:
            node, *others = ready
            for other in others:
                tasks.start_soon(self._branch, other, tensors, waits, tasks)
            try:
                await self._step(node, tensors)
            except Error as error:
                self._fail(error)
            for follower in node.followers:
                waits[follower] -= 1
            ready = [follower for follower in node.followers if not waits[follower]]

    async def _branch(
        self, first: Node, tensors: Tensors, waits: dict[Node, int], tasks: TaskGroup
    ) -> None:
        # If this task ended as cancelled, anyio would keep its frames in a reference cycle,
        # and the request's room would not be given back until a collection.
        with suppress(anyio.get_cancelled_exc_class()):
            await self._follow([first], tensors, waits, tasks)

    def _fail(self, error: Error) -> None:
        """A traceback would form a cycle with this, and keep the tensors until a collection."""
        if self._error is None:
            self._error = copy_of(error)
            self._error.__cause__ = None

    async def _step(self, node: Node, tensors: Tensors) -> None:
        inputs, parameters = tensors.take(node.feeds)
        answer = await self._call(node, inputs, parameters)
        self._note_step(answer)
        tensors.put(node, answer, parameters)

    def _note_step(self, answer: Answer) -> None:
        self._largest = max(self._largest, self._admission.note_step(answer.outputs))

    async def _stream(
        self, node: Node, inputs: Arrays, parameters: CustomParameters, then: Stage
    ) -> Answer:
        """Each response goes through all the later stages before the member is heard again. That
        keeps the responses in order, and makes a slow reader hold up the member."""
        deliver = self._request.respond
        assert deliver is not None  # The ensemble's version has checked that.

        def go_on(response: Answer) -> Awaitable[Answer]:
            self._is_streaming, tensors = True, Tensors(then, {})
            self._note_step(response)
            tensors.put(node, response, parameters)
            return self._stage(then, tensors)

        async def respond(response: Answer | Error) -> None:
            if isinstance(response, Error):
                self._fail(of_step(response, node))
            elif not self._error:
                try:
                    if (answer := await go_on(response)).outputs:
                        await deliver(answer)
                except Error as error:
                    self._fail(error)
            if self._error:
                scope.cancel()  # It might never end by itself, and nothing will be read any more.

        with anyio.CancelScope() as scope:
            last = await self._call(node, inputs, parameters, respond)
        if self._error:
            raise copy_of(self._error)
        return await go_on(last) if last.outputs else Answer(0, {})

    async def _call(
        self,
        node: Node,
        inputs: Arrays,
        parameters: CustomParameters,
        respond: Respond | None = None,
    ) -> Answer:
        request, member, step = self._request, node.member, node.step
        call = Inference(
            step.model,
            step.version,
            inputs,
            node.outputs,
            request.id,
            request.priority,
            request.timeout_us,
            request.sequence_id,
            request.sequence_start,
            request.sequence_end,
            request.trace,
            parameters=request.parameters,
            respond=respond,
            callers=self._callers,
            device_outputs=node.device_outputs,
            binding=node.binding,
            may_wait=self.may_wait and not self._is_streaming,
            device=self._device,
        )
        try:
            if parameters:
                for field, value in of_request(member.info, parameters, "").items():
                    setattr(call, field, value)
            if limit := self._limits.get(step):
                await limit.enter(self.priority, request.timeout_us)
            try:
                if self._error:  # Another branch has failed meanwhile.
                    return Answer(0, {})
                if call.sequence_id:
                    return await self._call_in_sequence(call, node)
                return await self._members.infer(call, member)
            finally:
                if limit:
                    limit.leave()
        except Error as error:
            raise of_step(error, node) from error

    async def _call_in_sequence(self, call: Inference, node: Node) -> Answer:
        member = self._members.catalog.find_for_step(call, node.member)
        member.holders += 1
        try:
            if member is not node.member:  # The sequence began on an older version, of any kind.
                call.inputs, call.device_outputs = await _on_host(call.inputs), ()
            answer = await self._members.infer(call, member)
        finally:
            member.holders -= 1
        self.has_stepped |= node.takes_sequences
        return answer


async def _on_host(inputs: Mapping[str, Any]) -> Arrays:
    return {
        name: await anyio.to_thread.run_sync(tensor.numpy)
        if type(tensor) is DeviceArray
        else tensor
        for name, tensor in inputs.items()
    }


def of_step(error: Error, node: Node) -> Error:
    return named(error, f"step[{node.step.index}]")  # The member has named itself.
