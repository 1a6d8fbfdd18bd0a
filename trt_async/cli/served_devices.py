"""From ``serve``'s options for devices and logs, to a harness for each device."""

import logging
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import structlog

from trt_async import Harness, InvalidInput, Rotating, open_harness
from trt_async.events.logfile import STANDARD_OUTPUT

Log = Rotating | Path | None


def parse_devices(text: str) -> list[int]:
    numbers = [number.strip() for number in text.split(",")]
    if not all(number.isdecimal() for number in numbers):
        raise InvalidInput(f"--device is a GPU's number, or several, as in 0,1, got {text!r}")
    return list(map(int, numbers))


def logs_for(count: int, log: Path | None, max_bytes: int, total_bytes: int) -> list[Log]:
    """A log that rotates belongs to one harness. So the others each get a file beside it, and
    they all share the total."""
    if str(log) == STANDARD_OUTPUT:
        return [log] * count
    if 0 < total_bytes < 2 * max_bytes * (count if log else 1):
        raise InvalidInput(
            f"--log-total-bytes ({total_bytes}) must be at least twice --log-max-bytes "
            f"({max_bytes}){' for each device' if count > 1 else ''}"
        )
    if not (log and max_bytes):
        return [log] * count
    paths = [log, *(Path(f"{log}.replica{number}") for number in range(1, count))]
    return [Rotating(path, max_bytes, total_bytes // count or None) for path in paths]


def logger_for(verbosity: int) -> Any:
    """With None, a harness prints only its errors and findings."""
    if not verbosity:
        return None
    level = logging.INFO if verbosity == 1 else logging.DEBUG
    return structlog.wrap_logger(
        structlog.PrintLogger(sys.stderr),
        wrapper_class=structlog.make_filtering_bound_logger(level),
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            # It gives each value's repr, so a name cannot hold a control character.
            structlog.processors.KeyValueRenderer(key_order=["timestamp", "level", "event"]),
        ],
    )


@asynccontextmanager
async def open_harnesses(
    devices: Sequence[int], logs: Sequence[Log], **options: Any
) -> AsyncIterator[list[Harness]]:
    async with AsyncExitStack() as stack:
        yield [
            await stack.enter_async_context(open_harness(log, device=device, **options))
            for device, log in zip(devices, logs, strict=True)
        ]
