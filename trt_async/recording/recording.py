"""One run's record: numbers its events, and feeds the gates, the file and the application."""

import contextlib
import time
from typing import Any

import msgspec
import structlog
from msgspec.structs import force_setattr

from trt_async.events import Event, Gap, Rotated, RunEnded, RunStarted
from trt_async.events.writer import LogTarget, LogWriter
from trt_async.gates import Report, Verdict
from trt_async.gates.checkpoints import CheckpointBuilder
from trt_async.gates.judges import RunJudge
from trt_async.owners import Journal
from trt_async.owners.transcript import new_run_id
from trt_async.recording.bridge import Bridge
from trt_async.recording.loop import Loop
from trt_async.recording.subscription import Subscription

_REVIEW_INTERVAL = 1.0  # Seconds between looks for the findings that are derived, not stored.


class Recording:
    def __init__(self, loop: Loop, header: RunStarted, log: LogTarget | None, logger: Any) -> None:
        """``logger`` gets every event. If it is None, structlog's default gets findings and
        errors, and if it is False, nobody is told."""
        self._loop = loop
        self.run = new_run_id()
        self._judge = RunJudge()
        self._writer = None if log is None else LogWriter(log, lambda gap: self.journal.emit(gap))
        if self._writer:
            self._writer.begin(msgspec.structs.replace(header, run=self.run, seq=1))
        self._checkpoints = CheckpointBuilder() if self._writer and self._writer.rotates else None
        self._logger = structlog.get_logger("trt_async") if logger is None else logger
        self._verbose = logger not in (None, False)
        self._subscriptions: list[Subscription] = []
        self._announced: set[object] = set()
        self._reviewed = (time.monotonic(), 0)
        self._bridge = Bridge(loop, self._deliver, self._commit)
        self.monitor, self.watch_while = self._bridge.monitor, self._bridge.watch_while
        self.journal = Journal(self._bridge.emit, header.line)
        self.journal.emit(header)

    def report(self) -> Report:
        self._bridge.drain()
        with self._bridge.delivering:
            return Report.of([self._judge.report(live=True)])

    def subscription(self, capacity: int) -> Subscription:
        return Subscription(self._loop, capacity, self._subscribe, self._unsubscribe)

    def close(self) -> None:
        """End the run, with no help from the loop. It blocks until the file has everything."""
        self._bridge.close()
        if self._writer:  # If the disk fails now, the live verdict should know.
            self._writer.flush()
        with self._bridge.delivering:
            self._bridge.drain()
            self._deliver([RunEnded()])  # Not through the bridge, where others could follow it.
            self._commit()
            self._announce_findings()
            for subscription in self._subscriptions:
                subscription._end()
        if self._writer:
            self._writer.close()
            self._bridge.drain()

    def _subscribe(self, subscription: Subscription) -> None:
        self._bridge.drain()
        with self._bridge.delivering:
            self._subscriptions.append(subscription)
            if self._judge.run.ended:
                subscription._end()

    def _unsubscribe(self, subscription: Subscription) -> None:
        with self._bridge.delivering:
            self._subscriptions.remove(subscription)

    def _deliver(self, events: list[Event]) -> None:
        run = self._judge.run
        if run.ended:  # An output that outlived the harness, or news that the end was not written.
            run.loss = run.loss or next((e.reason for e in events if isinstance(e, Gap)), "")
            return
        if self._writer and self._checkpoints and self._judge.seq and self._writer.full:
            self._publish([Rotated()])
            self._writer.rotate()
            self._publish([self._checkpoints.checkpoint(self._judge.earlier())])
        self._publish(events)
        then, findings = self._reviewed
        if len(run.findings) > findings or time.monotonic() > then + _REVIEW_INTERVAL:
            self._announce_findings()

    def _publish(self, events: list[Event]) -> None:
        run, verbose = self.run, self._verbose
        for seq, event in enumerate(events, self._judge.seq + 1):
            force_setattr(event, "run", run)
            force_setattr(event, "seq", seq)
        self._judge.feed(events)
        if self._checkpoints:
            self._checkpoints.feed(events)
        if self._writer:
            # The header, which comes first, was written as the log opened.
            self._writer.add(events[1:] if events[0].seq == 1 else events)
            if self._checkpoints:
                self._writer.commit()
        for subscription in self._subscriptions:
            subscription._offer(events)
        for event in events:
            if verbose or event.level == "error":
                self._tell(msgspec.to_builtins(event))

    def _commit(self) -> None:
        if self._writer:
            self._writer.commit()

    def _announce_findings(self) -> None:
        self._reviewed = (time.monotonic(), len(self._judge.run.findings))
        for finding in self._judge.report(live=True).findings:
            key = (finding.gate, finding.check, finding.events)
            if key not in self._announced:
                self._announced.add(key)
                level = "error" if finding.verdict is Verdict.FAILED else "warning"
                self._tell({"event": "trt.finding", "level": level, **msgspec.to_builtins(finding)})

    def _tell(self, fields: dict[str, Any]) -> None:
        """Pass an event to structlog. Should that write to the log's own file, the renamed
        ``seq`` keeps its copy from being read as evidence."""
        if self._logger is False:
            return
        fields.pop("timestamp", None)
        if "seq" in fields:
            fields["event_seq"] = fields.pop("seq")
        # A broken log handler is the application's affair, and must not cost the evidence.
        with contextlib.suppress(Exception):
            getattr(self._logger, fields.pop("level"))(fields.pop("event"), **fields)
