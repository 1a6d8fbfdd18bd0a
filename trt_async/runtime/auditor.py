"""Audits a batch on its lane's worker, before the batch itself runs.

The batch keeps its lane meanwhile, so closing and paging wait for an audit as they do for any job.
The audit works on its own copy of the inputs, and has outputs of its own. So no caller, and no
front end's memory, ever gets an answer from it. Large inputs are copied into the pinned pool, where
the GPU reads them in every run.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from math import isfinite
from time import perf_counter
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from trt_async.checks.audit import BatchAudit, Member, Mismatch
from trt_async.checks.probe import Scale
from trt_async.checks.samples import Arrays
from trt_async.checks.suspects import Judge
from trt_async.errors import Error, OutOfMemory
from trt_async.events import Audited, Mismatched
from trt_async.execution.contexts import Loaded
from trt_async.execution.device import Device
from trt_async.execution.instance import Instance
from trt_async.execution.job import Job, Spent, as_error
from trt_async.tensors.call import Call, CallPart
from trt_async.tensors.dlpack import Borrowed
from trt_async.tensors.forms import Form
from trt_async.tensors.layout import Layout
from trt_async.tensors.padding import resized
from trt_async.tensors.unpadded import UnpaddedLayouts

_LARGE = 128 << 10  # Bytes. A smaller array is copied for each run, for less than a block costs.


@dataclass
class Findings:
    """What came of one audit. With an error, the batch could not be run at all."""

    mismatch: Mismatch | None = None
    error: Error | None = None
    runs: int = 0
    spent: Spent = field(default_factory=Spent)
    on_gpu: float = 0.0  # Seconds.


class Auditor:
    """For one engine, and any of its lanes at once."""

    def __init__(self, device: Device, loaded: Loaded, scales: dict[str, Scale]) -> None:
        self.unpadded = UnpaddedLayouts(loaded.model.signature, loaded.lengths)
        #: It has made a plain enqueue, of which the scheduler may know nothing.
        self.has_enqueued = False
        self._device = device
        self._loaded = loaded
        self._judge = Judge(loaded.model.epsilon, scales)
        self._everything = dict.fromkeys(loaded.model.signature.outputs, False)

    def audit(
        self, instance: Instance, layout: Layout, parts: Sequence[CallPart], runs: int
    ) -> Findings:
        findings, began, engine = Findings(), perf_counter(), self._loaded.engine
        try:
            run, graphs = partial(self._run, instance, findings), list(instance.replays)
            lengths = self._loaded.lengths
            audit = BatchAudit(run, self._own, self._judge, lengths, layout, graphs, runs)
            members = [m for part in parts for m in self._copy(instance, layout, *part)]
            findings.mismatch = audit.mismatch(members)
        except BaseException as exception:
            findings.error = as_error(exception)
            return findings
        tally, emit, shapes = audit.tally, self._device.journal.emit, layout.given_shapes
        counts = len(tally.requests), tally.comparisons, tally.excused, findings.runs
        times = int((perf_counter() - began) * 1e6), int(findings.on_gpu * 1e6)
        emit(Audited(engine, shapes, *counts, tally.share, *times))
        if findings.mismatch:
            request, output, cause, (_, size, allowed) = findings.mismatch
            difference = size if isfinite(size) else None
            emit(Mismatched(engine, request, output, cause, difference, allowed))
        return findings

    def _copy(
        self, instance: Instance, layout: Layout, call: Call, first: int, rows: int
    ) -> list[Member]:
        """A caller that has been cancelled is free to change its inputs between two runs."""
        stream, members = instance.lane.stream, []
        if call.producers:
            for mark in call.producers.marks:
                stream.follow(mark)
            if call.producers.whole_device:
                self._device.drain()
        each, is_stacked = rows // call.count, len(call.offsets) < call.count
        for index, request in enumerate(call.ids):
            start, offset = (
                (first + index * each, 0) if is_stacked else (first, call.offsets[index])
            )
            inputs, own = {}, slice(start, start + each)
            for slot, tensor in zip(layout.inputs.slots, call.tensors, strict=True):
                wanted = own if slot.name in layout.joined else None
                if type(tensor) is Borrowed and not tensor.host:
                    inputs[slot.name] = self._own(self._download(instance, call, tensor, wanted))
                    continue
                if type(tensor) is Borrowed:
                    shifted = structs.replace(tensor, host=tensor.host + offset)
                    tensor = np.asarray(shifted).view(tensor.dtype)
                inputs[slot.name] = self._own(tensor if wanted is None else tensor[wanted])
            members.append(Member(request, each, inputs))
        return members

    def _own(self, x: NDArray[Any]) -> NDArray[Any]:
        """A copy, which is pinned if it is large and the pool has room."""
        if x.nbytes >= _LARGE:
            with contextlib.suppress(OutOfMemory, OSError):
                if lease := self._device.pool.lease(x.nbytes, "array", may_pin=True):
                    np.copyto(pinned := lease.array(x.dtype, x.shape, x.nbytes), x)
                    return pinned
        return x.copy()

    def _download(
        self, instance: Instance, call: Call, tensor: Borrowed, rows: slice | None
    ) -> NDArray[Any]:
        stream, start, size, shape = instance.lane.stream, 0, tensor.nbytes, tensor.shape
        if rows is not None:
            pitch, shape = size // shape[0], (rows.stop - rows.start, *shape[1:])
            start, size = rows.start * pitch, shape[0] * pitch
        if not size:
            return np.empty(shape, tensor.dtype)
        uses = [tensor.allocation, -call.id if call.producers else 0]
        stream.submit("copy", tuple(filter(None, uses)), ())
        data = self._device.backend.memory.read(tensor.address + start, size, stream.handle)
        stream.confirm()
        return data.view(tensor.dtype).reshape(shape)

    def _run(
        self, instance: Instance, findings: Findings, layout: Layout, members: Sequence[Member]
    ) -> list[Arrays]:
        """The members are gathered, padded and cut back by the same code as requests are."""
        calls = [self._calls(layout, member) for member in members]
        parts = [(call, 0, call.rows) for each in calls for call in each]
        job = Job(layout, parts, instance.lane.stream, layout in instance.replays)
        try:
            if job.replayed:
                instance.launch(job, on_worker=True)
                job.stream.raw.wait()
                instance.collect(job)
            else:
                self.has_enqueued = True
                instance.enqueue(job)
        except BaseException:
            instance.abandon(job)
            raise
        finally:
            findings.runs += 1
            findings.on_gpu += job.seconds
            both = zip(structs.astuple(findings.spent), structs.astuple(job.spent), strict=True)
            findings.spent = Spent(*[before + now for before, now in both])
        return [each[0].outputs for each in calls]

    def _calls(self, layout: Layout, member: Member) -> list[Call]:
        """Neighbours are copies of one row. The GPU reads a large one again for each of them."""
        if member.request is not None:
            return [self._call(layout, member)]
        row = {name: x for name, x in member.inputs.items() if name in layout.joined}
        if sum(x.nbytes for x in row.values()) >= _LARGE:
            return [self._call(layout, member._replace(rows=1))] * member.rows
        copies = {n: np.broadcast_to(x, resized(x.shape, 0, member.rows)) for n, x in row.items()}
        return [self._call(layout, member._replace(inputs=member.inputs | copies))]

    def _call(self, layout: Layout, member: Member) -> Call:
        length = padding = 0
        if lengths := self._loaded.lengths:
            name = next(iter(lengths.fill))
            length = member.inputs[name].shape[lengths.axis]
            padding = layout.shapes[name][lengths.axis] - length
        wanted = {} if member.request is None else self._everything
        form = Form(layout.group, member.rows, 0, padding, length, wanted)
        in_place = self._device.importer.in_place
        tensors = [in_place(member.inputs[slot.name]) for slot in layout.inputs.slots]
        return Call(0, layout.group, member.rows, 0, 0, 0, 0, tensors=tensors, form=form)
