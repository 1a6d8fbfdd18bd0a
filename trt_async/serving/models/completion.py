"""Fills in what a repository's configuration leaves unsaid of its tensors, as Triton does."""

from collections.abc import Mapping
from dataclasses import replace

from trt_async.models.signature import Signature, TensorSpec
from trt_async.serving.models.spec import DeclaredTensor, ModelSpec


def with_tensors(spec: ModelSpec, signature: Signature, batched: bool) -> ModelSpec:
    if not spec.config:
        return spec
    hidden = {state.output for state in spec.host_states}
    outputs = spec.outputs or [
        DeclaredTensor(name, None, ()) for name in signature.outputs if name not in hidden
    ]
    return replace(
        spec,
        inputs=tuple(_completed(tensor, signature.inputs, batched) for tensor in spec.inputs),
        outputs=tuple(_completed(tensor, signature.outputs, batched) for tensor in outputs),
    )


def _completed(
    tensor: DeclaredTensor, found: Mapping[str, TensorSpec], batched: bool
) -> DeclaredTensor:
    """Triton has no scalars, so its clients see one element where the engine has no axis."""
    if (actual := found.get(tensor.name)) is None:  # The description will refuse it.
        return tensor
    if tensor.dtype is None:
        tensor = replace(tensor, dtype=actual.dtype)
    if not tensor.dims:
        dims = actual.shape[batched:]
        return replace(tensor, dims=dims or (1,), reshape=None if dims else ())
    return tensor.for_shape(actual.shape)
