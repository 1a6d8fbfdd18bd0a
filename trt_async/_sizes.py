"""Sizes in bytes, as people write them."""

import re
from fractions import Fraction

from trt_async.errors import InvalidInput

_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,18})?) ?(?:([kmgt])(i)?)?b?")


def parse_size(text: str) -> int:
    """As in Kubernetes, ``8Gi`` and ``8GiB`` count in 1,024s, and ``8G`` and ``8GB`` in 1,000s."""
    if found := _SIZE.fullmatch(text.strip().lower()):
        number, prefix, binary = found.groups()
        if prefix or "." not in number:
            power = "kmgt".index(prefix) + 1 if prefix else 0
            size: int = int(Fraction(number) * (1024 if binary else 1000) ** power)
            if size < 2**63:
                return size
    raise InvalidInput(f"a size is a whole number of bytes, or is spelt as 8GiB, got {text!r}")
