"""What a plan says of itself once it is loaded, and why one does not load.

An ``engine`` here is a weak proxy, so that no traceback keeps the native object alive.
"""

import contextlib
import ctypes
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from trt_async.backends.nvidia.library import Library
from trt_async.backends.nvidia.names import input_names
from trt_async.errors import Error, InvalidModel
from trt_async.models.signature import Range, Signature, TensorSpec, dtype_of
from trt_async.owners.scope import current_scope, failure

_JUMP = b' jmp={ name="jmp__mye'

#: What TensorRT's complaint matches, and what to do about it. The first match wins.
_REMEDIES = (
    (
        "platform specific tag",
        "It was built for another operating system or processor: build it again on this one.",
    ),
    (
        "kdla_standalone",
        "It is a standalone DLA loadable, which only cuDLA runs: build it again for the GPU.",
    ),
    (
        "deserialize plugin library|exists already",
        "A plugin library that is stored in it does not load, or is loaded already: do not pass "
        "that library in plugins= too, or build the plan without it.",
    ),
    ("plugin", "It needs a plugin that is not registered: pass its library in plugins=."),
    (
        r"\bdla\b|dlautils|dlacore|dlaengines",
        "It was built for a DLA that is missing or refuses it: build it again for the GPU.",
    ),
    ("hostcode", "It holds host code: if you trust it, pass allow_host_code=True."),
    (
        "cuda driver version",
        "The NVIDIA driver is too old for it, or for this TensorRT: update the driver.",
    ),
    (
        "compute capability|incompatible device",
        "It was built for another GPU: build it again on this one. If it was built here, this "
        "TensorRT does not support the GPU: see `trt-async doctor`.",
    ),
    ("magictag", "It is no plan, or is for another TensorRT: build it again here."),
    ("version", "It was built by another TensorRT version: build it again with this one."),
    ("", "It is truncated, damaged or no plan: copy or build it again."),
)


def remedy_for(messages: list[str]) -> str:
    said = " ".join(messages).lower()
    return next(remedy for sign, remedy in _REMEDIES if re.search(sign, said))


def cannot_load(library: Library, name: str) -> Error:
    what = f"TensorRT {library.version} cannot load {name}"
    return failure(InvalidModel, what, remedy_for(current_scope().messages))


def describe(trt: Any, engine: Any, plan: str) -> tuple[Signature, dict[str, str]]:
    """The signature, and TensorRT's own name for each input."""
    if _is_stripped(trt, engine):
        raise InvalidModel(
            f"{plan} is a weight-stripped plan, which would run without its weights. Build it "
            "again without --stripWeights, or refit it and serialise it with its weights."
        )
    inputs: dict[str, TensorSpec] = {}
    outputs: dict[str, TensorSpec] = {}
    for index in range(engine.num_io_tensors):
        name = engine.get_tensor_name(index)
        is_input = engine.get_tensor_mode(name).name == "INPUT"
        on_host = engine.get_tensor_location(name).name == "HOST"
        dtype = dtype_of(name, engine.get_tensor_dtype(name).name)
        _check_linear(engine, name)
        if on_host and not is_input:
            raise InvalidModel(f"output {name!r} is in host memory, which is not supported")
        spec = TensorSpec(name, dtype, tuple(engine.get_tensor_shape(name)), on_host)
        (inputs if is_input else outputs)[name] = spec
    names = input_names(inputs, outputs)
    profiles = tuple(
        {name: _range(engine, inputs[native], profile, plan) for name, native in names.items()}
        for profile in range(engine.num_optimization_profiles)
    )
    inputs = {name: replace(inputs[native], name=name) for name, native in names.items()}
    return Signature(inputs, outputs, profiles, _aliases(engine, outputs, names)), names


def _aliases(engine: Any, outputs: Iterable[str], names: dict[str, str]) -> dict[str, str]:
    if not hasattr(engine, "get_aliased_input_tensor"):  # Earlier builds update nothing in place.
        return {}
    ours = {native: name for name, native in names.items()}
    found = {output: engine.get_aliased_input_tensor(output) for output in outputs}
    return {output: ours[native] for output, native in found.items() if native}


def _check_linear(engine: Any, name: str) -> None:
    """Each profile chooses its own format, and asked without one, TensorRT tells the first's."""
    count = engine.num_optimization_profiles
    for profile in range(count):
        if (layout := engine.get_tensor_format(name, profile).name) != "LINEAR":
            where = f" in profile {profile}" if count > 1 else ""
            raise InvalidModel(
                f"tensor {name!r} has the format {layout}{where}. Build it as LINEAR."
            )


def _is_stripped(trt: Any, engine: Any) -> bool:
    if hasattr(trt, "EngineStat"):
        with contextlib.suppress(TypeError):  # 10.14 makes a weak reference to the integer.
            return bool(engine.get_engine_stat(trt.EngineStat.STRIPPED_WEIGHTS_SIZE) > 0)
    # A stripped plan can be refitted, and would by default be serialised without its weights again.
    flag = trt.SerializationFlag.EXCLUDE_WEIGHTS
    return bool(engine.refittable and engine.create_serialization_config().get_flag(flag))


def _range(engine: Any, spec: TensorSpec, profile: int, plan: str) -> Range:
    if spec.is_shape_tensor:
        if not (values := engine.get_tensor_profile_values(profile, spec.name)):
            raise InvalidModel(
                f"the range of the shape tensor {spec.name!r} in {plan} was set with "
                "setShapeValues, which Python cannot read from TensorRT 10.11 on. Load the ONNX "
                "file instead, or build the plan again with `trt-async build`, with trtexec 10.12 "
                "or later, or with setShapeValuesV2."
            )
        low, best, high = values
    elif -1 in spec.shape:
        low, best, high = engine.get_tensor_profile_shape(spec.name, profile)
    else:
        low = best = high = spec.shape
    return (tuple(low), tuple(best), tuple(high))


def has_branches(plan: Any) -> bool:
    """Whether a plan of TensorRT-RTX's holds an ``If``, which ends each branch with a jump.

    Its inspector would tell too, but holds the GIL. This search does not.
    """
    data = np.frombuffer(plan, np.uint8)
    search = ctypes.CDLL(None).memmem
    search.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_size_t]
    search.restype = ctypes.c_void_p
    return search(data.ctypes.data, data.size, _JUMP, len(_JUMP)) is not None
