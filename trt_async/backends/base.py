"""The seam. Everything above it is the same code on a GPU and in a dry-run.

A method that may block belongs on a thread that has called ``enter_thread``. Those that only put
work on a stream, or ask after it, may be called on any. A wrapper owns its native object and drops
it in ``close``. No function keeps one in a local variable across a ``raise``, where a traceback
would keep it too.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from trt_async.backends.moves import Move
from trt_async.backends.writes import Write
from trt_async.events import RunStarted, Shape
from trt_async.models.files import ModelFile
from trt_async.models.options import LoadOptions
from trt_async.models.signature import Signature
from trt_async.owners import AllocatorOwner, LoggerOwner, Memory, Owner
from trt_async.owners.base import Socket
from trt_async.owners.memory import VirtualMemory

Compute = Callable[[dict[str, NDArray[Any]]], dict[str, NDArray[Any]]]


class DeviceMemory(Memory, Protocol):
    def usage(self) -> tuple[int, int, int | None]:
        """Bytes used in the pool, reserved by it, and held by this process outside it."""

    def available(self) -> int: ...

    def trim(self) -> None: ...

    def drain(self) -> None:
        """Wait for every stream on the device, other libraries' too."""


class HostMemory(Protocol):
    """Pinned pages. ``array`` stays readable after ``close``."""

    address: int
    on_device: int  # Where kernels find them.

    @property
    def array(self) -> NDArray[np.uint8]: ...

    def write(self, offset: int, pieces: list[NDArray[Any]], size: int) -> None:
        """Copy arrays of ``size`` bytes in all, end to end."""

    def writes_in_background(self, piece: NDArray[Any]) -> bool:
        """Whether ``start_write`` would leave this array to other threads."""

    def start_write(
        self, offset: int, pieces: list[NDArray[Any]], size: int, owner: object
    ) -> Write | None:
        """Begin a ``write``, and keep ``owner`` until it ends. None if it has ended already."""

    def close(self) -> None: ...


class Graph(Protocol):
    def close(self) -> None: ...


class Stream(Protocol):
    @property
    def handle(self) -> int: ...

    def copy_in(self, address: int, host: int, size: int) -> None:
        """``host`` is an address in pinned memory, here and in ``copy_out``."""

    def copy_out(self, address: int, host: int, size: int) -> None: ...

    def read(self, address: int, host: NDArray[np.uint8]) -> None:
        """Like ``copy_out``, for any array. It may block, and so may ``write``."""

    def write(self, address: int, host: NDArray[np.uint8]) -> None: ...

    def copy(self, target: int, source: int, size: int) -> None: ...

    def copy_rows(
        self, target: int, target_pitch: int, source: int, source_pitch: int, width: int, rows: int
    ) -> None:
        """Copy rows of ``width`` bytes, which on each side begin a pitch apart."""

    def fill(self, address: int, element: bytes, count: int) -> None:
        """Repeat an element of 1, 2, 4 or 8 bytes."""

    def move(self, moves: Sequence[Move], table: int, rows: int, clock: int) -> None:
        """Move rows as the table says when the stream gets there.

        It writes the device's time, in nanoseconds, at ``clock`` before and 8 bytes on after.
        """

    def write_time(self, address: int) -> None: ...

    def mark(self, *, for_host: bool = False) -> object:
        """A point for other streams to ``follow``, or to ``wait`` for. It may outlive this one."""

    def follow(self, mark: Any) -> None: ...

    def launch(self, graph: Any) -> None: ...

    def done(self) -> bool:
        """Whether it has nothing left to do, or has failed. Any thread may ask, at any time."""

    def wait(self, mark: Any = None) -> None:
        """Sleep until it is done, or has reached a mark that was made for the host."""

    def check(self) -> None:
        """After a wait, or once it is done, raise the error that its work has met, if any."""

    def close(self) -> None: ...


class Context(Protocol):
    #: Hold it to make several calls with no wait for another context in between.
    turn: AbstractContextManager[Any]

    def bind(self, shapes: Mapping[str, Shape], addresses: Mapping[str, int]) -> None:
        """Set the inputs' shapes and addresses. A shape tensor's address is on the host."""

    def use_scratch(self, address: int) -> None:
        """Move it to other scratch memory. It must run once more before it is captured."""

    def bind_outputs(self, addresses: Mapping[str, int]) -> None:
        """These are apart from the inputs, because an input may have an output's name."""

    def output_shapes(self) -> dict[str, Shape]:
        """For the inputs that are bound and in place. An axis that depends on the data is -1."""

    def enqueue(self, stream: Any) -> None: ...

    def socket(self, owner: Owner) -> Socket:
        """For an output allocator, a debug listener or a profiler."""

    def close(self) -> None: ...


class Model(Protocol):
    signature: Signature
    scratch_size: int
    context_cost: int  # Device bytes that a context takes outside the allocator.
    context_for_each_shape: bool  # One that has run another shape could give a wrong answer.
    compiles: bool  # A context's first run of a shape waits for its kernels.
    epsilon: float  # The relative rounding error of the coarsest arithmetic that it may use.
    reshapes: float  # Changes of shape after which a context is to be replaced. Often infinite.

    def context(self, profile: int, scratch: int, stream: Any, *, one_shape: bool) -> Context:
        """``one_shape`` promises that it will run a single shape, and may be tuned for it."""

    def end_trials(self) -> None:
        """The contexts so far have been closed, and later ones should have their kernels."""

    def save_kernels(self) -> None:
        """Put in the cache on disk whatever has been compiled since the last call."""

    def layers(self) -> list[dict[str, Any]]:
        """The engine inspector's account of each layer."""

    def close(self) -> None: ...


class Backend(Protocol):
    header: RunStarted
    dlpack_device: tuple[int, int]  # Where its outputs say that they are.
    import_device: tuple[int, int]  # Where an input has to be, to be read in a stream's order.

    @property
    def machine(self) -> tuple[str, ...]:
        """What an entry of the cache depends on, of the libraries and the hardware."""

    @property
    def memory(self) -> DeviceMemory: ...

    @property
    def virtual_memory(self) -> VirtualMemory | str:
        """Memory for weights that can be paged out, or the reason that there is none."""

    def attach(self, allocator: AllocatorOwner, logger: LoggerOwner) -> None: ...

    def enter_thread(self) -> None: ...

    def stream(self, *, urgent: bool = False) -> Stream:
        """The GPU prefers an ``urgent`` stream's work to that of the others."""

    def intake(self) -> int:
        """An idle stream of ours, which a producer can be asked to put behind its own."""

    def mark(self, handle: int) -> object | None:
        """The present end of anybody's stream, to ``follow``. None if it has nothing left to do."""

    def capture(self, submit: Callable[[Stream], None]) -> Graph:
        """Record what ``submit`` puts on the stream that it is given, instead of running it."""

    def pin(self, size: int, *, striped: bool = False, file: int | None = None) -> HostMemory:
        """Only ``striped`` pages can be written in the background."""

    def find_pinned(self, address: int, size: int) -> int:
        """Where kernels find host memory that another library has pinned, or 0 if they cannot."""

    def load(self, file: ModelFile, options: LoadOptions) -> Model: ...

    def reference(self, file: ModelFile, options: LoadOptions) -> Compute | None:
        """The same model as another library computes it, if there is one that can."""

    def close(self) -> None:
        """Its memory lives on, for as long as any output is held in it."""
