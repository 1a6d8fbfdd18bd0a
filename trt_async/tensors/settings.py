"""Which inputs of a batching model have rows, and which are settings.

A setting is an input with no batch axis, such as a threshold or a temperature. A batch has one
value of it, so only requests whose settings are equal can share a batch.
"""

from collections.abc import Mapping, Sequence

from trt_async.models.signature import Profile, TensorSpec


def row_inputs(inputs: Mapping[str, TensorSpec], profiles: Sequence[Profile]) -> frozenset[str]:
    """Return the inputs whose first axis is the batch.

    Those are the inputs whose first axis varies in the ranges. If the batch has only one size, no
    first axis varies. Then they are the inputs whose first axis is dynamic or, since a plan forgets
    that of an axis with one size, those whose first axis is the smallest.
    """
    sizes = {
        name: {bound[0] for ranges in profiles for bound in ranges[name]}
        for name, spec in inputs.items()
        if spec.shape and not spec.is_shape_tensor
    }
    return frozenset(
        [name for name in sizes if len(sizes[name]) > 1]
        or [name for name in sizes if inputs[name].shape[0] == -1]
        or [name for name in sizes if sizes[name] == min(sizes.values(), key=min)]
    )
