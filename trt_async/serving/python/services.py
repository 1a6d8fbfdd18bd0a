"""What the server offers to its Python models."""

from collections.abc import Callable
from dataclasses import dataclass

from trt_async.events import Event
from trt_async.execution.pool import Pool
from trt_async.serving.interface import Models
from trt_async.serving.python.cycles import Waits
from trt_async.serving.python.metrics import Registry


@dataclass(eq=False)
class Services:
    """Each version of a model has its own, by which the registry knows whose a series is."""

    models: Models
    waits: Waits
    registry: Registry
    pool: Pool
    emit: Callable[[Event], None]
    verbose: bool
    stopping: bool = False
