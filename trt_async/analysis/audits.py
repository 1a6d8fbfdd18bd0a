"""What the audit has compared for one engine, what it found, and what that cost."""

from dataclasses import dataclass

from trt_async.analysis.measures import clip, counted, format_us
from trt_async.events import Audited, Mismatched
from trt_async.gates.answers import describe_mismatch


@dataclass
class AuditTotals:
    batches: int = 0
    requests: int = 0
    comparisons: int = 0
    excused: int = 0
    share: float = 0.0  # Of its tolerance, that the largest difference had.
    lane_us: int = 0
    gpu_us: int = 0
    mismatch: str = ""  # The first, in words.

    def add(self, event: Audited | Mismatched, engine: str) -> None:
        if isinstance(event, Mismatched):
            self.mismatch = self.mismatch or clip(describe_mismatch(event, engine), 600)
            return
        self.batches += 1
        self.requests += event.requests
        self.comparisons += event.comparisons
        self.excused += event.excused
        self.share = max(self.share, event.share)
        self.lane_us += event.audit_us
        self.gpu_us += event.gpu_us

    def summary(self, engine: str) -> str:
        batches = f"{self.batches:,} {'batch' if self.batches == 1 else 'batches'}"
        done = (
            f"The audit of {engine} compared {counted(self.requests, 'request')} in {batches}, "
            f"which took {format_us(self.lane_us)}, with {format_us(self.gpu_us)} on the GPU."
        )
        if self.mismatch:
            return f"{done} It found that {self.mismatch}. From then on each request ran alone."
        if self.excused:
            return f"{done} It put {counted(self.excused, 'difference')} down to ties or chance."
        if self.share:
            return f"{done} The largest difference was {self.share:.2g} of its tolerance."
        return f"{done} It found no difference."
