"""Making CUDA graphs without disturbing the rest of the process.

While any stream of a context is capturing, to wait for that whole context is an error, on every
thread. ``torch.cuda.synchronize()`` does just that to the primary context. So we capture on a
stream of a green context, which shares the primary one's memory and kernels, and then move each
node of the graph to the primary context. We capture there only where that cannot be done, or where
it would leak and either nobody needs it or it has leaked enough (``leaks.py``).
"""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cuda.bindings import driver as cu

from trt_async.backends.base import Stream
from trt_async.backends.nvidia import leaks
from trt_async.backends.nvidia.driver import Device, capturing, check
from trt_async.backends.nvidia.streams import CudaStream
from trt_async.errors import InferenceError

_THREAD_LOCAL = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
_APART = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
_Node = cu.CUgraphNodeType


class CudaGraph:
    """Owns its executable graph."""

    def __init__(self, executable: Any, *, apart: bool) -> None:
        self.executable = executable
        self._apart = apart

    def close(self) -> None:
        cu.cuGraphExecDestroy(self.executable)
        if self._apart:
            leaks.graph_closed()


class CaptureStream(CudaStream):
    """It lasts as the process does, and is used only under the ``capturing`` lock."""

    def __init__(self, device: Device, new_stream: Callable[[], Any]) -> None:
        super().__init__(device, stream=new_stream())
        self._new_stream = new_stream
        self._auxiliary: list[int] = []

    def auxiliary(self, count: int) -> list[int]:
        """Streams like it, for TensorRT to fork into. While its own are part of a capture, no
        thread can use the default stream, and so none can make a context or run PyTorch."""
        while len(self._auxiliary) < count:
            self._auxiliary.append(int(self._new_stream()))
        return self._auxiliary[:count]


def capture(device: Device, submit: Callable[[Stream], None], *, apart: bool) -> CudaGraph:
    with capturing:
        graph = _capture_apart(device, submit) if apart else None
        if graph is None:
            graph = _record(_primary_stream(device.ordinal), submit)
    try:
        return CudaGraph(check(cu.cuGraphInstantiate(graph, 0)), apart=apart)
    finally:
        cu.cuGraphDestroy(graph)


def _record(stream: CudaStream, submit: Callable[[Stream], None]) -> Any:
    check(cu.cuStreamBeginCapture(stream.handle, _THREAD_LOCAL))
    try:
        submit(stream)
    except BaseException:
        failed, graph = cu.cuStreamEndCapture(stream.handle)
        if not failed:
            cu.cuGraphDestroy(graph)
        raise
    return check(cu.cuStreamEndCapture(stream.handle))


def _capture_apart(device: Device, submit: Callable[[Stream], None]) -> Any:
    """A graph of the primary context that was captured outside it, or None."""
    graph = None
    with suppress(InferenceError):
        if stream := _green_stream(device.ordinal):
            graph = _record(stream, submit)
            nodes = cu.cuGraphGetNodes(graph, check(cu.cuGraphGetNodes(graph)))[1]
            if all(map(_move_here, nodes)):
                return graph
    if graph is not None:
        cu.cuGraphDestroy(graph)
    return None


def _move_here(node: Any) -> bool:
    """A node whose parameters are set again belongs to the context that is current."""
    kind = check(cu.cuGraphNodeGetType(node))
    if kind == _Node.CU_GRAPH_NODE_TYPE_KERNEL:
        here, kernel = check(cu.cuCtxGetCurrent()), check(cu.cuGraphKernelNodeGetParams(node))
        kernel.ctx = here
        if int(kernel.kern):  # A function is tied to a context, and would overrule that.
            kernel.func = 0
        check(cu.cuGraphKernelNodeSetParams(node, kernel))
        return int(check(cu.cuGraphKernelNodeGetParams(node)).ctx) == int(here)
    if kind == _Node.CU_GRAPH_NODE_TYPE_MEMCPY:
        check(cu.cuGraphMemcpyNodeSetParams(node, check(cu.cuGraphMemcpyNodeGetParams(node))))
    elif kind == _Node.CU_GRAPH_NODE_TYPE_MEMSET:
        check(cu.cuGraphMemsetNodeSetParams(node, check(cu.cuGraphMemsetNodeGetParams(node))))
    else:
        return bool(kind == _Node.CU_GRAPH_NODE_TYPE_EMPTY)
    return True


@functools.cache
def _primary_stream(ordinal: int) -> CaptureStream:
    return CaptureStream(Device(ordinal), lambda: check(cu.cuStreamCreate(_APART)))


@functools.cache
def _green_stream(ordinal: int) -> CaptureStream | None:
    """None where there are no green contexts, as before CUDA 12.5."""
    device = Device(ordinal)
    try:
        kind = cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        everything = check(cu.cuDeviceGetDevResource(device.handle, kind))
        description = check(cu.cuDevResourceGenerateDesc([everything], 1))
        flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        context = check(cu.cuGreenCtxCreate(description, device.handle, flags))
        return CaptureStream(device, lambda: check(cu.cuGreenCtxStreamCreate(context, _APART, 0)))
    except (InferenceError, RuntimeError):  # The second is for a function that the driver lacks.
        return None
