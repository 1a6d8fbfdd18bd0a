"""A trace for Perfetto, in Chrome's JSON trace format, written as the events arrive.

Each run is a process and each lane a thread. Slices on one thread must nest, so waits in the
queue, stages, loads, delays and stalls, which overlap freely, are asynchronous slices.
"""

from dataclasses import dataclass, field
from typing import Any, BinaryIO

import msgspec

from trt_async.analysis.incidents import incident
from trt_async.events import (
    Allocated,
    Delayed,
    Dropped,
    EngineClosed,
    EngineLoaded,
    EngineOpened,
    Event,
    GraphCaptured,
    HostSampled,
    Inferred,
    LoopStalled,
    MemorySampled,
    PagedIn,
    PagedOut,
    PipelineEnded,
    Released,
    Rollout,
    RunStarted,
    ServerRefused,
    Status,
)
from trt_async.gates.names import Names


@dataclass
class _Thread:
    id: int
    free_at: int = 0


@dataclass
class _Process:
    id: int
    live: int = 0
    sizes: dict[int, int] = field(default_factory=dict)
    names: Names = field(default_factory=Names)
    lanes: dict[int, dict[int, _Thread]] = field(default_factory=dict)  # By engine.


class Trace:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._runs: dict[str, _Process] = {}
        self._ids = 0  # Perfetto wants no two processes or threads to share one.
        self._separator = b"\n"
        file.write(b'{"traceEvents":[')

    def close(self) -> None:
        self._file.write(b"\n]}\n")

    def add(self, event: Event) -> None:
        if event.run not in self._runs:
            self._runs[event.run] = _Process(self._new_id())
        run, now = self._runs[event.run], round(event.timestamp * 1e6)
        match event:
            case Inferred():
                self._inferred(run, event, now)
            case Dropped():
                facts = {"request": event.request, "queued_us": event.queued_us, "seq": event.seq}
                self._write(run, "i", f"request dropped: {event.reason}", now, s="p", args=facts)
            case PipelineEnded():
                self._pipeline(run, event, now)
            case ServerRefused():
                self._write(run, "i", "requests refused", now, s="p", args=event.counts)
            case Rollout():
                rollout = {"versions": event.versions, "diagnostic": event.diagnostic}
                self._write(run, "i", f"{event.name} {event.outcome}", now, s="p", args=rollout)
            case Allocated() | PagedIn():
                run.sizes[event.allocation] = event.size
                run.live += event.size
                self._write(run, "C", "live", now, args={"bytes": run.live})
            case Released(status=Status.OK) | PagedOut():
                run.live -= run.sizes.pop(event.allocation, 0)
                self._write(run, "C", "live", now, args={"bytes": run.live})
            case MemorySampled():
                for name in ("pool_reserved", "unattributed"):
                    if (size := getattr(event, name)) is not None:
                        self._write(run, "C", name, now, args={"bytes": size})
            case HostSampled():
                self._write(run, "C", "host_resident", now, args={"bytes": event.resident})
            case LoopStalled():
                start = now - event.lag_us
                self._span(run, "event loop stalled", start, now, every_thread=event.every_thread)
            case Delayed():
                name = f"{run.names[event.engine]}, delayed: {event.cause}"
                self._span(run, name, now - event.delay_us, now, shapes=event.shapes)
            case RunStarted():
                name = f"run {event.run} ({event.gpu or event.backend})"
                self._write(run, "M", "process_name", 0, args={"name": name})
            case EngineOpened():
                run.names.opened(event)
            case EngineLoaded():
                name = f"load {run.names[event.engine]}"
                self._span(run, name, now - round(event.seconds * 1e6), now)
            case EngineClosed():
                run.names.closed(event)
                run.lanes.pop(event.engine, None)
            case GraphCaptured():
                self._write(run, "i", "graph captured", now, s="p", args={"shapes": event.shapes})
        if words := incident(event):
            self._write(run, "i", event.event, now, s="p", args={"what": str(words)})

    def _inferred(self, run: _Process, event: Inferred, now: int) -> None:
        run.names.inferred(event)
        name = run.names[event.engine]
        lanes = run.lanes.setdefault(event.engine, {})
        if (lane := lanes.get(event.lane)) is None:
            lane = lanes[event.lane] = _Thread(self._new_id())
            title = f"{name}, lane {event.lane}" if event.requests or event.others else name
            self._write(run, "M", "thread_name", 0, tid=lane.id, args={"name": title})
        # The event is stamped a moment after the end, which could overlap the slice before.
        start = max(now - event.run_us, lane.free_at)
        lane.free_at = max(start, now)
        facts = {
            "requests": event.requests,
            "others": event.others,
            "status": event.status,
            "seq": event.seq,
            "shapes": event.shapes,
            "parts_us": event.parts_us,
        }
        self._write(run, "X", event.path, start, tid=lane.id, dur=lane.free_at - start, args=facts)
        for request, queued in zip(event.requests, event.queued_us, strict=False):
            if queued:
                self._span(run, f"{name}, queued", start - queued, start, request=request)

    def _pipeline(self, run: _Process, event: PipelineEnded, now: int) -> None:
        began = now - event.stages[0].total_us
        for index, stage in enumerate(event.stages):
            name, start = (
                f"{'stage' if index else 'pipeline'} {stage.model}",
                began + stage.start_us,
            )
            facts = {"request": event.request, "outcome": stage.outcome, "wait_us": stage.wait_us}
            self._span(run, name, start, start + stage.total_us, **facts)

    def _span(self, run: _Process, name: str, start: int, end: int, **args: object) -> None:
        key = {"local": self._new_id()}
        self._write(run, "b", name, max(start, 0), cat="trt", id2=key, args=args)
        self._write(run, "e", name, end, cat="trt", id2=key)

    def _new_id(self) -> int:
        self._ids += 1
        return self._ids

    def _write(self, run: _Process, phase: str, name: str, time: int, **more: Any) -> None:
        fields = {"ph": phase, "name": name, "ts": time, "pid": run.id, "tid": run.id, **more}
        self._file.write(self._separator + msgspec.json.encode(fields))
        self._separator = b",\n"
