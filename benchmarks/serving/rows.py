"""What is measured, and the targets."""

from typing import NamedTuple


class Row(NamedTuple):
    protocol: str  # It is "http" for binary tensors over HTTP, "json" or "grpc".
    model: str
    in_flight: int
    target: float | None = None  # This is a multiple of Triton's requests a second.
    p99_too: bool = False  # The target also asks for a p99 that is no worse than Triton's.
    app: bool = False  # ``InferenceApp`` is measured as well, and so is a bare ASGI app.

    @property
    def name(self):
        return f"{self.protocol}-{self.model}-{self.in_flight}"

    @property
    def aim(self):
        return f"{self.target}x" + " with a p99 no worse" * self.p99_too

    def is_met(self, ours, triton):
        fast = ours["requests_per_s"] >= self.target * triton["requests_per_s"]
        return fast and (not self.p99_too or ours["p99_ms"] <= triton["p99_ms"])


#: Those with a target come first, so that a run that is cut off has them.
ROWS = [
    Row("http", "resnet50", 128, 1.8, p99_too=True, app=True),
    Row("http", "small", 128, 4, app=True),
    Row("http", "resnet50", 1, 1.8),
    Row("http", "small", 1, 4, app=True),
    Row("grpc", "resnet50", 128, 1.4),
    Row("http", "detector", 32, 1.5),
    Row("http", "py_embed", 128, 2),
    Row("http", "py_classify", 128, 1.3),
    Row("http", "py_echo", 128, 1.5),
    Row("http", "py_echo", 1, 1.3),
    Row("json", "small", 128),
    Row("json", "resnet50fp32", 16),
]
