"""Tensors whose types and shapes travel with them, because no ``Format`` could foretell them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from trt_async.serving.frontends.messages import CODES, TYPES, Packed
from trt_async.serving.interface import Tensor
from trt_async.serving.protocol import bytes_of
from trt_async.serving.strings import BYTES, Strings

ALIGNMENT = 64


def aligned(offset: int) -> int:
    return offset + -offset % ALIGNMENT


def pack(tensors: Mapping[str, Tensor], block: memoryview, start: int) -> list[Packed]:
    """Copy them into the block, from ``start`` on. One that does not fit goes in its message."""
    packed: list[Packed] = []
    for name, tensor in tensors.items():
        if (end := start + tensor.nbytes) <= len(block):
            block[start:end] = bytes_of(tensor)
            packed.append((name, CODES[tensor.dtype], tensor.shape, (start, end)))
            start = aligned(end)
        else:
            packed.append(inline(name, tensor))
    return packed


def pack_part(stacks: Mapping[str, Any], position: int, block: memoryview) -> list[Packed]:
    """The same for one request's part of each stack, from the start of the block."""
    packed: list[Packed] = []
    start = 0
    for name, stack in stacks.items():
        part = stack.parts[position]
        if (end := start + len(part)) <= len(block):
            block[start:end] = part
            packed.append((name, CODES[stack.dtype], stack.shape, (start, end)))
            start = aligned(end)
        else:
            packed.append((name, CODES[stack.dtype], stack.shape, part.data))
    return packed


def inline(name: str, tensor: Tensor) -> Packed:
    data: Any = bytes_of(tensor)  # The encoder takes any buffer for bytes.
    return name, CODES[tensor.dtype], tensor.shape, data


def span_of(packed: Iterable[Packed]) -> tuple[int, int]:
    """Where those that are in the block begin and end."""
    spans = [data for _, _, _, data in packed if type(data) is tuple]
    return (min(spans)[0], max(spans)[1]) if spans else (0, 0)


def unpack(packed: Iterable[Packed], block: Any = b"", start: int = 0) -> dict[str, Tensor]:
    """Views that keep ``block`` alive. It has the bytes of their block from ``start`` on."""
    tensors: dict[str, Tensor] = {}
    for name, code, shape, data in packed:
        if type(data) is tuple:
            buffer, offset, size = block, data[0] - start, data[1] - data[0]
        else:
            buffer, offset, size = data, 0, len(data)
        if (dtype := TYPES[code]) == BYTES:
            tensors[name] = Strings(shape, np.ndarray(size, np.uint8, buffer, offset))
        else:
            tensors[name] = np.ndarray(shape, dtype, buffer, offset)
    return tensors
