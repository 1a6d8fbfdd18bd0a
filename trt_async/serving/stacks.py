"""Between one request's tensors, which may be BYTES, and the stacks of several."""

from collections.abc import Mapping

import numpy as np

from trt_async.serving.interface import Tensor
from trt_async.serving.strings import BYTES, Strings
from trt_async.tensors.stack import Stack


def stack_of(tensor: Tensor) -> Stack:
    data = tensor.data if isinstance(tensor, Strings) else tensor.ravel().view("B")
    return Stack(tensor.dtype, tensor.shape, data[None])


def tensor_of(stack: Stack, position: int) -> Tensor:
    """A part that is only lent, as a front end's memory is, is copied."""
    if type(data := stack.parts[position]) is not np.ndarray:
        data = np.frombuffer(bytearray(data), np.uint8)
    if stack.dtype == BYTES:
        return Strings(stack.shape, data)
    return np.ndarray(stack.shape, stack.dtype, data)


def stacks_of(tensors: Mapping[str, Tensor]) -> dict[str, Stack]:
    return {name: stack_of(tensor) for name, tensor in tensors.items()}


def tensors_of(stacks: Mapping[str, Stack]) -> dict[str, Tensor]:
    """Those of the first request."""
    return {name: tensor_of(stack, 0) for name, stack in stacks.items()}


def joined(first: Mapping[str, Stack], then: Mapping[str, Stack]) -> dict[str, Stack] | None:
    """The stacks of both sets of requests, or None if those are not alike. No data is copied."""
    both = {
        name: Stack(stack.dtype, stack.shape, [*stack.parts, *more.parts])
        for name, stack in first.items()
        if (more := then.get(name)) and (more.dtype, more.shape) == (stack.dtype, stack.shape)
    }
    return both if len(both) == len(first) == len(then) else None
