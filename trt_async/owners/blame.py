"""Follows a NaN or an Inf back from a model's outputs, to the tensor in which it began.

A tensor is *bad* if it holds either, and *severe* if it holds a NaN or a +Inf. One that is bad
but not severe holds only -Inf, and may be a mask that is doing its job.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from trt_async.events import TensorSeen
from trt_async.owners.journal import scrub

Sources = Mapping[str, Sequence[str]]  # For each tensor, those that the layer that writes it reads.

_ONNX_LAYER = re.compile(r"\[ONNX Layer: (.*?)\]")


def writers_of(layers: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """For each tensor, the ONNX nodes that were fused to write it, or else TensorRT's layer."""
    return {
        tensor["Name"]: scrub(
            " + ".join(_ONNX_LAYER.findall(layer.get("Metadata", ""))) or layer["Name"]
        )
        for layer in layers
        for tensor in layer.get("Outputs", ())
    }


def sources_of(layers: Iterable[Mapping[str, Any]]) -> Sources:
    return {
        tensor["Name"]: [source["Name"] for source in layer.get("Inputs", ())]
        for layer in layers
        for tensor in layer.get("Outputs", ())
    }


def find_origin(
    tensors: Sequence[TensorSeen],
    severe: Collection[str],
    sources: Sources,
    outputs: Collection[str],
) -> TensorSeen:
    """The earliest tensor from which bad ones lead to ``outputs``, which are bad themselves."""
    arrived = {seen.tensor for seen in tensors}
    order: dict[str, int] = {}  # Of the bad tensors.
    for index, seen in enumerate(tensors):
        if seen.nans or seen.infs:
            order.setdefault(seen.tensor, index)

    def bad_sources(name: str) -> set[str]:
        """What its writer read, looking past any tensor that was not delivered."""
        found: set[str] = set()
        pending = [name]
        while pending:
            inputs = set(sources.get(pending.pop(), ()))
            pending += inputs - found - arrived
            found |= inputs
        return found & order.keys()

    # When a layer has made finite numbers of a tensor, its -Inf is known to be harmless.
    absorbed: defaultdict[str, int] = defaultdict(lambda: len(tensors))
    for index, seen in enumerate(tensors):
        if seen.tensor not in order and "float" in seen.dtype:
            for name in sources.get(seen.tensor, ()):
                absorbed[name] = min(absorbed[name], index)
    # The account has gaps, such as what a branch reads from outside. Any layer may have read these.
    read = {source for name in arrived for source in bad_sources(name)}
    loose = {name for name in order if name in severe and name not in read and name not in outputs}

    def causes(name: str) -> list[str]:
        earlier = [source for source in bad_sources(name) if order[source] < order[name]]
        if found := [source for source in earlier if source in severe]:
            return found
        if name in severe and (found := [other for other in loose if order[other] < order[name]]):
            return found
        # A mask is made before the scores that it is added to, so the latest is the likeliest.
        suspects = [source for source in earlier if absorbed[source] > order[name]]
        return sorted(suspects, key=order.__getitem__)[-1:]

    pending = [name for name in outputs if name in severe] or list(outputs)
    reached = set(pending)
    while pending:
        new = set(causes(pending.pop())) - reached
        reached |= new
        pending += new
    return tensors[min(order[name] for name in reached)]
