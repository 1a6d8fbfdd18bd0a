"""Where the transports listen, their settings, and how a front end is told of both."""

import socket
from typing import NamedTuple

from msgspec import Struct

from trt_async.serving.access import OPEN, Access


class Endpoints(NamedTuple):
    http: socket.socket
    metrics: socket.socket | None
    grpc: tuple[str, int] | None  # gRPC makes its own sockets.


class Settings(Struct, frozen=True):
    budget: int
    max_body: int | None  # With None, it follows from each model.
    read_timeout: float
    write_timeout: float
    drain: float
    grpc_compression: str = "none"
    access: Access = OPEN


class Launch(Struct, frozen=True):
    """Each number from ``channel`` on is a descriptor that the process inherits."""

    index: int
    settings: Settings
    grpc: tuple[str, int] | None
    channel: int
    counters: int
    arena: int | None
    http: int
    metrics: int | None
