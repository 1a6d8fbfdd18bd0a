"""Who waits longest? Splits latency by a value that was bound with ``structlog.contextvars``.

python examples/analysis/latency_by.py user run.jsonl
"""

import sys
from collections import defaultdict
from statistics import median

import trt_async
from trt_async.events import Inferred


def main(key: str, log: str) -> None:
    latencies = defaultdict(list)
    for event in trt_async.read(log):
        if isinstance(event, Inferred) and event.status == "ok":
            # A batch has one entry for each request that it answered, so none for its ``others``,
            # and no context at all if none bound any.
            contexts = event.context or [{}] * len(event.queued_us)
            for queued, context in zip(event.queued_us, contexts, strict=True):
                latencies[str(context.get(key, "-"))].append(queued + event.run_us)

    print(f"{key:20} {'answered':>9} {'median µs':>10} {'longest µs':>11}")
    for value, times in sorted(latencies.items(), key=lambda item: -median(item[1])):
        shown = repr(value)[1:-1]  # A caller's text must not move the cursor.
        print(f"{shown:20} {len(times):9,} {median(times):10,.0f} {max(times):11,}")


if __name__ == "__main__":
    main(*sys.argv[1:])
