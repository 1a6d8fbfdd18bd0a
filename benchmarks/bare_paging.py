"""The least that paging has to do, in one loop with no scheduler, log, threads or answers."""

import time
from collections import deque

import numpy as np
from cuda.bindings import driver as cu

from benchmarks.peers import BareGraphs, check

GRANULE = 2 << 20


class _Weights:
    """An address range, with a pinned copy, and the times at which its requests were due."""

    def __init__(self, size):
        self.address = check(cu.cuMemAddressReserve(size, GRANULE, 0, 0))
        self.host, self.stream = check(cu.cuMemAllocHost(size)), check(cu.cuStreamCreate(1))
        self.waiting, self.turns = [], (0, 0)


class BarePaging(BareGraphs):
    """It unmaps, maps and copies ``size`` bytes for each move, with room for ``resident`` models.

    Every batch is a graph of the one plan, which does not read those bytes, and one batch runs at a
    time. Moves overlap each other and the batches, and device memory is reused and never freed.
    """

    def __init__(self, plan, row, size, models, resident):
        super().__init__(plan, row, (1, 4, 8, 32))
        self._size = size + -size % GRANULE
        self._models = [_Weights(self._size) for _ in range(models)]
        properties, self._access = cu.CUmemAllocationProp(), cu.CUmemAccessDesc()
        properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for each in (properties, self._access):
            each.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._memory = {}  # By the model that has it.
        for model in self._models[:resident]:
            self._map(model, check(cu.cuMemCreate(self._size, properties, 0)))

    def _map(self, model, memory):
        self._memory[model] = memory
        check(cu.cuMemMap(model.address, self._size, 0, memory, 0))
        check(cu.cuMemSetAccess(model.address, self._size, [self._access], 1))
        check(cu.cuMemcpyHtoDAsync(model.address, model.host, self._size, model.stream))

    def _replace(self, old, new):
        check(cu.cuMemUnmap(old.address, self._size))
        self._map(new, self._memory.pop(old))

    def _launch(self, rows):
        graph, lane = next(each for each in self._graphs if len(each[1].inputs["x"]) >= rows)
        check(cu.cuGraphLaunch(graph, lane.stream))
        return lane.stream

    def latencies(self, shares, rate, seconds=1.5):
        """Milliseconds from when each request was due until its batch ended, in Poisson traffic."""
        random, count = np.random.default_rng(0), int(rate * seconds)
        chosen = random.choice(self._models, count, p=np.divide(shares, sum(shares)))
        dues = time.perf_counter() + random.exponential(1 / rate, count).cumsum()
        coming, latencies = deque(zip(dues.tolist(), chosen, strict=True)), []
        running = stream = batch = None
        while len(latencies) < count:
            if running and _is_done(stream):
                now, running = time.perf_counter(), None
                latencies += [(now - due) * 1000 for due in batch]
            while coming and coming[0][0] <= time.perf_counter():
                due, model = coming.popleft()
                model.waiting.append(due)
            waiting = sorted((m for m in self._models if m.waiting), key=lambda m: m.waiting[0])
            ready = (m for m in waiting if m in self._memory and _is_done(m.stream))
            if not running and (running := next(ready, None)):
                batch, running.waiting = running.waiting[:32], running.waiting[32:]
                running.turns = running.turns[1], time.perf_counter()
                stream = self._launch(len(batch))
            absent = [m for m in waiting if m not in self._memory]
            idle = [m for m in self._memory if not m.waiting and m is not running]
            if absent and idle:
                self._replace(min(idle, key=lambda m: m.turns), absent[0])
        return latencies


def _is_done(stream):
    (status,) = result = cu.cuStreamQuery(stream)
    return status != cu.CUresult.CUDA_ERROR_NOT_READY and not check(result)
