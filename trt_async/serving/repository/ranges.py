"""The ranges that TensorRT needs for the dynamic axes of an ONNX file, and ONNX Runtime does not.

Our own parameters come first. Any other axis takes its range from ``max_batch_size``, if it is the
batch axis, or else from a fixed size in ``dims``.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trt_async.errors import InvalidModel
from trt_async.events import Shape
from trt_async.models import outline
from trt_async.models.ranges import Span, axis_name, by_input, matches
from trt_async.models.shape_flags import ShapeFlags
from trt_async.serving.models.spec import ModelSpec


def has_batch_axis(file: Path) -> bool:
    """Triton's rule for a file that comes with no inputs or outputs declared."""
    tensors = [*outline.declared_inputs(file).values(), *outline.declared_outputs(file).values()]
    return all(shape[:1] == (-1,) for shape in tensors)


def most_rows(file: Path, given: ShapeFlags) -> int | None:
    """The end of the range that the parameters give to the first axes, if they give one."""
    inputs = outline.declared_inputs(file)
    firsts = {names[0] for names in outline.input_axis_names(file).values() if names}
    ends = [span[-1] for axis, span in given.axes.items() if axis in firsts]
    ends += [high[0] for _, _, high in given.ranges(inputs, None).values() if high]
    return min(ends, default=None)


def with_ranges(spec: ModelSpec, given: ShapeFlags) -> ModelSpec:
    inputs = outline.declared_inputs(spec.file)
    names = {
        name: tuple(map(axis_name, written))
        for name, written in outline.input_axis_names(spec.file).items()
    }
    rows = spec.options.get("max_batch") or spec.max_batch_size
    shapes = given.ranges(inputs, rows)
    settled = by_input("a parameter", shapes, inputs)
    taken = {axis for name in settled for axis in names[name]}  # ``load`` passes their ranges on.
    unsettled = {
        name: list(_spans(spec, name, shape, rows))
        for name, shape in inputs.items()
        if name not in settled and -1 in shape
    }

    implied: defaultdict[str, set[Span]] = defaultdict(set)
    for name, spans in unsettled.items():
        for axis, span in zip(names[name], spans, strict=True):
            if axis and span and axis not in taken:
                implied[axis].add(span)
    # Where the axes of one name disagree, each input gets its own range.
    axes = {axis: min(spans) for axis, spans in implied.items() if len(spans) == 1} | given.axes

    lacking: dict[str, list[str]] = {}
    for name, spans in unsettled.items():
        pairs = list(zip(names[name], spans, strict=True))
        known = [axes.get(axis, span) for axis, span in pairs]
        dynamic = [axis for axis, size in zip(names[name], inputs[name], strict=True) if size == -1]
        if all(axis and (axis in axes or axis in taken) for axis in dynamic):
            continue
        if None in known:
            lacking[name] = [axis for axis, span in pairs if not span and axis not in axes]
        else:
            low, best, high = (tuple(span[i] for span in known if span) for i in range(3))
            shapes[name] = (low, best, high)
    if lacking:
        raise _no_range(lacking)
    ranges = {"shapes": shapes, "axes": axes}
    return replace(spec, options={**spec.options, **{k: v for k, v in ranges.items() if v}})


def _spans(spec: ModelSpec, name: str, shape: Shape, rows: int | None) -> Iterator[Span | None]:
    """What the file and the configuration say of each axis of an input."""
    states = spec.sequence_batching.states if spec.sequence_batching else ()
    controls = spec.sequence_batching.controls if spec.sequence_batching else ()
    declared = (
        {t.name: t.for_shape(shape).engine_dims for t in spec.inputs if t.dims}
        | {state.input: state.dims for state in states}
        | {control.name: (1,) * (len(shape) - bool(spec.max_batch_size)) for control in controls}
    )
    dims = (-1,) * len(shape)
    if name in declared:
        dims = (-1,) * bool(spec.max_batch_size) + declared[name]
    if len(dims) != len(shape):
        raise InvalidModel(
            f"input {name!r} is {list(shape)} in {spec.file}, but its dims and max_batch_size "
            f"make it {list(dims)}"
        )
    is_state = any(matches(key, name) for key in spec.options.get("state", ()))
    batch_axis = shape.index(-1) if is_state else 0
    for axis, sizes in enumerate(zip(shape, dims, strict=True)):
        if (size := sizes[0] if sizes[0] != -1 else sizes[1]) != -1:
            yield (size, size, size)
        else:
            yield (1, rows, rows) if rows and axis == batch_axis else None


def _no_range(lacking: dict[str, list[str]]) -> InvalidModel:
    axes = dict.fromkeys(axis for open_axes in lacking.values() for axis in open_axes)
    if "" in axes:
        remedy = "the parameters minShapes, optShapes and maxShapes, each spelt as x:1x3x224x224"
    else:
        value = ",".join(f"{axis}:MIN,OPT,MAX" for axis in axes)
        remedy = f'parameters {{ key: "axes" value {{ string_value: "{value}" }} }}'
    return InvalidModel(
        f"TensorRT needs a range for each dynamic axis of the inputs {list(lacking)[:8]}. "
        f"In config.pbtxt, add {remedy}"
    )
