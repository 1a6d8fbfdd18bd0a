"""Checks what a configuration declares against the engine, and completes it from there."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trt_async.errors import InvalidModel
from trt_async.events import Shape
from trt_async.models.signature import Profile, Signature, TensorSpec
from trt_async.serving.interface import ModelInfo
from trt_async.serving.models.servable import Described
from trt_async.serving.models.spec import DeclaredTensor, ModelSpec, SequenceBatching
from trt_async.serving.protocol import CONFIG_TYPES
from trt_async.serving.strings import BYTES

#: The limit on a request's bytes, for an engine that splits any number of rows into batches.
_ANY_ROWS = 64 << 20
#: And for a model that has no engine, and takes BYTES or has an axis of any size.
_ANY_SIZE = 256 << 20
#: For an engine with state whose idle timeout nobody has set.
_UNCONFIGURED = SequenceBatching(idle_timeout_us=60_000_000)


def sequence_batching_of(spec: ModelSpec, engine: Described) -> SequenceBatching | None:
    """The sequences of a model that generates are not its clients' to step."""
    return spec.sequence_batching or (
        _UNCONFIGURED if engine.state and not spec.generation else None
    )


def batch_size_of(spec: ModelSpec, engine: Described) -> int:
    if spec.max_batch_size is None:
        return inferred_batch(engine.signature, engine.max_batch)
    return spec.max_batch_size


def describe(spec: ModelSpec, engine: Described, backend: str) -> ModelInfo:
    signature, batching = engine.signature, sequence_batching_of(spec, engine)
    batch = batch_size_of(spec, engine)
    if spec.max_batch_size and spec.kind == "engine":
        _check_batch(batch, signature, engine.max_batch)
    if batching:
        _check_sequence_tensors(batching, engine, bool(batch))
    supplied = {control.name for control in batching.controls} if batching else set()
    supplied |= {state.input for state in spec.host_states}
    from_clients = {n: tensor for n, tensor in signature.inputs.items() if n not in supplied}

    inputs = _as_declared("input", spec.inputs, from_clients, bool(batch))
    inputs |= _undeclared(from_clients, inputs, bool(batch))
    outputs = _as_declared("output", spec.outputs, signature.outputs, bool(batch))
    outputs = outputs or _undeclared(signature.outputs, {}, bool(batch))
    platform = "tensorrt_plan" if backend == "tensorrt" else backend
    if spec.kind == "engine":
        largest = _largest_request(spec, engine, signature, inputs)
    else:
        platform, largest = spec.kind, _largest_declared(inputs, batch)
    optional = frozenset([tensor.name for tensor in spec.inputs if tensor.optional])
    if batching:  # Only the request that starts a sequence brings its constants.
        optional |= frozenset(engine.constants)
    about = (platform, batch, inputs, outputs, largest, dict(spec.labels))
    info = ModelInfo(spec.name, spec.version, *about, {}, spec.kind, optional, spec.decoupled)
    info.config.update(_completed(spec, info, engine, batching))
    return info


def _most_rows(signature: Signature) -> int:
    return max(
        min(next(iter(high), 0) for _, _, high in ranges.values()) if ranges else 0
        for ranges in signature.profiles
    )


def inferred_batch(signature: Signature, max_batch: int | None) -> int:
    """As in Triton, a first axis that is dynamic in every tensor is taken for the batch."""
    tensors = [*signature.inputs.values(), *signature.outputs.values()]
    if all(tensor.shape[:1] == (-1,) and not tensor.is_shape_tensor for tensor in tensors):
        return max_batch or _most_rows(signature)
    return 0


def _check_batch(batch: int, signature: Signature, max_batch: int | None) -> None:
    for name, tensor in signature.inputs.items():
        if tensor.is_shape_tensor or not tensor.shape:
            raise InvalidModel(f"max_batch_size is {batch}, but input {name!r} has no batch axis")
    if not max_batch and (most := _most_rows(signature)) < batch:
        raise InvalidModel(f"max_batch_size is {batch}, but the engine takes at most {most} rows")


def _check_sequence_tensors(batching: SequenceBatching, engine: Described, batched: bool) -> None:
    states = [DeclaredTensor(state.input, state.dtype, state.dims) for state in batching.states]
    _as_declared("state", states, engine.all_inputs, batched)
    next_states = [DeclaredTensor(s.output, s.dtype, s.dims) for s in batching.host_states]
    _as_declared("the output of a state", next_states, engine.signature.outputs, batched)
    inputs = engine.signature.inputs
    for control in batching.controls:
        tensor = _find("control input", control.name, inputs)
        if any(size not in (1, -1) for size in tensor.shape):
            raise InvalidModel(
                f"control input {control.name!r} is one value, but the engine has it as "
                f"{list(tensor.shape)}"
            )
        # TensorRT has no unsigned type for an id, so any that holds whole numbers will do.
        if not (control.kind == "corrid" and tensor.dtype.kind == "i"):
            _check_type("control input", control.dtype, tensor)


def _as_declared(
    kind: str, declared: Iterable[DeclaredTensor], found: Mapping[str, TensorSpec], batched: bool
) -> dict[str, TensorSpec]:
    tensors, rows = {}, (-1,) * batched
    for each in declared:
        tensor = _find(kind, each.name, found)
        _check_type(kind, each.dtype, tensor)
        shape = (*rows, *each.engine_dims)
        if not agree(shape, tensor.shape):
            raise InvalidModel(
                f"{kind} {each.name!r} is declared with the shape {list(shape)}"
                f"{', counting the batch axis' * batched}, but the engine has {list(tensor.shape)}"
            )
        tensors[each.name] = replace(tensor, shape=(*rows, *each.dims))
    return tensors


def _undeclared(
    found: Mapping[str, TensorSpec], declared: Mapping[str, TensorSpec], batched: bool
) -> dict[str, TensorSpec]:
    return {
        name: replace(tensor, shape=(-1, *tensor.shape[1:])) if batched else tensor
        for name, tensor in found.items()
        if name not in declared
    }


def _find(kind: str, name: str, found: Mapping[str, TensorSpec]) -> TensorSpec:
    if name not in found:
        raise InvalidModel(f"{kind} {name!r} is declared, but it can only be one of {list(found)}")
    return found[name]


def _check_type(kind: str, dtype: np.dtype[Any] | None, tensor: TensorSpec) -> None:
    if dtype != tensor.dtype:
        raise InvalidModel(
            f"{kind} {tensor.name!r} is declared as {dtype}, but the engine has {tensor.dtype}"
        )


def agree(one: Shape, other: Shape) -> bool:
    return len(one) == len(other) and all(
        a == b or -1 in (a, b) for a, b in zip(one, other, strict=True)
    )


def _largest_request(
    spec: ModelSpec, engine: Described, signature: Signature, inputs: Mapping[str, TensorSpec]
) -> int:
    rows = spec.max_batch_size

    def size(name: str, high: Shape) -> int:
        tensor = signature.inputs[name]
        shape = tensor.shape if tensor.is_shape_tensor else high
        seen = inputs[name].shape[bool(rows) :]
        if -1 not in seen:  # The engine's range may be wider than what is declared.
            return (rows or 1) * math.prod(seen)
        return math.prod((rows, *shape[1:]) if rows else shape)

    def total(ranges: Profile) -> int:
        return sum(size(n, ranges[n][2]) * inputs[n].dtype.itemsize for n in inputs if n in ranges)

    largest = max(map(total, signature.profiles))
    if spec.open_axes:  # A request may be far beyond the ranges that this engine has.
        widest = spec.open_axes.widest()
        largest -= total({name: signature.profiles[0][name] for name in widest})
        largest += min(total(widest), spec.open_axes.max_range_bytes)
    splits = engine.max_batch and not engine.state
    return max(largest, _ANY_ROWS) if splits and not rows else largest


def _largest_declared(inputs: Mapping[str, TensorSpec], batch: int) -> int:
    shapes = {name: tensor.shape[bool(batch) :] for name, tensor in inputs.items()}
    if any(inputs[name].dtype == BYTES or -1 in shape for name, shape in shapes.items()):
        return _ANY_SIZE
    return (batch or 1) * sum(math.prod(shapes[n]) * inputs[n].dtype.itemsize for n in shapes)


def _completed(
    spec: ModelSpec, info: ModelInfo, engine: Described, batching: SequenceBatching | None
) -> dict[str, Any]:
    config: dict[str, Any] = {"version_policy": {"latest": {"num_versions": 1}}, **spec.config}
    config |= {"name": info.name, "max_batch_size": info.max_batch_size}
    if spec.kind == "engine":
        config["platform"] = config.get("platform") or info.platform
        config["backend"] = config.get("backend") or "tensorrt"
    for key, tensors in (("input", info.inputs), ("output", info.outputs)):
        given = {entry.get("name"): entry for entry in config.get(key, ())}
        for each in spec.inputs if key == "input" else spec.outputs:
            if each.reshape is not None:
                given[each.name] = given.get(each.name, {}) | {
                    "reshape": {"shape": [*each.reshape]}
                }
        config[key] = [
            _entry(key, tensor, bool(info.max_batch_size), given.get(name, {}))
            for name, tensor in tensors.items()
        ]
    if batching:
        idle = {"max_sequence_idle_microseconds": batching.idle_timeout_us}
        config["sequence_batching"] = config.get("sequence_batching", {}) | idle
    elif engine.max_batch:
        config.setdefault("dynamic_batching", {})
    elif spec.joined is None:  # It was not asked for, and the checks have refused it.
        config.pop("dynamic_batching", None)
    # Ultralytics reads this as a Python literal.
    metadata = {"metadata": {"string_value": repr(engine.metadata)}} if engine.metadata else {}
    config["parameters"] = metadata | config.get("parameters", {})
    return config


def _entry(key: str, tensor: TensorSpec, batched: bool, given: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {"label_filename": ""}
    if key == "input":
        defaults = {"format": "FORMAT_NONE", "allow_ragged_batch": False, "optional": False}
    dims = list(tensor.shape[batched:])
    return {
        "name": tensor.name,
        **defaults,
        **given,
        "data_type": CONFIG_TYPES[tensor.dtype],
        **({"dims": dims} if dims or key == "output" else {"dims": [1], "reshape": {"shape": []}}),
        "is_shape_tensor": tensor.is_shape_tensor,
        "is_non_linear_format_io": False,
    }
