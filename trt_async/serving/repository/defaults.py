"""The defaults that Triton gives the configuration of an engine and of a Python model alike."""

from trt_async.serving.models.spec import SequenceBatching
from trt_async.serving.repository.config import Message


def fill_in(config: Message) -> None:
    for side in ("input", "output"):
        if not config.optimization.HasField(f"{side}_pinned_memory"):
            getattr(config.optimization, f"{side}_pinned_memory").enable = True
    for owner, name in ((config, "dynamic_batching"), (config.sequence_batching, "oldest")):
        sizes = getattr(owner, name).preferred_batch_size
        if owner.HasField(name) and config.max_batch_size and not sizes:
            sizes.append(config.max_batch_size)
    if config.HasField("sequence_batching"):
        batching = config.sequence_batching
        idle = batching.max_sequence_idle_microseconds or SequenceBatching.idle_timeout_us
        batching.max_sequence_idle_microseconds = idle
