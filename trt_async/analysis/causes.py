"""The words for each cause of a slow request, and for each way in which a request can end."""

from collections.abc import Sequence

from trt_async.analysis.times import main_cause
from trt_async.events.latency import CAUSES

#: Each of these follows "was spent", and names no other cause.
ACTIVITIES = {
    "queue": "waiting in the queue",
    "compile": "waiting for kernels or a graph to compile",
    "memory": "waiting for memory",
    "copy": "in the copy of inputs and outputs",
    "gpu": "on the GPU",
    "loop": "waiting for the event loop or the GIL",
    "paging": "waiting for its engine's weights to be paged in",
}

REMEDIES = {
    "queue": "Give bulk work a higher priority number than urgent requests, or set a timeout. "
    "To serve more, raise max_batch or lanes. To refuse work sooner, lower max_queue.",
    "compile": "Call engine.warmup() with these shapes before serving, and keep the cache between "
    "runs. If there are many shapes, pad them with max_batch or LengthBuckets, or raise graphs.",
    "memory": "Call engine.warmup() so that buffers exist before requests come. If memory was "
    "refused, raise memory_limit, lower lanes, graphs or max_batch, or hold fewer device outputs.",
    "copy": "Ask only for the outputs that you need with outputs=, keep them on the GPU with "
    "device_outputs=, or pass inputs that are smaller or already on the GPU.",
    "gpu": 'If that time is usual, load with precision="fp16" or a lower max_batch, and find slow '
    "layers with profile=True. If not, look for other work on the GPU, or an input's producer.",
    "loop": "Move blocking calls off the event loop, for example with anyio.to_thread.run_sync. "
    "Work that holds the GIL, or more work than one loop can do, needs another process.",
    "paging": "The engines' weights do not all fit on the GPU. Raise memory_limit, close engines "
    'that you do not need, or load with precision="fp16". Raise pinned_limit for faster copies.',
}

FOR_AN_AUDIT = (
    "Audits become rare once each size of batch has run a few times, so send some real requests "
    "before serving. To go without them, load with audit=False."
)

#: Each of these follows the name of a request.
ENDINGS = {
    "answered": "was answered",
    "failed": "failed",
    "cancelled": "was cancelled",
    "expired": "expired",
    "overloaded": "was refused as overloaded",
    "invalid": "was refused as invalid",
    "closed": "was refused by a closed engine",
}

#: For a request that was turned away before any of its time was measured.
REFUSALS = {
    "overloaded": "Send less, sleep before trying again, or raise max_queue or max_queue_bytes.",
    "invalid": "Read the error that infer raised, which says what was wrong with the request.",
    "closed": "Keep the engine open until its callers have finished.",
}


def blame(times: Sequence[float], whose: str) -> str:
    """A sentence that names the main cause and no other, or nothing if there is no time."""
    if not any(times):
        return ""
    share = f"{max(times) / sum(times):.0%} of {whose} time was spent"
    if cause := main_cause(times):
        return f"The main cause is {cause}: {share} {ACTIVITIES[cause]}."
    return f"The main cause cannot be told: {share} on a lane, and the log does not split that."


def in_seconds(times: Sequence[float], split: bool) -> dict[str, float | None]:
    """Largest first. Where the log does not ``split`` all the time, no figure means unknown."""
    ranked = sorted(zip(CAUSES, times, strict=False), key=lambda it: -it[1])
    return {cause: seconds(us) if us or split else None for cause, us in ranked}


def seconds(us: float) -> float:
    return round(us) / 1e6
