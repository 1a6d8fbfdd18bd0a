"""Who waits longest? Splits latency by a value that was bound with ``structlog.contextvars``.

python examples/analysis/latency_by.py user run.jsonl
"""

import sys
from collections import defaultdict
from statistics import median

from msgspec.structs import astuple

import trt_async
from trt_async.events import Inferred, Resumed
from trt_async.events.latency import parts_of


def main(key: str, log: str) -> None:
    answered = []
    late_us = {}
    for event in trt_async.read(log):
        if isinstance(event, Inferred) and event.status == "ok":
            answered.append(event)
        elif isinstance(event, Resumed):  # It follows an execution whose callers had to be woken.
            for request, late in zip(event.requests, event.late_us, strict=True):
                late_us[event.run, request] = late

    latencies = defaultdict(list)
    for event in answered:
        for index, request in enumerate(event.requests):
            # An execution has no context at all if none of its callers bound any.
            value = event.context[index].get(key, "-") if event.context else "-"
            parts = parts_of(event, index, late_us.get((event.run, request), 0))
            undivided = 0 if event.parts_us else event.run_us  # Format 1 has no parts.
            latencies[str(value)].append(sum(astuple(parts)) + undivided)

    print(f"{key:20} {'answered':>9} {'median µs':>10} {'longest µs':>11}")
    for value, times in sorted(latencies.items(), key=lambda item: -median(item[1])):
        shown = repr(value)[1:-1]  # A caller's text must not move the cursor.
        print(f"{shown:20} {len(times):9,} {median(times):10,.0f} {max(times):11,}")


if __name__ == "__main__":
    main(*sys.argv[1:])
