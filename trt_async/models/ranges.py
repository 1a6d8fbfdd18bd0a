"""Works out the range of shapes of each input of an ONNX file, from ``load``'s options.

An entry of ``shapes`` settles an input. Any other is put together axis by axis: from ``axes``, from
the same axis of an input that ``shapes`` has settled, or else from ``max_batch``. That is for its
first axis or, if it is state, for its first dynamic one.
"""

import math
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar, cast

from trt_async.errors import InvalidInput
from trt_async.events import Shape
from trt_async.models.signature import Axes, Profile, Range, Shapes, TensorSpec

Span = tuple[int, int, int]  # min, opt, max: of one axis.
AxisNames = Mapping[str, Sequence[str]]  # For each axis of each input. It is "" if it has none.

_LISTED = 8  # Inputs whose ranges an error spells out.

_T = TypeVar("_T")


def axis_name(written: str | None) -> str:
    """Some exporters call every dynamic axis ``?``, ``-1`` or ``None``. Those are not names, for
    they do not say that two axes are equal."""
    return written if written and written != "None" and any(map(str.isalpha, written)) else ""


def matches(key: str, name: str) -> bool:
    """A ``*`` in the key stands for any text, or for none."""
    before, star, after = key.partition("*")
    if not star:
        return key == name
    return name.startswith(before) and name[len(before) :].endswith(after)


def by_input(option: str, given: Mapping[str, _T], names: Collection[str]) -> dict[str, _T]:
    """Expand wildcards. An input takes the entry with its own name, or the longest that fits."""
    for key in given:
        if not isinstance(key, str) or (key.count("*") > 1 and key not in names):
            raise InvalidInput(f"a key of {option} is a name with at most one *, got {key!r}")
    if unknown := [key for key in given if not any(matches(key, name) for name in names)]:
        raise InvalidInput(f"{option} names {unknown}, but the inputs are {list(names)}")
    found = {}
    for name in names:
        keys = [name] if name in given else [key for key in given if matches(key, name)]
        longest = [key for key in keys if len(key) == max(map(len, keys))]
        if longest[1:]:
            raise InvalidInput(
                f"the keys {longest} of {option} fit input {name!r} equally well. Give it an "
                "entry under its own name."
            )
        if longest:
            found[name] = given[longest[0]]
    return found


def given_profiles(shapes: Shapes | Sequence[Shapes] | None) -> list[object]:
    """``shapes`` is one profile's ranges, or a list of them."""
    return list(shapes) if isinstance(shapes, list | tuple) and shapes else [shapes or {}]


def unequal_axes(axis_names: AxisNames, shapes: Shapes | Sequence[Shapes] | None) -> set[str]:
    """The names to which two inputs give different opt sizes in one profile.

    TensorRT requires axes of one name to be equal, and ONNX Runtime does not. So a backend must
    take these for axes that have no name.
    """
    unequal = set()
    for ranges in given_profiles(shapes):
        sizes: dict[str, int] = {}
        with suppress(InvalidInput, TypeError, ValueError):  # ``resolve_profiles`` will say why.
            for name, (_, best, _) in by_input("shapes", cast(Shapes, ranges), axis_names).items():
                for axis, size in dict(zip(axis_names[name], best, strict=True)).items():
                    if sizes.setdefault(axis, size) != size:
                        unequal.add(axis)
    return unequal - {""}


def resolve_profiles(
    inputs: Mapping[str, TensorSpec],
    shapes: Shapes | Sequence[Shapes] | None,
    max_batch: int | None,
    axes: Axes | None,
    axis_names: AxisNames,
    state: Collection[str] = (),
) -> tuple[Profile, ...]:
    """Check the ranges given for an ONNX file, and fill in those that go without saying."""
    spans = _checked_axes({} if axes is None else axes, axis_names)
    profiles = []
    for ranges in given_profiles(shapes):
        if not isinstance(ranges, Mapping):
            raise InvalidInput("shapes is {name: (min, opt, max)}, or a list of such profiles")
        settled = {
            name: _checked(inputs[name], bounds)
            for name, bounds in by_input("shapes", ranges, inputs).items()
        }
        profiles.append(_completed(inputs, settled, max_batch, spans, axis_names, state))
    return tuple(profiles)


def small_batch_profiles(
    inputs: Mapping[str, TensorSpec], wide: Profile, axis_names: AxisNames, state: Collection[str]
) -> tuple[Profile, ...]:
    """Copies of a profile for batches of a quarter of its ``opt`` or less.

    Each adds to the build's time, so there are two at most: for the smallest batch, and for the
    power of two that is next above the square root of ``opt``.
    """
    spans = {
        (name, axis): span
        for name, bounds in wide.items()
        for axis, span in enumerate(zip(*bounds, strict=True))
        if not inputs[name].is_shape_tensor and span[0] < span[2]
    }
    batch = {(name, axis) for name, axis in spans if axis == _batch_axis(inputs[name], state)}
    tied = {axis_names[name][axis] for name, axis in batch} - {""}
    batch |= {(name, axis) for name, axis in spans if axis_names[name][axis] in tied}
    if len({spans[place] for place in batch}) != 1:  # There is no one range for the batch.
        return ()
    least, usual, _ = spans[min(batch)]

    def resized(name: str, shape: Shape, rows: int) -> Shape:
        return tuple(rows if (name, axis) in batch else size for axis, size in enumerate(shape))

    smallest, middle = max(least, 1), 2 ** math.ceil(math.log2(max(usual, 1)) / 2)
    return tuple(
        {
            name: (low, resized(name, best, rows), resized(name, high, rows))
            for name, (low, best, high) in wide.items()
        }
        for rows in sorted({smallest, max(smallest, middle)})
        if 4 * rows <= usual
    )


def _batch_axis(spec: TensorSpec, state: Collection[str]) -> int:
    is_state = -1 in spec.shape and any(matches(key, spec.name) for key in state)
    return spec.shape.index(-1) if is_state else 0


def _completed(
    inputs: Mapping[str, TensorSpec],
    settled: Profile,
    max_batch: int | None,
    axes: dict[str, Span],
    axis_names: AxisNames,
    state: Collection[str],
) -> Profile:
    spans = dict(axes)
    for name, bounds in settled.items():
        if not inputs[name].is_shape_tensor:
            for axis, span in zip(axis_names[name], zip(*bounds, strict=True), strict=True):
                if axes.get(axis, span) != span:
                    raise InvalidInput(
                        f"axes gives {axis!r} the range {axes[axis]}, but shapes gives it {span} "
                        f"in input {name!r}. Leave out one of the two."
                    )
                if axis:
                    spans.setdefault(axis, span)
    batch = (1, max_batch, max_batch) if max_batch else None
    for names in axis_names.values():
        if batch and names and names[0]:
            spans.setdefault(names[0], batch)

    profile, lacking = dict(settled), {}
    for name, spec in inputs.items():
        if name not in settled:
            first = _batch_axis(spec, state)
            own = [
                (size, size, size) if size != -1 else spans.get(axis, batch if i == first else None)
                for i, (size, axis) in enumerate(zip(spec.shape, axis_names[name], strict=True))
            ]
            if spec.is_shape_tensor or None in own:
                lacking[name] = own
            else:
                low, best, high = (tuple(span[i] for span in own if span) for i in range(3))
                profile[name] = (low, best, high)
    if lacking:
        raise _no_range(inputs, lacking, axis_names)
    return {name: profile[name] for name in inputs}


def _no_range(
    inputs: Mapping[str, TensorSpec],
    lacking: Mapping[str, Sequence[Span | None]],
    axis_names: AxisNames,
) -> InvalidInput:
    """It asks for every range at once, by the axes' names wherever they have any."""
    axes: dict[str, None] = {}
    shapes = []
    for name, spans in lacking.items():
        open_axes = [axis for axis, span in zip(axis_names[name], spans, strict=True) if not span]
        if inputs[name].is_shape_tensor:
            spans = [None] * math.prod(inputs[name].shape)
        elif all(open_axes):
            axes |= dict.fromkeys(open_axes)
            continue
        bounds = (
            _spelt([str(span[i]) if span else word for span in spans])
            for i, word in enumerate(("min", "opt", "max"))
        )
        shapes.append(f"{name!r}: {_spelt(list(bounds))}")

    arguments, flags = [], []
    if axes:
        arguments.append("axes={" + ", ".join(f"{axis!r}: (min, opt, max)" for axis in axes) + "}")
        flags.append(" ".join(f"--axes {_quoted(axis)}:min,opt,max" for axis in axes))
    if shapes:
        shown = shapes[:_LISTED] + ["..."] * (len(shapes) > _LISTED)
        arguments.append("shapes={" + ", ".join(shown) + "}")
        flags.append("--minShapes, --optShapes and --maxShapes")
    first = inputs[next(iter(lacking))]
    kind = "a shape tensor" if first.is_shape_tensor else f"dynamic, {first.shape}"
    what = "values" if first.is_shape_tensor else "shapes"
    others = ", and those of the other inputs" if len(lacking) > 1 else ""
    sentences = [
        f"input {first.name!r} is {kind}. Give the range of its {what}{others}: "
        f"load(..., {', '.join(arguments)}), or {' with '.join(flags)}.",
        _file_axes(axis_names),
    ]
    if any(spans and not spans[0] for spans in lacking.values()):
        sentences.append("With max_batch, the first axis needs no range.")
    if not shapes:
        sentences.append("shapes=, or --minShapes, --optShapes and --maxShapes, will also do.")
    elif shapes[1:]:
        sentences.append("One * in an input's name stands for any text.")
    return InvalidInput(" ".join(sentences))


def _spelt(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _quoted(axis: str) -> str:
    """For a shell, since exporters write names such as ``past_length + 1``."""
    return axis if axis.replace(".", "_").isidentifier() else repr(axis)


def _known(axis_names: AxisNames) -> list[str]:
    return list(dict.fromkeys(axis for names in axis_names.values() for axis in names if axis))


def _file_axes(axis_names: AxisNames) -> str:
    known = _known(axis_names)
    return f"The file's axes are named {known}." if known else "The file's axes have no names."


def _checked_axes(axes: Axes, axis_names: AxisNames) -> dict[str, Span]:
    if not isinstance(axes, Mapping):
        raise InvalidInput(f"axes is {{axis name: (min, opt, max)}}, got {axes!r}")
    if unknown := [axis for axis in axes if axis not in _known(axis_names)]:
        raise InvalidInput(
            f"axes names {unknown}, which no input has. {_file_axes(axis_names)} "
            "For an axis with no name, give its input's range in shapes."
        )
    spans = {}
    for axis, given in axes.items():
        about = f"the range of axis {axis!r}"
        try:
            low, best, high = map(operator.index, given)
        except (TypeError, ValueError):
            raise InvalidInput(f"{about} is (min, opt, max), got {given!r}") from None
        spans[axis] = (low, best, high)
        _check_order(about, [spans[axis]], 0, given)
    return spans


def _checked(spec: TensorSpec, given: Sequence[Sequence[int]]) -> Range:
    about = f"the range of {spec.name!r}"
    try:
        low, best, high = (tuple(map(operator.index, bound)) for bound in given)
    except (TypeError, ValueError):
        raise InvalidInput(f"{about} is (min, opt, max), each a tuple, got {given!r}") from None
    fixed = (-1,) * math.prod(spec.shape) if spec.is_shape_tensor else spec.shape
    for bound in (low, best, high):
        if len(bound) != len(fixed) or any(
            axis not in (-1, size) for axis, size in zip(fixed, bound, strict=True)
        ):
            raise InvalidInput(f"{about} must have the form {fixed}, got {bound}")
    least = -(2**63) if spec.is_shape_tensor else 0
    _check_order(about, zip(low, best, high, strict=True), least, given)
    return (low, best, high)


def _check_order(about: str, spans: Iterable[Span], least: int, given: object) -> None:
    if not all(least <= low <= best <= high < 2**31 for low, best, high in spans):
        raise InvalidInput(f"{about} needs 0 <= min <= opt <= max < 2**31, got {given!r}")
