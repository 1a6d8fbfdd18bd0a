"""The ranges that TensorRT needs for the dynamic axes of an ONNX file, and ONNX Runtime does not.

Our own parameters come first. Any other axis takes its range from ``max_batch_size``, if it is the
batch axis, or else from a fixed size in ``dims``. One that has none of those is left open.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from trt_async.errors import InvalidModel
from trt_async.events import Shape
from trt_async.models import outline
from trt_async.models.ranges import AxisNames, Span, axis_name, by_input, matches
from trt_async.models.shape_flags import ShapeFlags
from trt_async.models.signature import dtype_of
from trt_async.serving.models.open_axes import OpenAxes, OpenInput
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


def with_ranges(spec: ModelSpec, given: ShapeFlags, limits: Mapping[str, int]) -> ModelSpec:
    inputs = outline.declared_inputs(spec.file)
    names = {
        name: tuple(map(axis_name, written))
        for name, written in outline.input_axis_names(spec.file).items()
    }
    rows = spec.options.get("max_batch") or spec.max_batch_size
    shapes = given.ranges(inputs, rows)
    settled = by_input("a parameter", shapes, inputs)
    taken = {  # ``load`` passes their ranges on.
        axis: span
        for name, bounds in settled.items()
        for axis, span in zip(names[name], zip(*bounds, strict=False), strict=False)
        if axis
    }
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
    axes = {axis: min(spans) for axis, spans in implied.items() if len(spans) == 1}
    axes |= {axis: (low, best, high) for axis, (low, best, high) in given.axes.items()}

    lacking: dict[str, tuple[Span | None, ...]] = {}
    for name, spans in unsettled.items():
        known = [
            axes.get(axis) or taken.get(axis) or span
            for axis, span in zip(names[name], spans, strict=True)
        ]
        dynamic = [axis for axis, size in zip(names[name], inputs[name], strict=True) if size == -1]
        if all(axis and (axis in axes or axis in taken) for axis in dynamic):
            continue
        if None in known:
            lacking[name] = tuple(known)
        else:
            low, best, high = (tuple(span[i] for span in known if span) for i in range(3))
            shapes[name] = (low, best, high)
    ranges = {"shapes": shapes, "axes": axes}
    spec = replace(spec, options={**spec.options, **{k: v for k, v in ranges.items() if v}})
    if not lacking:
        return spec
    if spec.sequence_batching or spec.generation:
        raise _no_range(lacking, names)
    types = outline.declared_types(spec.file)
    open_inputs = {
        name: OpenInput(spans, names[name], dtype_of(name, types[name]).itemsize)
        for name, spans in lacking.items()
    }
    open_axes = OpenAxes(open_inputs, **limits)
    return replace(spec, open_axes=open_axes, max_batch_size=spec.max_batch_size or 0)


def _spans(spec: ModelSpec, name: str, shape: Shape, rows: int | None) -> Iterator[Span | None]:
    """What the file and the configuration say of each axis of an input."""
    states = spec.sequence_batching.states if spec.sequence_batching else ()
    controls = spec.sequence_batching.controls if spec.sequence_batching else ()
    declared = (
        {t.name: t.for_shape(shape).engine_dims for t in spec.inputs if t.dims}
        | {s.input: s.dims if s.initial is None else s.initial.shape for s in states}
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
    lengths = spec.options.get("lengths")
    batch_axis = shape.index(-1) if is_state else 0
    for axis, sizes in enumerate(zip(shape, dims, strict=True)):
        if (size := sizes[0] if sizes[0] != -1 else sizes[1]) != -1:
            yield (size, size, size)
        elif lengths and axis == lengths.axis and name in lengths.fill:
            yield (1, lengths.sizes[-1], lengths.sizes[-1])
        else:
            yield (1, rows, rows) if rows and axis == batch_axis else None


def _no_range(lacking: Mapping[str, tuple[Span | None, ...]], names: AxisNames) -> InvalidModel:
    axes = dict.fromkeys(
        axis
        for name, spans in lacking.items()
        for axis, span in zip(names[name], spans, strict=True)
        if span is None
    )
    if "" in axes:
        remedy = "the parameters minShapes, optShapes and maxShapes, each spelt as x:1x3x224x224"
    else:
        value = ",".join(f"{axis}:MIN,OPT,MAX" for axis in axes)
        remedy = f'parameters {{ key: "axes" value {{ string_value: "{value}" }} }}'
    return InvalidModel(
        "a sequence cannot move to a rebuilt engine, so this model needs a range for each dynamic "
        f"axis of the inputs {list(lacking)[:8]}. In config.pbtxt, add {remedy}"
    )
