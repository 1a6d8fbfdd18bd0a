"""The priorities and queue policies of ``dynamic_batching``."""

from dataclasses import replace

from trt_async.errors import InvalidModel
from trt_async.serving.models.spec import ModelSpec, QueuePolicy
from trt_async.serving.repository.config import Message


def with_queues(spec: ModelSpec, batching: Message) -> ModelSpec:
    """As in Triton, a model with no ``priority_levels`` has one queue, with the default policy."""
    spec = replace(spec, queue_policy=_policy(batching.default_queue_policy))
    if not (levels := batching.priority_levels):
        return spec
    policies = batching.priority_queue_policy
    named = [("default_priority_level", batching.default_priority_level)]
    for field, level in named + [("each key of priority_queue_policy", key) for key in policies]:
        if not 1 <= level <= levels:
            raise InvalidModel(f"{field} must be from 1 to priority_levels, {levels}, got {level}")
    return replace(
        spec,
        priority_levels=levels,
        default_priority=batching.default_priority_level,
        priority_queue_policies={level: _policy(policies[level]) for level in policies},
    )


def _policy(policy: Message) -> QueuePolicy:
    return QueuePolicy(
        "delay" if policy.timeout_action == policy.DELAY else "reject",
        policy.default_timeout_microseconds,
        policy.allow_timeout_override,
        policy.max_queue_size,
    )
