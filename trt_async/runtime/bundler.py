"""Submits requests that lie in shared pinned memory, many at a time, and calls back as they end."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import Context
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from trt_async.errors import InvalidInput
from trt_async.events import Shape
from trt_async.execution.pool import Lease, Pool
from trt_async.runtime.dispatcher import Dispatcher
from trt_async.runtime.front import Front
from trt_async.runtime.served import Served
from trt_async.tensors.bundle import Bundle
from trt_async.tensors.forms import Form


class Place(NamedTuple):
    """Where a tensor is, from the start of its request."""

    dtype: np.dtype[Any]
    shape: Shape
    offset: int
    size: int


class Bundler:
    """For requests of one form. ``inputs`` are in the order of the engine's.

    An output that does not come out as ``outputs`` has it is given in the bundle's ``outputs``.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        front: Front,
        served: Served,
        pool: Pool,
        form: Form,
        inputs: Sequence[Place],
        outputs: Mapping[str, Place],
    ) -> None:
        self.pool = pool  # It pins the shared memory.
        self._dispatcher = dispatcher
        self._front = front
        self._served = served
        self._form = form
        self._inputs = inputs
        self._outputs = outputs
        self._most = form.group.capacity // form.rows
        self._extent = max(place.offset + place.size for place in (*inputs, *outputs.values()))

    def submit(
        self,
        memory: Lease,
        offsets: list[int],
        labels: list[str] | None,
        priority: int,
        timeout: float | None,
        on_end: Callable[[Bundle], None],
    ) -> list[Bundle]:
        """Return no bundle, and do nothing, if these requests have to be given to ``infer``.

        That is so if some may be refused, or if each needs an NVTX range. With a ``timeout``, call
        ``expire`` once it is over. ``on_end`` gets each bundle, and each that is split from one.
        """
        form, front, count = self._form, self._front, len(offsets)
        if self._dispatcher.ranges or not self._served.schedule.has_room(
            count, count * form.nbytes
        ):
            return []
        if min(offsets) < 0 or max(offsets) + self._extent > memory.size:
            raise InvalidInput("a request lies outside its shared memory")
        tensors = [memory.tensor(*place) for place in self._inputs]
        targets = {name: memory.tensor(*place) for name, place in self._outputs.items()}
        now, bundles, ended = perf_counter(), [], partial(self._ended, on_end)
        for start in range(0, count, self._most):
            own = offsets[start : start + self._most]
            members = list(islice(front.numbers, size := len(own)))
            bundle = Bundle(
                members[0],
                form.group,
                size * form.rows,
                size * form.nbytes,
                priority,
                now,
                math.inf if timeout is None else now + timeout,
                count=size,
                tensors=tensors,
                form=form,
                offsets=own,
                targets=targets,
                members=members,
                labels=labels and labels[start : start + size],
                on_end=ended,
            )
            bundle.wakeup = bundle
            bundles.append(bundle)
        self._dispatcher.submit_bundles(self._served, bundles)
        return bundles

    def _ended(self, on_end: Callable[[Bundle], None], bundle: Bundle) -> None:
        Context().run(self._front.trace, bundle)  # Whoever saw it end may have a span of its own.
        on_end(bundle)

    def withdraw(self, bundle: Bundle, offset: int | None = None) -> None:
        """Cancel one of its requests, or all, unless they have started."""
        self._dispatcher.step(self._withdraw, bundle, offset)

    def _withdraw(self, bundle: Bundle, offset: int | None, now: float) -> Sequence[Any]:
        start, stop = 0, bundle.count
        if offset is not None:
            if offset not in bundle.offsets:
                return ()
            stop = (start := bundle.offsets.index(offset)) + 1
        return self._dispatcher.scheduler.withdraw(self._served.schedule, bundle, start, stop, now)

    def expire(self, bundle: Bundle) -> None:
        self._dispatcher.step(self._dispatcher.scheduler.expire, self._served.schedule, bundle)
