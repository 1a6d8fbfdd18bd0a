"""The clients' connections, and what their unfinished messages hold of the budget."""

from collections.abc import Collection

from trt_async.serving.budget import Budget
from trt_async.serving.grpc.connections import bytes_received, descriptors_of
from trt_async.serving.grpc.inflow import Inflow

_FEW = 64  # So many closed connections are not worth a search of our descriptors.


class Peer:
    def __init__(self, address: str, budget: Budget) -> None:
        self.address = address
        self.descriptor: int | None = None
        self.inflow = Inflow()
        self.held = 0
        self._budget = budget

    def hold(self, size: int) -> None:
        self._budget.charge(size - self.held)
        self.held = size

    def explain(self, size: int) -> None:
        self.inflow.explain(size)
        if self.held:
            self.hold(0)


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
        """Ask the kernel how much each of ``peers`` has sent."""
        if len(self._known) > self._most or any(peer.descriptor is None for peer in peers):
            self._locate(port)
        for peer in peers:
            if peer.descriptor is not None:
                try:
                    peer.inflow.sample(bytes_received(port, peer.address, peer.descriptor))
                except OSError:  # It has closed, and a new connection may have its address.
                    peer.descriptor = None

    def _locate(self, port: int) -> None:
        found = descriptors_of(port, self._known)
        self._known = {address: self._known[address] for address in found}
        self._most = 2 * len(found) + _FEW
        for address, descriptor in found.items():
            self._known[address].descriptor = descriptor
