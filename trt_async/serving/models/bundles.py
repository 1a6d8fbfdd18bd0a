"""Like requests to one version, which go from shared memory to an engine many at a time.

This does for a bundle what ``Version.infer`` does for one request. Whatever needs more than that
is declined, and is left to ``infer``: steps, requests that may be refused or delayed, and the like.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from trt_async.errors import Closed, Error
from trt_async.execution.pool import Lease, Pool
from trt_async.runtime.bundler import Place, Placer, Submitted
from trt_async.serving.models.adapter import Arrays
from trt_async.serving.models.errors import as_error, named
from trt_async.serving.models.groups import Groups
from trt_async.serving.models.policies import Terms
from trt_async.serving.models.replicas import Replica, least_busy
from trt_async.serving.models.timer import Timer
from trt_async.serving.models.version import Version
from trt_async.tensors.stack import Stack


class Reply(Protocol):
    """Each request, known by its offset, gets one of these, once the GPU is done with it."""

    def done(self, offsets: Sequence[int], version: Version) -> None:
        """Their outputs are in their places."""

    def answered(self, offset: int, version: Version, misfits: Arrays) -> None:
        """So are its outputs, but for these."""

    def failed(self, offsets: Sequence[int], error: Error) -> None: ...

    def declined(self, offsets: Sequence[int]) -> None:
        """Some of them may be refused, so each is for ``infer``."""


class Bundles:
    """The places are as clients see them. ``wanted`` names the outputs, or is None for all."""

    def __init__(
        self,
        version: Version,
        inputs: Mapping[str, Place],
        wanted: tuple[str, ...] | None,
        outputs: Mapping[str, Place],
    ) -> None:
        self._version = version
        self._placers: dict[Replica, Placer] = {}
        adapter, served = version.adapter, version.info.outputs
        if version.sequences is not None or outputs.keys() != set(wanted or served):
            return
        try:
            adapter.wanted(tuple(outputs))
            if version.wider_ranges(shapes := {n: p.shape for n, p in inputs.items()}):
                return
            self._rows, shapes = adapter.input_shapes(shapes)
            outputs = {
                name: place._replace(shape=adapter.output_for_engine(name, place.shape))
                for name, place in outputs.items()
            }
        except Error:
            return
        inputs = {name: place._replace(shape=shapes[name]) for name, place in inputs.items()}
        for replica in version.replicas:
            if placer := replica.engine.bundler(inputs, outputs):
                self._placers[replica] = placer

    def add(
        self,
        gatherings: Groups["Gathering"],
        reply: Reply,
        pinned_in: Callable[[Pool], Lease | None],
        offsets: list[int],
        labels: list[str] | None,
        priority: int,
        timeout_us: int,
    ) -> tuple["Gathering", int] | None:
        """Put requests in one of ``gatherings``, or a new one. Return it, and their first position.

        None means that nothing has been done.
        """
        version, terms = self._version, self._version.terms(priority, timeout_us)
        if not self._placers or terms.may_be_delayed:
            return None
        replica = version.only or least_busy(self._placers)
        placer = self._placers[replica]
        if (memory := pinned_in(placer.pool)) is None:
            return None
        placer.check(memory, offsets)
        key = (placer, priority, timeout_us, memory.host - memory.address)
        if (gathering := gatherings.with_room(key)) is None:
            gathering = gatherings.begin(
                key, Gathering(version, replica, placer, terms, self._rows)
            )
        return gathering, gathering.add(reply, memory, offsets, labels)


class Gathering:
    """Requests from any front ends that start together. It is the ``Requests`` of their engine.

    Their replica counts them from the moment that they are added, so a drain cannot miss them.
    """

    __slots__ = (
        *("_arrived", "_labels", "_leases", "_left", "_offsets", "_placer", "_replica"),
        *("_replies", "_rows", "_submitted", "_terms", "_timer", "_version", "count"),
    )

    def __init__(
        self, version: Version, replica: Replica, placer: Placer, terms: Terms, rows: int
    ) -> None:
        self.count = 0
        self._version = version
        self._replica = replica
        self._placer = placer
        self._terms = terms
        self._rows = rows  # Of each request.
        # These four are by position.
        self._replies: list[Reply] = []
        self._leases: list[Lease] = []
        self._offsets: list[int] = []
        self._labels: dict[int, str] = {}
        self._left: set[int] = set()  # The positions of those that have started, and not ended.
        self._submitted: Submitted | None = None
        self._timer: Timer | None = None

    def add(self, reply: Reply, memory: Lease, offsets: list[int], labels: list[str] | None) -> int:
        """Return the position of the first."""
        first, count = self.count, len(offsets)
        self._replies += [reply] * count
        self._leases += [memory] * count
        self._offsets += offsets
        if labels:
            self._labels.update(enumerate(labels, first))
        self.count += count
        self._replica.requests += count
        return first

    def start(self) -> None:
        """It does not raise."""
        terms, count, leases, placer = self._terms, self.count, self._leases, self._placer
        self._arrived, self._left, self._leases = perf_counter(), {*range(count)}, []
        if not (placer.has_room(count) and self._version.has_room(terms, count)):
            for reply, offsets in self._take(range(count)):
                reply.declined(offsets)
            return
        try:
            submitted = placer.submit(leases, self._offsets, self, terms.priority, terms.timeout)
        except Exception as error:  # Either none has been submitted, or every engine is closed.
            self.ended(sorted(self._left), as_error(self._version.spec.name, error))
        if self._left:  # The engine may have ended them already.
            self._submitted = submitted
            if terms.timeout:
                self._timer = Timer(terms.timeout, submitted.expire)

    def cancel(self, position: int) -> None:
        """One that has started runs to its end."""
        if (submitted := self._submitted) and position in self._left:
            submitted.withdraw(position)
            if position in submitted.withdrawn:
                seconds = perf_counter() - self._arrived
                self._version.tally.count_failure(asyncio.CancelledError(), seconds)
                for reply, offsets in self._take([position]):
                    reply.failed(offsets, Closed("the request was cancelled"))

    def contexts(self) -> list[dict[str, Any]] | None:
        if not self._labels:
            return None
        labels = map(self._labels.get, range(self.count))
        return [{"request_id": label} if label else {} for label in labels]

    def ended(self, positions: Sequence[int], outputs: dict[str, Stack] | Error) -> None:
        if not self._left:  # Their start has failed, and they have had their replies.
            return
        version, count, now = self._version, len(positions), perf_counter()
        misfits = None
        if outputs and not isinstance(outputs, Error):
            try:
                misfits = iter(self._misfits(outputs, count))
            except Exception as error:
                outputs = as_error(version.spec.name, error)
        if isinstance(outputs, Error):
            version.tally.count_failure(outputs, now - self._arrived, count)
            for reply, offsets in self._take(positions):
                reply.failed(offsets, named(outputs, f"model {version.spec.name!r}"))
            return
        version.tally.count_success(self._rows, self._arrived, now, count)
        for reply, offsets in self._take(positions):
            if misfits is None:
                reply.done(offsets, version)
            else:
                for offset in offsets:
                    reply.answered(offset, version, next(misfits))

    def _misfits(self, outputs: dict[str, Stack], count: int) -> list[Arrays]:
        """For each request, the outputs that could not be written in their places."""
        self._version.adapter.reshape_outputs(outputs)
        return [
            {name: np.ndarray(x.shape, x.dtype, x.parts[at]) for name, x in outputs.items()}
            for at in range(count)
        ]

    def _take(self, positions: Sequence[int]) -> list[tuple[Reply, list[int]]]:
        """Count these requests out, and return their offsets for each ``Reply``."""
        offsets, runs = self._offsets, groupby(positions, self._replies.__getitem__)
        taken = [(reply, [*map(offsets.__getitem__, own)]) for reply, own in runs]
        self._replica.requests -= len(positions)
        self._left.difference_update(positions)
        if not self._left:  # The collector does not look for cycles through bundles.
            self._submitted, self._replies = None, []
            if self._timer:
                self._timer.cancel()
        return taken
