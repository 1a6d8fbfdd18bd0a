"""From the flag ``--lengths``, or the repository's parameter of that name, to length buckets."""

import msgspec

from trt_async.errors import InvalidInput
from trt_async.tensors.padding import LengthBuckets

EXAMPLE = '{"axis":1,"sizes":[32,128],"fill":{"ids":0}}'


class _Lengths(msgspec.Struct, forbid_unknown_fields=True):
    axis: int
    sizes: list[int]
    fill: dict[str, int | float]
    cut: list[str] = []


def parse_lengths(text: str) -> LengthBuckets:
    try:
        return LengthBuckets(*msgspec.structs.astuple(msgspec.json.decode(text, type=_Lengths)))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidInput(f"length buckets are JSON, as {EXAMPLE}: {error}") from error
