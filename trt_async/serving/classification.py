"""Triton's classification extension: an output's highest values, as text, instead of the output."""

import math
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from trt_async.errors import InvalidInput
from trt_async.serving.interface import Answer, ModelInfo, Models, NotFound, Tensor
from trt_async.serving.strings import BYTES, Strings

# The limit for one output. Each class is formatted in Python, while other requests wait.
MAX_CLASSES = 1 << 18


def answered_by(models: Models, asked: ModelInfo, answer: Answer) -> ModelInfo:
    """The model with the labels of the version that answered, which need not be the one asked."""
    if answer.labels is not None:
        return replace(asked, version=answer.version, labels=answer.labels)
    if answer.version == asked.version:
        return asked
    try:
        return models.find(asked.name, answer.version)
    # That version is already unloaded, and another version's labels would be wrong.
    except NotFound:
        return replace(asked, version=answer.version, labels={})


def check_step(info: ModelInfo, output: str, count: int) -> None:
    """Check what is asked of an output before a step runs, as it cannot be refused after."""
    if count and info.outputs[output].dtype == BYTES:
        raise _not_numbers(output)
    shape = info.outputs[output].shape[1 if info.max_batch_size else 0 :]
    if count > MAX_CLASSES and (-1 in shape or math.prod(shape) > MAX_CLASSES):
        raise InvalidInput(
            f"a step may ask for {MAX_CLASSES:,} classes of output {output!r}, got {count:,}"
        )


def classify(info: ModelInfo, output: str, tensor: Tensor, count: int) -> Strings:
    """The ``count`` highest, or all if there are fewer, as ``b"value:index"`` and any ``:label``.

    The shape is ``(rows, count)`` if the model has a batch axis, and otherwise ``(count,)``. An
    index is into the flattened row. Equal values keep their order, and NaN comes last.
    """
    if isinstance(tensor, Strings):
        raise _not_numbers(output)
    batch = tensor.shape[: 1 if info.max_batch_size else 0]
    rows = tensor.reshape(math.prod(batch), math.prod(tensor.shape[len(batch) :]))
    count = min(count, rows.shape[1])
    if len(rows) * count > MAX_CLASSES:
        raise InvalidInput(
            f"output {output!r} would have {len(rows) * count:,} classes, and the limit is "
            f"{MAX_CLASSES:,}. Ask for fewer, or for the tensor itself."
        )
    if rows.dtype.kind in "biu":
        form, descending = b"%d:%d", ~rows  # Unlike negation, this cannot overflow.
    else:
        rows = rows if rows.itemsize >= 4 else rows.astype(np.float32)
        form, descending = b"%f:%d", -rows
    labels = info.labels.get(output, ())
    classes = []
    for values, keys in zip(rows, descending, strict=True) if count else ():
        for index in _lowest(keys, count).tolist():
            label = b":" + labels[index].encode() if index < len(labels) and labels[index] else b""
            classes.append(form % (values[index].item(), index) + label)
    return Strings.of(classes, (*batch, count))


def _not_numbers(output: str) -> InvalidInput:
    return InvalidInput(f"output {output!r} is BYTES, and only numbers can be classified")


def _lowest(keys: NDArray[Any], count: int) -> NDArray[np.intp]:
    """The start of a stable ``argsort``, without sorting the rest."""
    bound = np.partition(keys, count - 1)[count - 1]
    candidates = np.flatnonzero(~(keys > bound))  # With any NaN, since the bound may be one.
    return candidates[np.argsort(keys[candidates], kind="stable")[:count]]
