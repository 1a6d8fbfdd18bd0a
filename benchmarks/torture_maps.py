"""The torture's callers of ``map``, who read its results to the end or leave early."""

import threading
from collections import Counter

import trt_async
from benchmarks.torture_callers import ENDS, check

CALLERS = 4
LENGTHS = (0, 1, 3, 10, 10, 40)  # Requests in a map. The longest would overflow any of the queues.


class MapCallers:
    """Each result that they see is counted by ``callers``, with the other requests."""

    def __init__(self, callers):
        self.outcomes = Counter()
        self._callers, self._loop, self._chance = callers, callers.loop, callers.chance
        self._lock = threading.Lock()

    def callers(self, turns, *, leaving):
        """Only if ``leaving`` may a map be left early, be cancelled, or lose its engine."""

        async def caller():
            for _ in left:
                self._count(await self._turn(leaving))

        left = iter(range(turns))
        return [caller] * CALLERS

    async def _turn(self, leaving):
        chance, cancellers = self._chance, self._loop.cancellers
        engine = self._callers.engines[leaving and chance.random() < 0.3]
        count = stop = chance.choice(LENGTHS)
        if leaving and chance.random() < 0.5:
            count, stop = 10_000, chance.randrange(5)
        try:
            if leaving and cancellers and chance.random() < 0.3:
                seconds = chance.random() * 0.01
                return await chance.choice(cancellers)(self._map(engine, count, count), seconds)
            return await self._map(engine, count, stop)
        except trt_async.Closed:
            assert engine not in self._callers.engines
            return "closed"

    async def _map(self, engine, count, stop):
        """Offer ``count`` requests, and leave once ``stop`` of them have had their results."""
        callers, answers, seen = self._callers, [], 0
        options = callers.urgency() | {"device_outputs": self._chance.random() < 0.1}

        def requests():
            for _ in range(count):
                x, expected = callers.case(engine)
                invalid = self._chance.random() < 0.03
                answers.append(None if invalid else expected)
                yield {"x": x[:, :9] if invalid else x}

        try:
            async with self._loop.map(engine, requests(), self._chance, **options) as next_result:
                while seen < stop:
                    callers.count(await self._result(next_result, answers, seen, options))
                    seen += 1
                if stop < count:
                    return "left early"
                assert await next_result() is None, "a map gave more results than it had requests"
                return "read to the end"
        finally:
            callers.count_unseen(len(answers) - seen)

    async def _result(self, next_result, answers, index, options):
        """How this request ended, by the log's name. The map goes on after a failure."""
        try:
            outputs = await next_result()
        except (trt_async.InvalidInput, trt_async.Expired, trt_async.OutOfMemory) as error:
            end = ENDS[type(error)]
            assert (answers[index] is None) == (end == "refused"), "a failure was out of its place"
            if end == "expired":
                assert options["timeout"] is not None, "a request with no timeout expired"
            self._count("failed in its place")
            return end
        assert outputs is not None, "a map ended too soon"
        assert answers[index] is not None, "an invalid input was accepted"
        check(outputs["y"], answers[index], options["device_outputs"])
        self._count("right")
        return "answered"

    def _count(self, outcome):
        with self._lock:
            self.outcomes[outcome] += 1
