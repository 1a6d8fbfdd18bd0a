"""From ``serve``'s NAME=FILE arguments and its options for models, to the models' descriptions."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trt_async import Engine, Error, InvalidInput
from trt_async.cli import flags, workload
from trt_async.cli.arrays import read_arrays
from trt_async.cli.flags import Texts
from trt_async.cli.progress import working
from trt_async.models.ranges import by_input
from trt_async.models.shape_flags import ShapeFlags, onnx_inputs
from trt_async.sequences.state import parse_pairs
from trt_async.tensors.length_flag import parse_lengths

if TYPE_CHECKING:  # The other commands work without the extra that it needs.
    from trt_async.serving.models import ModelSpec


@dataclass(frozen=True)
class ModelFlags:
    """Each text is for every model or, if it is spelt ``NAME=VALUE``, for that one alone."""

    shapes: ShapeFlags
    precision: Texts
    max_batch: Texts
    max_queue: Texts
    state: Texts
    mask: Texts
    example: Texts
    max_error: Texts = None
    lengths: Texts = None
    constants: Texts = None
    no_audit: bool = False  # It is for every model.

    def given(self) -> list[str]:
        """The flags that were used."""
        used = ["--shapes or --axes"] if any(self.shapes) else []
        names = [field.name for field in fields(self)[1:] if getattr(self, field.name)]
        return used + [f"--{name.replace('_', '-')}" for name in names]

    def specs(self, arguments: Sequence[str]) -> list["ModelSpec"]:
        paths = self.paths(arguments)
        return [self.spec(name, paths) for name in paths]

    def paths(self, arguments: Sequence[str]) -> dict[str, Path]:
        """Each model's file. This also checks that every flag is for a model that there is."""
        paths = _paths(arguments)
        for text in self.example or ():
            if text.partition("=")[0] not in paths or not text.partition("=")[2]:
                raise InvalidInput(
                    f"an example is spelt NAME=NPZ, for one of {[*paths]}, got {text!r}"
                )
        for flag in (
            "precision",
            "max_error",
            "max_batch",
            "max_queue",
            "state",
            "mask",
            "constants",
            "lengths",
        ):
            _check_models(flag, getattr(self, flag), paths)
        if self.max_error and not self.precision:
            raise InvalidInput("--max-error limits a conversion, so it needs --fp16 or --bf16")
        return paths

    def spec(self, name: str, paths: dict[str, Path]) -> "ModelSpec":
        from trt_async.serving.models import ModelSpec

        try:
            return ModelSpec(name, 1, paths[name], self._options(name, paths[name], paths))
        except Error as error:
            raise type(error)(f"model {name!r}: {error}") from error

    async def warm_up(self, models: Collection[str], engine: Engine, spec: "ModelSpec") -> None:
        """With the example if there is one, and otherwise with zeros, of each length bucket."""
        used = self.shapes.for_model(spec.name, models).used
        wanted = by_input("--shapes", used, engine.inputs)
        examples: list[Any] = []
        takes_steps = spec.options.get("state") or spec.options.get("constants")
        if example := spec.options.get("example"):
            examples = [example]
        elif not takes_steps and (wanted or not spec.options.get("lengths")):
            batching = bool(spec.options.get("max_batch"))
            examples = [workload.usual_extents(engine, each, batching) for each in engine.profiles]
            examples = [examples[0] | wanted] if wanted else examples
        try:
            with working(f"Warming up {engine.name}"):
                await engine.warmup(*examples)
        except Error as error:
            hint = "If the model cannot take zeros, pass --example (or --inputs), or --no-warmup."
            raise type(error)(f"cannot warm it up: {error}. {hint}") from error

    def _options(self, name: str, path: Path, models: Collection[str]) -> dict[str, Any]:
        max_batch = _one("--max-batch", _for_model(self.max_batch, name), _count_from(1))
        max_queue = _one("--max-queue", _for_model(self.max_queue, name), _count_from(0))
        precision = flags.precision_of(_for_model(self.precision, name), False, False)
        # A limit for every model is for those that are converted.
        limits = (_for_model if precision else _own)(self.max_error, name)
        constants = _for_model(self.constants, name)
        options = {
            "max_batch": max_batch,
            "audit": not self.no_audit,
            "precision": precision,
            "max_error": _one("--max-error", limits, _number),
            "state": parse_pairs(_for_model(self.state, name)) or None,
            "lengths": _one("--lengths", _for_model(self.lengths, name), parse_lengths),
            "mask": _one("--mask", _for_model(self.mask, name), str),
            "constants": [each.strip() for text in constants for each in text.split(",")],
        }
        declared, shapes = onnx_inputs(path), self.shapes.for_model(name, models)
        return options | {
            "shapes": shapes.ranges(declared, max_batch) or None,
            "axes": shapes.axes or None,
            "example": read_arrays(_for_model(self.example, name), declared) or None,
            **({} if max_queue is None else {"max_queue": max_queue}),
        }


def _paths(arguments: Sequence[str]) -> dict[str, Path]:
    from trt_async.serving.http.app import check_name

    paths: dict[str, Path] = {}
    for argument in arguments:
        name, _, path = argument.partition("=")
        if not path:
            raise InvalidInput(f"a model is spelt NAME=FILE, got {argument!r}")
        if name in paths:
            raise InvalidInput(f"two models are named {name!r}")
        check_name(name)
        paths[name] = Path(path)
    return paths


def _check_models(option: str, texts: Texts, models: Collection[str]) -> None:
    for text in texts or ():
        if "=" in text and (name := text.partition("=")[0]) not in models:
            flag = option.replace("_", "-")
            raise InvalidInput(f"--{flag} names the model {name!r}, but the models are {[*models]}")


def _own(texts: Texts, name: str) -> list[str]:
    return [text.partition("=")[2] for text in texts or () if text.startswith(f"{name}=")]


def _for_model(texts: Texts, name: str) -> list[str]:
    """The model's own values or, if it has none, those for every model."""
    return _own(texts, name) or [text for text in texts or () if "=" not in text]


def _one(flag: str, texts: list[str], parse: Callable[[str], Any]) -> Any:
    if len(set(texts)) > 1:
        raise InvalidInput(f"{flag} is given as each of {texts}. Keep one.")
    try:
        return parse(texts[0]) if texts else None
    except InvalidInput as error:
        raise InvalidInput(f"{flag}: {error}") from error
    except ValueError as error:
        raise InvalidInput(f"{flag} {error}") from error


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"is a number, got {text!r}") from None


def _count_from(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise ValueError(f"is a whole number from {least} up, got {text!r}")
        return int(text)

    return parse
