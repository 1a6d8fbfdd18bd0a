"""Like requests to one version, which go from shared memory to an engine many at a time.

This does for a bundle what ``Version.infer`` does for one request. Whatever needs more than that
is declined, and is left to ``infer``: steps, requests that may be refused or delayed, and the like.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Protocol

import numpy as np

from trt_async.errors import Closed, Error
from trt_async.execution.pool import Lease, Pool
from trt_async.runtime.bundler import Bundler, Place
from trt_async.scheduling.states import RequestState
from trt_async.serving.models.adapter import Arrays
from trt_async.serving.models.errors import as_error, named
from trt_async.serving.models.replicas import Replica, least_busy
from trt_async.serving.models.version import Version
from trt_async.tensors.bundle import Bundle


class Reply(Protocol):
    """Each request, known by its offset, gets one of these, once the GPU is done with it."""

    def done(self, offsets: Sequence[int], version: Version) -> None:
        """Their outputs are in their places."""

    def answered(self, offset: int, version: Version, misfits: Arrays) -> None:
        """So are its outputs, but for these."""

    def failed(self, offsets: Sequence[int], error: Error) -> None: ...


@dataclass(slots=True)
class Accepted:
    """Call ``close`` once all of its requests have had their replies."""

    bundler: Bundler
    bundles: list[Bundle]
    timer: asyncio.TimerHandle | None = None

    def cancel(self, offset: int | None = None) -> None:
        """Cancel one request, or all. One that has started runs to its end."""
        for bundle in self.bundles:
            self.bundler.withdraw(bundle, offset)

    def expire(self, deadline: float) -> None:
        if (left := deadline - perf_counter()) > 0:  # The loop's clock is coarser than ours.
            self.timer = asyncio.get_running_loop().call_later(left, self.expire, deadline)
            return
        for bundle in self.bundles:
            self.bundler.expire(bundle)

    def close(self) -> None:
        if self.timer:
            self.timer.cancel()
        self.bundles = []


class Bundles:
    """The places are as clients see them. ``wanted`` names the outputs, or is None for all."""

    def __init__(
        self,
        version: Version,
        inputs: Mapping[str, Place],
        wanted: tuple[str, ...] | None,
        outputs: Mapping[str, Place],
    ) -> None:
        self.version = version
        self._bundlers: dict[Replica, Bundler] = {}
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
            if bundler := replica.engine.bundler(inputs, outputs):
                self._bundlers[replica] = bundler

    def submit(
        self,
        pinned_in: Callable[[Pool], Lease | None],
        offsets: list[int],
        labels: list[str] | None,
        priority: int,
        timeout_us: int,
        reply: Reply,
    ) -> Accepted | None:
        """None means that nothing has been done."""
        version, count = self.version, len(offsets)
        terms = version.terms(priority, timeout_us)
        if (
            not self._bundlers
            or (terms.delay and terms.timeout)
            or (
                terms.max_queue_size
                and version.waiting(terms, count) + count > terms.max_queue_size
            )
        ):
            return None
        replica = version.only or least_busy(self._bundlers)
        bundler, on_end = self._bundlers[replica], partial(self._ended, replica, reply)
        if (memory := pinned_in(bundler.pool)) is None:
            return None
        bundles = bundler.submit(memory, offsets, labels, terms.priority, terms.timeout, on_end)
        if not bundles:
            return None
        replica.requests += count
        accepted = Accepted(bundler, bundles)
        if terms.timeout and not all(bundle.ended for bundle in bundles):
            accepted.expire(bundles[0].deadline)
        return accepted

    def _ended(self, replica: Replica, reply: Reply, bundle: Bundle) -> None:
        version, count, now = self.version, bundle.count, perf_counter()
        replica.requests -= count
        error, bundle.error = bundle.error, None
        if bundle.state is RequestState.CANCELLED:
            version.tally.count_failure(asyncio.CancelledError(), now - bundle.arrived, count)
            reply.failed(bundle.offsets, Closed("the request was cancelled"))
            return
        misfits = None
        if error is None and np.ndarray in map(type, bundle.outputs.values()):
            try:
                misfits = self._misfits(bundle)
            except Exception as caught:
                error = as_error(version.spec.name, caught)
        if error is not None:
            version.tally.count_failure(error, now - bundle.arrived, count)
            reply.failed(bundle.offsets, named(error, f"model {version.spec.name!r}"))
            return
        version.tally.count_success(self._rows, bundle.arrived, now, count)
        if misfits is None:
            reply.done(bundle.offsets, version)
        for offset, own in zip(bundle.offsets, misfits or (), strict=False):
            reply.answered(offset, version, own)

    def _misfits(self, bundle: Bundle) -> list[Arrays]:
        """For each request, the outputs that could not be written in their places."""
        each: list[Arrays] = [{} for _ in bundle.offsets]
        for name, array in bundle.outputs.items():
            if type(array) is np.ndarray:
                parts = np.split(array, len(each)) if each[1:] else [array]
                for own, part in zip(each, parts, strict=True):
                    own[name] = part
        for own in each:
            self.version.adapter.reshape_outputs(own)
        return each
