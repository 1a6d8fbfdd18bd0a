"""Triton's priority levels and queue policies, in the engine's terms."""

from msgspec import Struct

from trt_async.serving.models.spec import ModelSpec, QueuePolicy

_UNCONFIGURED = QueuePolicy(allow_timeout_override=True)


class Terms(Struct, frozen=True, gc=False):
    """How one request waits. Priorities are even, so a delayed request fits between two levels."""

    priority: int
    timeout: float | None
    delay: bool  # If it is late, it waits on with the next priority instead of expiring.
    max_queue_size: int

    @property
    def may_be_delayed(self) -> bool:
        return self.delay and bool(self.timeout)

    def after(self, seconds: float) -> "Terms":
        """The terms of a request that has already waited for this long."""
        left = self.timeout and max(self.timeout - seconds, 1e-6)
        return Terms(self.priority, left, self.delay, self.max_queue_size)


def terms_of(spec: ModelSpec, level: int, timeout_us: int) -> Terms:
    if spec.priority_levels or spec.queue_policy:
        level = level if 1 <= level <= spec.priority_levels else spec.default_priority
    policy = spec.priority_queue_policies.get(level) or spec.queue_policy or _UNCONFIGURED
    allowed = policy.default_timeout_us
    if timeout_us and policy.allow_timeout_override:  # It can only be shortened.
        allowed = min(timeout_us, allowed or timeout_us)
    return Terms(
        2 * (max(level, 1) - max(spec.default_priority, 1)),  # Models' default levels are equal.
        allowed / 1e6 if allowed else None,
        policy.timeout_action == "delay",
        policy.max_queue_size,
    )
