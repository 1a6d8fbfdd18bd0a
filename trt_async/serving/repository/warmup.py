"""The requests of ``model_warmup``."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trt_async.errors import InvalidModel
from trt_async.serving.interface import Tensor
from trt_async.serving.models.spec import WarmupSample
from trt_async.serving.repository import files
from trt_async.serving.repository.config import Message
from trt_async.serving.repository.tensors import Allowance, dtype_of, read_array, shape_of
from trt_async.serving.strings import BYTES, Strings

_MAX_TEXT = 64 << 20


def warmup_samples(folder: Path, config: Message, allowance: Allowance) -> tuple[WarmupSample, ...]:
    """As in Triton, a sample with no ``batch_size`` is skipped. Triton wants control inputs and
    state in a sample, but we supply those as for any other step."""
    batching, most = config.sequence_batching, config.max_batch_size
    supplied = {c.name for c in batching.control_input} | {s.input_name for s in batching.state}
    samples = []
    for sample in config.model_warmup:
        about, rows = f"model_warmup {sample.name!r}", sample.batch_size
        if rows > max(most, 1):
            raise InvalidModel(f"{about} has batch_size {rows}, but max_batch_size is {most}")
        if config.HasField("sequence_batching"):
            rows = min(rows, 1)  # A step has one row.
        if rows:
            inputs = {
                name: _array(folder, given, rows * bool(most), f"{name!r} of {about}", allowance)
                for name, given in sorted(sample.inputs.items())
                if name not in supplied
            }
            samples.append(WarmupSample(sample.name, inputs))
    return tuple(samples)


def _array(folder: Path, given: Message, rows: int, about: str, allowance: Allowance) -> Tensor:
    """The data is for one row, and every row has the same. With 0 there is no batch axis."""
    dtype, shape = dtype_of(given, about), shape_of(given.dims, about, fixed=True)
    allowance.take((rows, *shape), dtype, about)
    if dtype == BYTES:
        row = _strings(folder, given, math.prod(shape), about)
        allowance.take((max(rows, 1), row.size), row.dtype, about)
        return Strings((rows, *shape) if rows else shape, np.tile(row, max(rows, 1)))
    match given.WhichOneof("input_data_type"):
        case "zero_data":
            row = np.zeros(shape, dtype)
        case "random_data":  # Integers are often indices, and 0 and 1 are in nearly any table.
            random = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
            row = (random & 1 if dtype.kind in "biu" else random / np.float16(256)).astype(dtype)
        case "input_data_file":
            path = files.inside(folder / "warmup", given.input_data_file, "input_data_file")
            row = read_array(path, shape, dtype, about)
        case _:
            raise InvalidModel(f"{about} needs zero_data, random_data or an input_data_file")
    return np.repeat(row[np.newaxis], rows, axis=0) if rows else np.asarray(row)


def _strings(folder: Path, given: Message, count: int, about: str) -> NDArray[np.uint8]:
    """As in Triton, they are empty unless they come from a file, in the protocol's binary form."""
    if not given.input_data_file:
        return np.zeros(4 * count, np.uint8)
    path = files.inside(folder / "warmup", given.input_data_file, "input_data_file")
    data, end = files.read_bytes(path, _MAX_TEXT), 0
    for _ in range(count):
        if (end := end + 4 + int.from_bytes(data[end : end + 4], "little")) > len(data):
            raise InvalidModel(
                f"{about} needs {count} strings within {_MAX_TEXT:,} bytes, each after its length "
                f"in four bytes, but {path} has fewer"
            )
    return np.frombuffer(data, np.uint8, end)
