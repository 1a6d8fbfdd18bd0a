"""Holds a request that is outside its model's ranges until an engine with wider ones is served.

A version has one rebuild at a time, which is a rollout like any other. It runs in a task of its
own, so it is finished even if the request that needed it has left.
"""

from time import perf_counter
from typing import NamedTuple

import anyio

from trt_async.errors import Closed, Error, Expired, Overloaded, copy_of
from trt_async.models.signature import Profile
from trt_async.serving import clock
from trt_async.serving.interface import Inference
from trt_async.serving.models.catalog import Catalog
from trt_async.serving.models.control import Control
from trt_async.serving.models.errors import named
from trt_async.serving.models.version import Version

# The number of builds is bounded by the doubling only if they succeed. So a failure is remembered
# for this many seconds, and a version that has this many is not rebuilt meanwhile.
FAILURE_SECONDS = 600
MOST_FAILURES = 8


class _Failure(NamedTuple):
    ranges: Profile
    error: Error
    time: float


class Widening:
    def __init__(self, catalog: Catalog, control: Control) -> None:
        self._catalog = catalog
        self._control = control
        self._rebuilds: dict[Version, anyio.Event] = {}
        self._failures: dict[Version, list[_Failure]] = {}
        catalog.on_change.append(self._let_go_of_retired)

    async def version_for(self, request: Inference, version: Version) -> tuple[Version, float]:
        """The version that takes the request's shapes, and the seconds that it was waited for."""
        shapes = {name: array.shape for name, array in request.inputs.items()}
        started, waited = perf_counter(), 0.0
        try:
            while ranges := version.wider_ranges(shapes):
                terms = version.terms(request.priority, request.timeout_us)
                patience = terms.timeout - waited if terms.timeout and not terms.delay else None
                with anyio.move_on_after(patience) as scope:
                    if not version.is_retired:  # An ensemble may have held it for the request.
                        await self._rebuild_of(version, ranges).wait()
                if scope.cancelled_caught:
                    raise Expired(
                        f"the request's timeout passed while an engine was being built for the "
                        f"shapes {shapes}. The build goes on, so try again later."
                    )
                version = self._catalog.find(request.model, request.version)
                waited = perf_counter() - started
        except BaseException as error:
            version.tally.count_failure(error, perf_counter() - started)
            if isinstance(error, Error):
                raise named(error, f"model {request.model!r}") from error
            raise
        return version, waited

    def _rebuild_of(self, version: Version, ranges: Profile) -> anyio.Event:
        """The end of the rebuild that is under way, whatever its ranges, or else of a new one."""
        since = clock.now() - FAILURE_SECONDS
        failures = [each for each in self._failures.get(version, ()) if each.time > since]
        self._failures[version] = failures
        for failure in failures:
            if failure.ranges == ranges:
                raise copy_of(failure.error)
        if len(failures) >= MOST_FAILURES:
            raise Overloaded(
                f"{len(failures)} builds have failed in {FAILURE_SECONDS} s, so no other is tried "
                f"yet. The last: {failures[-1].error}"
            )
        if version not in self._rebuilds:
            if self._control.tasks is None:
                raise Closed("the server is stopping, so no engine is built for these shapes")
            self._rebuilds[version] = anyio.Event()
            self._control.tasks.start_soon(self._rebuild, version, ranges)
        return self._rebuilds[version]

    async def _rebuild(self, version: Version, ranges: Profile) -> None:
        try:
            await self._control.rebuild(version, ranges)
        except Error as error:
            cause = named(error, f"no engine could be built for the ranges {ranges}")
            if not version.is_retired:
                self._failures[version].append(_Failure(ranges, cause, clock.now()))
        finally:
            self._rebuilds.pop(version).set()

    def _let_go_of_retired(self) -> None:
        self._failures = {v: failures for v, failures in self._failures.items() if not v.is_retired}
