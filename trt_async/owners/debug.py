"""The owner behind ``IDebugListener``."""

import math
import traceback
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from trt_async.events import (
    Collected,
    Expecting,
    Interface,
    Shape,
    Status,
    Synchronized,
    TensorSeen,
)
from trt_async.owners.base import Owner, callback
from trt_async.owners.blame import Sources, find_origin
from trt_async.owners.journal import Journal, scrub
from trt_async.owners.memory import Memory, borrow

#: Gets a summary and a read-only view, which is valid only until it returns.
TensorHandler = Callable[[TensorSeen, NDArray[Any]], None]

DEFAULT_COPY_LIMIT = 64 << 20
_CHUNK = 1 << 20  # Elements summarised at a time, so that no temporary is as large as the tensor.


@dataclass
class Trace:
    """The debug tensors of one request, in the order that they arrived."""

    tensors: list[TensorSeen] = field(default_factory=list)
    copies: dict[str, NDArray[Any]] = field(default_factory=dict)
    too_large: list[str] = field(default_factory=list)  # Wanted, but past the byte cap.
    missing: list[str] = field(default_factory=list)  # Asked for, and never arrived.
    outputs: dict[str, Any] = field(default_factory=dict)
    _layers: Mapping[str, str] = field(default_factory=dict, repr=False)
    _sources: Sources = field(default_factory=dict, repr=False)
    #: The tensors that hold a NaN or a +Inf, as no mask does.
    _severe: set[str] = field(default_factory=set, repr=False)

    @property
    def first_bad(self) -> TensorSeen | None:
        """The tensor in which the outputs' NaN or Inf began.

        If the outputs are finite, it is the first that holds a NaN or a +Inf, since a -Inf that
        does no harm is a mask.
        """
        tensors, severe, bad_outputs = list(self.tensors), set(self._severe), []
        arrived = {seen.tensor for seen in tensors if seen.nans or seen.infs}
        for name, array in self.outputs.items():
            summary = _summarise(array)
            if summary["nans"] or summary["infs"]:
                bad_outputs.append(name)
                if name not in arrived:  # TensorRT need not deliver an output as a debug tensor.
                    seen = TensorSeen(0, 0, name, str(array.dtype), "host", array.shape)
                    tensors.append(replace(seen, layer=self._layers.get(name, ""), **summary))
                    if _is_severe(tensors[-1], array):
                        severe.add(name)
        if bad_outputs and self._sources:
            return find_origin(tensors, severe, self._sources, bad_outputs)
        bad = [seen for seen in tensors if seen.nans or seen.infs]
        suspects = [seen for seen in bad if seen.tensor in severe]
        harmless = self.outputs and not bad_outputs
        return next(iter(suspects if harmless else suspects or bad), None)


class DebugOwner(Owner):
    """Summarises each tensor while TensorRT's address for it is still valid.

    ``layers`` maps a tensor's name to the layer that writes it, and ``sources`` to the tensors
    that this layer reads.
    """

    interface = Interface.DEBUG_LISTENER

    def __init__(
        self,
        journal: Journal,
        memory: Memory,
        *,
        layers: Mapping[str, str] | None = None,
        sources: Sources | None = None,
        handler: TensorHandler | None = None,
    ) -> None:
        super().__init__(journal)
        self._memory = memory
        self._layers = layers or {}
        self._sources = sources or {}
        self._handler = handler
        self._request = 0
        self._trace: Trace | None = None
        self._wanted: Collection[str] = ()
        self._room = 0

    def expect(
        self,
        request: int,
        tensors: Collection[str] = (),
        copy: Collection[str] = (),
        limit: int = DEFAULT_COPY_LIMIT,
    ) -> Trace:
        """Begin an enqueue. The trace fills as it runs, with copies of up to ``limit`` bytes."""
        asked = tuple(dict.fromkeys([*tensors, *copy]))
        self._request, self._wanted, self._room = request, copy, limit
        self._trace = Trace(missing=list(asked), _layers=self._layers, _sources=self._sources)
        self.journal.emit(Expecting(self.id, request, asked))
        return self._trace

    def collect(self, request: int, status: Status = Status.OK) -> None:
        self._trace, self._wanted, self._request = None, (), 0
        self.journal.emit(Collected(self.id, request, status))

    @callback(fallback=False)
    def process_debug_tensor(
        self,
        address: int,
        location: Literal["host", "device"],
        dtype: np.dtype[Any] | str,
        shape: Shape,
        name: str,
        stream: int,
    ) -> bool:
        """``dtype`` is a name for the packed types, which NumPy cannot read."""
        layer = self._layers.get(name, "")
        seen = TensorSeen(self.id, self._request, scrub(name), str(dtype), location, shape, layer)
        seen = replace(seen, in_flight=self.in_flight, status=Status.NOT_SUPPORTED)
        try:
            if not isinstance(dtype, str):
                seen = replace(seen, status=Status.RUNTIME_ERROR)  # Until it has been read.
                size = math.prod(shape) * dtype.itemsize
                on_host = location == "host"
                data = (
                    borrow(address, size) if on_host else self._memory.read(address, size, stream)
                )
                if not on_host:
                    self.journal.emit(Synchronized(self.journal.stream_id(stream)))
                data.flags.writeable = False
                lent = weakref.ref(data)
                seen = self._examine(seen, data.view(dtype).reshape(shape))
                del data
                seen = replace(seen, escaped=on_host and lent() is not None)
        finally:
            if self._trace is not None:
                self._trace.tensors.append(seen)
                if name in self._trace.missing:
                    self._trace.missing.remove(name)
            self.journal.emit(seen)
        return True

    def _examine(self, seen: TensorSeen, tensor: NDArray[Any]) -> TensorSeen:
        seen = replace(seen, status=Status.OK, **_summarise(tensor))
        if seen.nans or seen.infs:
            seen = replace(seen, level="info")
            if self._trace is not None and _is_severe(seen, tensor):
                self._trace._severe.add(seen.tensor)
        if self._trace is not None and seen.tensor in self._wanted:
            if tensor.nbytes <= self._room:
                self._room -= tensor.nbytes
                self._trace.copies[seen.tensor] = tensor.copy()
                seen = replace(seen, copied=True)
            else:
                self._trace.too_large.append(seen.tensor)
        if self._handler is not None:
            try:
                self._handler(seen, tensor)
            except BaseException as error:
                _clear_frames(error)  # The exception lives on, and must not keep the view.
                self._failed("handler", error)
            del tensor
        return seen


def _is_severe(seen: TensorSeen, tensor: NDArray[Any]) -> bool:
    return bool(seen.nans or tensor.max() == math.inf)


def _clear_frames(error: BaseException) -> None:
    chain = [error]
    for link in chain:
        traceback.clear_frames(link.__traceback__)
        chain += [e for e in (link.__cause__, link.__context__) if e and e not in chain]


@np.errstate(invalid="ignore")  # To widen a signalling NaN is no error here.
def _summarise(tensor: NDArray[Any]) -> dict[str, Any]:
    flat = tensor.reshape(-1)
    low, high, nans, infs = math.inf, -math.inf, 0, 0
    for start in range(0, flat.size, _CHUNK):
        values = flat[start : start + _CHUNK].astype(np.float64)
        finite = values[np.isfinite(values)]
        not_numbers = int(np.isnan(values).sum())
        nans += not_numbers
        infs += values.size - finite.size - not_numbers
        if finite.size:
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
    bounds = {"minimum": low, "maximum": high} if low <= high else {}
    return {"nans": nans, "infs": infs, **bounds}
