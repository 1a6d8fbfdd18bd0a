"""From ``--shapes``, ``--minShapes``, ``--optShapes``, ``--maxShapes`` and ``--axes`` to ranges."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from trt_async.errors import InvalidInput
from trt_async.events import Shape
from trt_async.models.files import identify
from trt_async.models.outline import declared_inputs
from trt_async.models.ranges import by_input, matches
from trt_async.models.signature import Profile, Range

Texts = Sequence[str] | None  # Of a flag that may be given any number of times.

_AXIS = re.compile(r"(.+?):(\d{1,18}(?:,\d{1,18})*)(?:,|$)")


def onnx_inputs(model: Path) -> dict[str, Shape] | None:
    """The inputs' shapes, or None for a plan, which tells them only once it is loaded."""
    file = identify(model)
    return declared_inputs(file.path) if file.is_onnx else None


class ShapeFlags(NamedTuple):
    used: dict[str, Shape]
    low: dict[str, Shape]
    best: dict[str, Shape]
    high: dict[str, Shape]
    axes: dict[str, Shape]

    @classmethod
    def parse(cls, used: Texts, low: Texts, best: Texts, high: Texts, axes: Texts) -> Self:
        return cls(
            _shapes("--shapes", used),
            _shapes("--minShapes", low),
            _shapes("--optShapes", best),
            _shapes("--maxShapes", high),
            _axes(axes),
        )

    def for_model(self, name: str, models: Collection[str]) -> Self:
        """An entry spelt ``NAME=x`` is for that model alone, and beats one for every model."""

        def own(entries: dict[str, Shape]) -> dict[str, Shape]:
            found: dict[str, Shape] = {}
            for key, value in entries.items():
                model, _, rest = key.partition("=")
                if not rest or model not in models:
                    found.setdefault(key, value)
                elif model == name:
                    found[rest] = value
            return found

        return type(self)(*map(own, self))

    def ranges(
        self, inputs: Mapping[str, Shape] | None, max_batch: int | None, *, runs: bool = True
    ) -> Profile:
        """As in trtexec, a missing opt is the max or else the min, a missing min or max is the opt,
        and ``--shapes`` stands for all three where none is given. A command that ``runs`` the model
        takes ``--shapes`` beside ``--axes`` for a choice within their ranges."""
        ranges: Profile = {}
        for key in self.low | self.best | self.high:
            used, low, best, high = (_find(key, entries) for entries in self[:4])
            best = next(shape for shape in (best, used, high, low) if shape is not None)
            ranges[key] = (best if low is None else low, best, best if high is None else high)
        if inputs is not None and not (self.axes and runs):
            for name, shape in by_input("--shapes", self.used, inputs).items():
                if not any(matches(key, name) for key in ranges):
                    ranges[name] = only(shape, inputs[name], max_batch)
        return ranges


def only(shape: Shape, declared: Shape, max_batch: int | None) -> Range:
    """The range of one shape, with room for a batch if its first axis is dynamic."""
    if max_batch and shape and declared[:1] == (-1,):
        return (shape, shape, (max(shape[0], max_batch), *shape[1:]))
    return (shape, shape, shape)


def _find(name: str, entries: dict[str, Shape]) -> Shape | None:
    keys = [name] if name in entries else [key for key in entries if matches(key, name)]
    return entries[max(keys, key=len)] if keys else None


def _shapes(flag: str, texts: Texts) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for item in filter(None, map(str.strip, ",".join(texts or ()).split(","))):
        name, _, axes = item.rpartition(":")  # A name may have colons of its own.
        try:
            shape = () if axes in ("scalar", "") else tuple(map(int, axes.split("x")))
        except ValueError:
            name = ""
        if not name:
            raise InvalidInput(f"a shape is spelt name:1x3x224x224, got {item!r}")
        _add(flag, shapes, name, shape)
    return shapes


def _axes(texts: Texts) -> dict[str, Shape]:
    """As with shapes, one size stands for all three, and a missing opt is the max."""
    axes: dict[str, Shape] = {}
    for text in texts or ():
        found = _AXIS.findall(text)
        if not found or _AXIS.sub("", text) or any(sizes.count(",") > 2 for _, sizes in found):
            raise InvalidInput(
                f"an axis is spelt name:min,opt,max, as length:1,64,512, got {text!r}"
            )
        for name, sizes in found:
            low, *rest = map(int, sizes.split(","))
            _add("--axes", axes, name, (low, rest[0], rest[-1]) if rest else (low, low, low))
    return axes


def _add(flag: str, entries: dict[str, Shape], name: str, value: Shape) -> None:
    name = name.strip().strip("'")
    if entries.setdefault(name, value) != value:
        raise InvalidInput(f"{flag} gives {name!r} twice: {entries[name]} and {value}. Keep one.")
