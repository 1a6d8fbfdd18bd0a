"""Submits like requests whose tensors are stacked, many at a time, and calls back as they end."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, Protocol

from trt_async.errors import Error
from trt_async.execution.job import as_error
from trt_async.runtime.dispatcher import Dispatcher
from trt_async.runtime.front import Front
from trt_async.runtime.served import Served
from trt_async.scheduling.states import RequestState
from trt_async.tensors.bundle import CannotSplit, StackedBundle
from trt_async.tensors.forms import Form
from trt_async.tensors.stack import Stack


class Requests(Protocol):
    """Like requests, each of which is known by its position among them."""

    def contexts(self) -> list[dict[str, Any]]:
        """What the log is to say of each."""

    def ended(self, positions: Sequence[int], outputs: dict[str, Stack] | Error) -> None:
        """It must not raise. It may yet be told of a request that has been withdrawn."""


class Stacker:
    """For requests of one form. ``names`` are those of the inputs, in the engine's order."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        front: Front,
        served: Served,
        in_place: Callable[[Any], Any],
        form: Form,
        names: Sequence[str],
    ) -> None:
        self._dispatcher = dispatcher
        self._front = front
        self._served = served
        self._in_place = in_place
        self._form = form
        self._names = names

    def has_room(self, count: int) -> bool:
        """Otherwise they have to be given to ``infer``, as some may be refused."""
        return self._served.schedule.has_room(count, count * self._form.nbytes)

    def submit(
        self, inputs: Mapping[str, Stack], requests: Requests, priority: int, timeout: float | None
    ) -> "Submitted":
        form, contexts, now = self._form, requests.contexts(), perf_counter()
        arrays = [inputs[name].concatenated() for name in self._names]
        numbers = list(islice(self._front.numbers, count := len(contexts)))
        most, bundles = form.group.capacity // form.rows, []
        for start in range(0, count, most):
            stop = min(start + most, count)
            bundle = StackedBundle(
                numbers[start],
                form.group,
                (stop - start) * form.rows,
                (stop - start) * form.nbytes,
                priority,
                now,
                math.inf if timeout is None else now + timeout,
                count=stop - start,
                tensors=[],
                form=form,
                targets={},
                members=numbers[start:stop],
                labels=[],
                on_end=partial(self._ended, requests),
                positions=range(start, stop),
                own_contexts=contexts,
                in_place=self._in_place,
            )
            bundle.hold([array[start * form.rows : stop * form.rows] for array in arrays])
            bundle.wakeup = bundle
            bundles.append(bundle)
        self._dispatcher.submit_bundles(self._served, bundles)
        return Submitted(self._dispatcher, self._served, bundles)

    def _ended(self, requests: Requests, bundle: Any) -> None:
        Context().run(self._front.trace, bundle)  # Whoever saw it end may have a span of its own.
        error, bundle.error, bundle.arrays, count = bundle.error, None, [], bundle.count
        if bundle.state is RequestState.CANCELLED:
            return
        try:
            outcome = error or {
                name: Stack.over(array, array.dtype, (len(array) // count, *array.shape[1:]), count)
                for name, array in bundle.take_outputs().items()
            }
        except Exception as exception:  # In the dispatcher, it would close every engine.
            outcome = as_error(exception)
        requests.ended(bundle.positions, outcome)


class Submitted:
    """A request that has started is neither withdrawn nor expired, and runs to its end."""

    __slots__ = ("_bundles", "_dispatcher", "_served")

    def __init__(
        self, dispatcher: Dispatcher, served: Served, bundles: list[StackedBundle]
    ) -> None:
        self._dispatcher = dispatcher
        self._served = served
        self._bundles = bundles

    def withdraw(self, position: int) -> None:
        self._dispatcher.step(self._withdraw, position)

    def _withdraw(self, position: int, now: float) -> Sequence[Any]:
        scheduler, schedule = self._dispatcher.scheduler, self._served.schedule
        for bundle in self._bundles:
            if position in bundle.positions:
                start = bundle.positions.index(position)
                with suppress(CannotSplit):  # It stays in its bundle, and runs.
                    return scheduler.withdraw(schedule, bundle, start, start + 1, now)
        return ()

    def expire(self) -> None:
        """Call this once the timeout is over."""
        for bundle in self._bundles:
            self._dispatcher.step(self._dispatcher.scheduler.expire, self._served.schedule, bundle)
