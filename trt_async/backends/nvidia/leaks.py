"""Keeps two leaks of TensorRT-RTX 1.6 within bounds.

To identify the GPU, it loads four small CUDA modules that it never unloads, which take 0.15 MiB. It
does so for each call that serialises or deserialises kernels, and for each enqueue on a stream of a
green context. Only the end of the CUDA context would free them.
"""

import sys

#: The calls for kernels that closed engines may have made, which have then left 8 MiB. After that a
#: process compiles its kernels afresh. An open engine's calls are bounded by its shapes.
ALLOWANCE = 54

#: The packages from which a program may wait for the whole GPU.
_NEIGHBOURS = (
    *("torch", "cupy", "jax", "tensorflow", "paddle", "numba.cuda", "pycuda", "warp", "rmm"),
    *("nvidia.dali", "cvcuda", "polygraphy", "cuda.core", "cuda.bindings.runtime", "cuda.cudart"),
)

#: The graphs that may be captured in a green context and then closed, which have then left 60 MiB.
#: After that a process captures in the primary context. The open graphs are bounded by the lanes.
GRAPH_ALLOWANCE = 400

# To append to these is atomic.
left_behind: list[int] = []  # By each closed runtime cache.
closed_graphs: list[None] = []


def may_copy_kernels() -> bool:
    return sum(left_behind) < ALLOWANCE


def graph_closed() -> None:
    if len(closed_graphs) < GRAPH_ALLOWANCE:
        closed_graphs.append(None)


def may_capture_apart() -> bool:
    return len(closed_graphs) < GRAPH_ALLOWANCE and has_neighbours()


def has_neighbours() -> bool:
    """Whether a capture in the primary context could make another library's call fail."""
    return any(name in sys.modules for name in _NEIGHBOURS)
