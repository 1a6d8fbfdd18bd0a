"""Submits like requests many at a time, with no task or object for each, and tells of their ends.

Their tensors are either stacked, or lie apart in shared pinned memory. All else is the same.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import numpy as np

from trt_async.errors import Error, InvalidInput
from trt_async.events import Shape
from trt_async.execution.job import as_error
from trt_async.execution.pool import Lease, Pool
from trt_async.runtime.dispatcher import Dispatcher
from trt_async.runtime.front import Front
from trt_async.runtime.served import Served
from trt_async.scheduling.states import QUEUED, RequestState
from trt_async.tensors.bundle import Bundle, CannotSplit, PlacedBundle, StackedBundle
from trt_async.tensors.dlpack import Borrowed
from trt_async.tensors.forms import Form
from trt_async.tensors.stack import Stack


class Requests(Protocol):
    """Like requests, each of which is known by its position among them."""

    def contexts(self) -> list[dict[str, Any]] | None:
        """What the log is to say of each, if anything."""

    def ended(self, positions: Sequence[int], outputs: dict[str, Stack] | Error) -> None:
        """It must not raise. It is not told of a request that was taken out of the queue."""


class Bundler:
    """For requests of one form."""

    def __init__(self, dispatcher: Dispatcher, front: Front, served: Served, form: Form) -> None:
        self._dispatcher = dispatcher
        self._front = front
        self._served = served
        self._form = form
        self._most = form.group.capacity // form.rows

    def has_room(self, count: int) -> bool:
        """Otherwise they have to be given to ``infer``, as some may be refused."""
        return self._served.schedule.has_room(count, count * self._form.nbytes)

    def _submit(
        self,
        make: Callable[..., Bundle],
        count: int,
        requests: Requests,
        priority: int,
        timeout: float | None,
    ) -> "Submitted":
        form, now, members = self._form, perf_counter(), list(islice(self._front.numbers, count))
        rest = make(
            members[0],
            form.group,
            count * form.rows,
            count * form.nbytes,
            priority,
            now,
            math.inf if timeout is None else now + timeout,
            count=count,
            form=form,
            members=members,
            positions=range(count),
            labels=requests.contexts(),
            on_end=partial(self._ended, requests),
        )
        bundles = [rest.split(0, self._most) for _ in range((count - 1) // self._most)] + [rest]
        rest.wakeup = rest
        self._dispatcher.submit_bundles(self._served, bundles)
        return Submitted(self._dispatcher, self._served, bundles)

    def _ended(self, requests: Requests, bundle: Bundle) -> None:
        Context().run(self._front.trace, bundle)  # Whoever saw it end may have a span of its own.
        error, bundle.error = bundle.error, None
        bundle.drop_inputs()
        if bundle.state is RequestState.CANCELLED:
            return
        try:
            outcome = error or {
                name: Stack.cut_from(array, bundle.count)
                for name, array in bundle.take_outputs().items()
                if type(array) is not Borrowed
            }
        except Exception as exception:  # In the dispatcher, it would close every engine.
            outcome = as_error(exception)
        requests.ended(bundle.positions, outcome)


class Stacker(Bundler):
    """``names`` are those of the inputs, in the engine's order."""

    def __init__(self, *parts: Any, in_place: Callable[[Any], Any], names: Sequence[str]) -> None:
        super().__init__(*parts)
        self._in_place = in_place
        self._names = names

    def submit(
        self, inputs: Mapping[str, Stack], requests: Requests, priority: int, timeout: float | None
    ) -> "Submitted":
        stacks = [inputs[name] for name in self._names]
        arrays = [stack.concatenated() for stack in stacks]
        make = partial(StackedBundle, tensors=[], targets={}, arrays=arrays, find=self._in_place)
        return self._submit(make, len(stacks[0].parts), requests, priority, timeout)


class Place(NamedTuple):
    """Where a tensor is, from the start of its request."""

    dtype: np.dtype[Any]
    shape: Shape
    offset: int
    size: int

    def within(self, memory: Lease) -> Borrowed:
        address, host = memory.address + self.offset, memory.host + self.offset
        return Borrowed(self.dtype, self.shape, None, address, memory, host=host, nbytes=self.size)


class Placer(Bundler):
    """``inputs`` are in the engine's order. ``ended`` gets only the outputs that did not come out
    as ``outputs`` has them, since the GPU has written the others in their places."""

    def __init__(
        self, *parts: Any, pool: Pool, inputs: Sequence[Place], outputs: Mapping[str, Place]
    ) -> None:
        super().__init__(*parts)
        self.pool = pool  # It pins the shared memory.
        self._inputs = inputs
        self._outputs = outputs
        self._extent = max(place.offset + place.size for place in (*inputs, *outputs.values()))

    def check(self, memory: Lease, offsets: Sequence[int]) -> None:
        if min(offsets) < 0 or max(offsets) + self._extent > memory.size:
            raise InvalidInput("a request lies outside its shared memory")

    def submit(
        self,
        leases: list[Lease],
        offsets: Sequence[int],
        requests: Requests,
        priority: int,
        timeout: float | None,
    ) -> "Submitted":
        """Each request has a lease, and an offset in that which has been checked. The leases must
        be as far apart for the host as they are for the GPU."""
        origin, start = leases[0], leases[0].address
        make = partial(
            PlacedBundle,
            tensors=[place.within(origin) for place in self._inputs],
            targets={name: place.within(origin) for name, place in self._outputs.items()},
            offsets=[own.address - start + at for own, at in zip(leases, offsets, strict=True)],
            leases=leases,
        )
        return self._submit(make, len(leases), requests, priority, timeout)


class Submitted:
    """A request that has started is neither withdrawn nor expired, and runs to its end."""

    __slots__ = ("_bundles", "_dispatcher", "_served", "withdrawn")

    def __init__(self, dispatcher: Dispatcher, served: Served, bundles: list[Bundle]) -> None:
        self.withdrawn: set[int] = set()  # The positions of those that it took out of the queue.
        self._dispatcher = dispatcher
        self._served = served
        self._bundles = bundles

    def withdraw(self, position: int) -> None:
        self._dispatcher.step(self._withdraw, position)

    def _withdraw(self, position: int, now: float) -> Sequence[Any]:
        scheduler, schedule = self._dispatcher.scheduler, self._served.schedule
        for bundle in self._bundles:
            if bundle.state is QUEUED and position in bundle.positions:
                start = bundle.positions.index(position)
                with suppress(CannotSplit):  # It stays in its bundle, and runs.
                    decided = scheduler.withdraw(schedule, bundle, start, start + 1, now)
                    self.withdrawn.add(position)
                    return decided
        return ()

    def expire(self) -> None:
        """Call this once the timeout is over."""
        for bundle in self._bundles:
            self._dispatcher.step(self._dispatcher.scheduler.expire, self._served.schedule, bundle)
