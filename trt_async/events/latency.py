"""A request's time, put together from the events about it."""

from collections.abc import Iterable

from msgspec.structs import astuple

from trt_async.events.records import Inferred, Parts

CAUSES: tuple[str, ...] = Parts.__struct_fields__


def added(parts: Iterable[Parts]) -> Parts:
    return Parts(*map(sum, zip(*map(astuple, parts), strict=True)))


def fitted(parts: Parts, most: int) -> Parts:
    """Scale them down if they add up to more, as times that ran side by side can."""
    total = sum(astuple(parts))
    return parts if total <= most else Parts(*(part * most // total for part in astuple(parts)))


def parts_of(event: Inferred, index: int, late_us: int) -> Parts:
    """For the request at this index, from ``infer`` until its caller ran again."""
    before = event.before_us[index] if event.before_us else Parts(queue=event.queued_us[index])
    return added([before, event.parts_us or Parts(), Parts(loop=late_us)])
