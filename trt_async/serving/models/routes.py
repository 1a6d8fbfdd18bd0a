"""Whether a version can take like requests as a bundle of stacks, and on what terms."""

from typing import NamedTuple

from trt_async.errors import Error
from trt_async.serving.interface import Inference
from trt_async.serving.models.policies import Terms
from trt_async.serving.models.replicas import Replica
from trt_async.serving.models.servable import Stacker
from trt_async.serving.models.version import Version
from trt_async.tensors.stack import Stack


class Route(NamedTuple):
    version: Version
    replica: Replica
    stacker: Stacker
    terms: Terms
    rows: int  # Of each request.
    inputs: dict[str, Stack]  # As the servable sees them. They are emptied once it has them.


def route_to(
    version: Version,
    request: Inference,
    inputs: dict[str, Stack],
    wanted: tuple[str, ...] | None,
    count: int,
) -> Route | None:
    """None if they need ``Version.infer``: if any may be refused or delayed, for example."""
    terms = version.terms(request.priority, request.timeout_us)
    if terms.may_be_delayed or not (version.takes_bundles and version.has_room(terms, count)):
        return None
    try:
        version.adapter.check_types(inputs)
        if version.spec.open_axes and version.wider_ranges({n: x.shape for n, x in inputs.items()}):
            return None
        rows, inputs, wanted = version.adapted(inputs, wanted)
    except Error:  # Each request will be told so.
        return None
    replica = version.replica_for(request)
    stacker = replica.engine.stacker(inputs, wanted)
    if stacker is None or not stacker.has_room(count):
        return None
    return Route(version, replica, stacker, terms, rows, inputs)
