"""The clients' connections, and what their unfinished messages hold of the budget."""

import math
import sys
from collections.abc import Collection
from contextlib import suppress

from trt_async.serving import clock
from trt_async.serving.budget import Budget
from trt_async.serving.grpc.connections import bytes_received, descriptors_of
from trt_async.serving.grpc.inflow import Inflow

_FEW = 64  # So many closed connections are not worth a search of our descriptors.


class Peer:
    def __init__(self, address: str, budget: Budget) -> None:
        self.address = address
        self.descriptor: int | None = None
        self.closed = False
        self.inflow = Inflow()
        self.held = 0
        self._sampled_at = clock.now()
        self._budget = budget

    def hold(self, size: int) -> None:
        self._budget.charge(size - self.held)
        self.held = size

    def received_since(self, count: int) -> float:
        """The bytes from an earlier sample to the last, or infinity if the kernel does not tell."""
        if self.descriptor is None or self.inflow.received < max(count, 1):
            return math.inf
        return self.inflow.received - count

    def on_message(self, size: int) -> None:
        self.inflow.on_message(size)
        self.hold(0)

    def on_discard(self) -> None:
        self.inflow.on_discard()
        self.hold(0)

    def sample(self, port: int) -> None:
        if self.descriptor is None:
            return
        try:
            received = bytes_received(port, self.address, self.descriptor)
        except OSError:  # It has closed, but a new connection may have its address.
            self.descriptor = None
        else:
            last, self._sampled_at = self._sampled_at, clock.now()
            self.inflow.sample(received, self._sampled_at - last)


class Peers:
    """Every connection is followed from its first call, since the kernel counts from its start."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._known: dict[str, Peer] = {}
        self._most = _FEW  # Past this many, the closed ones are forgotten.

    def at(self, address: str) -> Peer:
        if (peer := self._known.get(address)) is None:
            peer = self._known[address] = Peer(address, self._budget)
        return peer

    def sample(self, port: int, peers: Collection[Peer]) -> None:
        """Ask the kernel how much each of ``peers`` has sent. Only Linux tells."""
        wanted = [peer for peer in peers if sys.platform == "linux" and not peer.closed]
        if len(self._known) > self._most or any(peer.descriptor is None for peer in wanted):
            with suppress(OSError):  # With no descriptor to spare, the next round tries again.
                self._locate(port)
        for peer in wanted:
            peer.sample(port)

    def _locate(self, port: int) -> None:
        found = descriptors_of(port, self._known)
        for address, peer in self._known.items():
            peer.descriptor, peer.closed = found.get(address), address not in found
        self._known = {address: self._known[address] for address in found}
        self._most = 2 * len(found) + _FEW
