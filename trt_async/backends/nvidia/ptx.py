"""Loads and launches our one kernel, from the PTX file beside this one."""

import functools
from collections.abc import Sequence
from importlib import resources
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from trt_async.backends.moves import Move
from trt_async.backends.nvidia.driver import check

_MOVES = 29  # In one launch, since a kernel's arguments take at most 4 KiB.
_HEADER = 3
#: For each tensor. So many blocks fill the bus, and leave most of the GPU to other batches.
_BLOCKS = 32
_THREADS = 1024
_UNIT = 16  # The most bytes that a thread moves at a time.


@functools.cache
def _kernel() -> Any:
    """A library's kernel belongs to no context, so it serves every GPU, and a green context."""
    source = resources.files(__package__).joinpath("moves.ptx").read_bytes() + b"\0"
    library = check(cu.cuLibraryLoadData(source, [], [], 0, [], [], 0))
    return check(cu.cuLibraryGetKernel(library, b"move_rows"))


def move_rows(stream: Any, moves: Sequence[Move], table: int, rows: int, clock: int) -> None:
    for first in range(0, max(len(moves), 1), _MOVES):
        some = moves[first : first + _MOVES] or [Move()]
        units = max(move.row_size for move in some) // _UNIT
        # A small block finds room sooner on a busy GPU.
        threads = _THREADS if units >= 4 * _THREADS else _THREADS // 8
        across = max(min(_BLOCKS * _THREADS // (threads * rows), units // threads), 1)
        arguments = _arguments(table, 0 if first else clock, clock + 8, *some)
        shape = (rows, len(some), across, threads, 1, 1)
        check(cu.cuLaunchKernel(_kernel(), *shape, 0, stream, arguments.address, 0))


def write_time(stream: Any, address: int) -> None:
    arguments = _arguments(0, 0, address)
    check(cu.cuLaunchKernel(_kernel(), 1, 1, 1, 1, 1, 1, 0, stream, arguments.address, 0))


class _Arguments(NamedTuple):
    address: int  # Of a pointer to the kernel's one argument.
    memory: object


@functools.lru_cache(256)
def _arguments(table: int, start: int, end: int, *moves: Move) -> _Arguments:
    """``start`` and ``end`` are where to write the GPU's clock, or 0."""
    words = np.zeros(1 + _HEADER + _MOVES * len(Move._fields), np.int64)
    values = [words.ctypes.data + 8, table, start, end, *chain(*moves)]
    words[: len(values)] = values
    return _Arguments(values[0] - 8, words)
