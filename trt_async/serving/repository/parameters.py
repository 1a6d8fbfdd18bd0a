"""Our own options, from ``parameters`` and from ONNX Runtime's TensorRT accelerator.

A key is spelt as its flag is, but case, hyphens and underscores do not count. A key that is close
to one of ours is taken for a mistake. Any other parameter is for clients or for another backend,
and is only kept in the configuration.
"""

import re
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trt_async._sizes import parse_size
from trt_async.errors import Error, InvalidInput, InvalidModel
from trt_async.models.shape_flags import ShapeFlags
from trt_async.sequences.state import parse_pairs
from trt_async.serving.models.spec import Generation
from trt_async.serving.repository import files
from trt_async.serving.repository.config import Message
from trt_async.serving.repository.tensors import Allowance
from trt_async.tensors.length_flag import parse_lengths

_SHAPES = ("shapes", "minshapes", "optshapes", "maxshapes", "axes")  # As ``ShapeFlags`` has them.
_LIMITS: tuple[str, ...] = ("max_axis", "max_range_bytes")
_GENERATION = ("steps", "feedback", "positions", "stop")
_STOP = re.compile(r"('[^']+'|[^:,']+):(-?[0-9]{1,18}(?:,-?[0-9]{1,18})*)(?:,|$)")
_TRUTHS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


class Parameters(NamedTuple):
    options: dict[str, Any]  # For ``Harness.load``.
    shapes: ShapeFlags
    warm_lanes: bool
    limits: dict[str, int]  # For ``OpenAxes``.
    generation: Generation | None


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise InvalidInput("it must be a whole number")
    return int(text)


def _above_zero(text: str) -> int:
    if not 0 < (size := _count(text)) < 2**31:
        raise InvalidInput("it must be above 0 and below 2**31")
    return size


def _feedback(text: str) -> dict[str, str]:
    try:
        return parse_pairs([text])
    except InvalidInput:
        raise InvalidInput(
            "it is spelt input:output, with each input once, and a name that has a colon in ''"
        ) from None


def _stop(text: str) -> dict[str, list[int]]:
    if not text or _STOP.sub("", text):
        raise InvalidInput("it is spelt output:value,value, with whole numbers, as next:0,50256")
    stop: dict[str, list[int]] = {}
    for name, values in _STOP.findall(text):
        stop.setdefault(name.strip().strip("'"), []).extend(map(int, values.split(",")))
    return stop


def _positive(text: str) -> float:
    with suppress(ValueError):
        if (number := float(text)) > 0:
            return number
    raise InvalidInput("it must be a number above 0")


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise InvalidInput("it must be true or false")
    return _TRUTHS[text.lower()]


def _precision(text: str) -> str | None:
    if text.lower() not in ("fp32", "fp16", "bf16"):
        raise InvalidInput("it must be fp32, fp16 or bf16")
    return None if text.lower() == "fp32" else text.lower()


def _code(text: str) -> None:
    raise InvalidInput("a repository cannot ask for code to be run. See the flag --plugin")


def _lacking(text: str) -> None:
    if _truth(text):
        raise InvalidInput("it is not supported. Build a plan with it, and serve that")


#: For each key, the option that it sets and how its text is read. None sets nothing.
_Readers = Mapping[str, tuple[str, Callable[[str], Any]]]
_OURS: _Readers = {
    **{key: (key, str) for key in _SHAPES},
    "precision": ("precision", _precision),
    "fp16": ("precision", lambda text: "fp16" if _truth(text) else None),
    "bf16": ("precision", lambda text: "bf16" if _truth(text) else None),
    "maxerror": ("max_error", _positive),
    "maxbatch": ("max_batch", _count),
    "maxaxis": ("max_axis", _above_zero),
    "maxrangebytes": ("max_range_bytes", parse_size),
    "maxqueue": ("max_queue", _count),
    "maxqueuebytes": ("max_queue_bytes", parse_size),
    "maxsequences": ("max_sequences", _count),
    "maxworkspace": ("max_workspace", lambda text: parse_size(text) or None),
    "lanes": ("lanes", _count),
    "graphs": ("graphs", _count),
    "state": ("state", lambda text: parse_pairs([text])),
    "mask": ("mask", str),
    "constants": ("constants", lambda text: [name.strip() for name in text.split(",")]),
    "steps": ("steps", _above_zero),
    "feedback": ("feedback", _feedback),
    "positions": ("positions", str),
    "stop": ("stop", _stop),
    "lengths": ("lengths", parse_lengths),
    "example": ("example", str),
    "audit": ("audit", _truth),
    "warmup": ("warmup", _truth),
    "plugin": ("", _code),
    "plugins": ("", _code),
    "allowhostcode": ("", _code),
}
_WITHOUT_GENERATION: _Readers = {key: _OURS[key] for key in _OURS if key not in _GENERATION}
#: Its other settings, for caches and the like, are hints.
_ACCELERATOR: _Readers = {
    "precisionmode": _OURS["precision"],
    "trtfp16enable": _OURS["fp16"],
    "trtbf16enable": _OURS["bf16"],
    "trtprofileminshapes": _OURS["minshapes"],
    "trtprofileoptshapes": _OURS["optshapes"],
    "trtprofilemaxshapes": _OURS["maxshapes"],
    "maxworkspacesizebytes": _OURS["maxworkspace"],
    "trtmaxworkspacesize": _OURS["maxworkspace"],
    "trtint8enable": ("", _lacking),
    "trtdlaenable": ("", _lacking),
    "trtextrapluginlibpaths": ("", _code),
}


def parameters_of(folder: Path, config: Message, is_onnx: bool, allowance: Allowance) -> Parameters:
    options: dict[str, Any] = {}
    accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
    for accelerator in accelerators if is_onnx else ():  # Triton ignores them for a plan too.
        if accelerator.name == "tensorrt":
            _read(options, "accelerator parameter", accelerator.parameters, _ACCELERATOR)
        elif accelerator.name != "cuda":
            raise InvalidModel(
                f"gpu_execution_accelerator {accelerator.name!r} is refused: ONNX Runtime has "
                "only tensorrt and cuda"
            )
    texts = {key: value.string_value for key, value in config.parameters.items()}
    readers = _OURS if _is_meant_to_generate(config) else _WITHOUT_GENERATION
    for key in sorted(texts):
        _check_spelling(key, readers)
    _read(options, "parameter", texts, readers)
    if "example" in options:
        path = files.inside(folder, options["example"], "parameter 'example'")
        options["example"] = _example(path, allowance)
    shapes = ShapeFlags.parse(*(options.pop(key, "").splitlines() for key in _SHAPES))
    limits = {key: options.pop(key) for key in _LIMITS if key in options}
    generating = {key: options.pop(key) for key in _GENERATION if key in options}
    if generating and "steps" not in generating:
        raise InvalidModel(
            f"parameter {next(iter(generating))!r} is for a model that generates, which also needs "
            "the parameter 'steps': the most that one request may take"
        )
    generation = Generation(**generating) if generating else None
    return Parameters(options, shapes, options.pop("warmup", True), limits, generation)


def example_files(config: Message) -> list[str]:
    values = (value for key, value in config.parameters.items() if _bare(key) == "example")
    return [value.string_value.strip() for value in values]


def _bare(key: str) -> str:
    return key.strip().lower().replace("-", "").replace("_", "")


def _is_meant_to_generate(config: Message) -> bool:
    """Other programs use words such as "steps" and "stop" too, so one of them is no sign of it."""
    keys = set(map(_bare, config.parameters))
    could = bool(keys & {"state", "constants"}) or config.model_transaction_policy.decoupled
    return could + ("steps" in keys) + ("feedback" in keys) >= 2


def _check_spelling(key: str, readers: _Readers) -> None:
    if (bare := _bare(key[:200])) in readers:
        return
    settings = [ours for ours, (option, _) in readers.items() if option]
    settings.remove("audit")  # It is one letter from "audio", and a mistake leaves it on.
    if "steps" not in readers:  # Words such as "constraints" are too close to this one.
        settings.remove("constants")
    # One wrong letter in four scores only 0.75. That is enough for "axis", but "task" is a word of
    # its own, and not a misspelt "mask".
    alike = [ours for ours in settings if len(ours) == len(bare) and ours[0] == bare[0]]
    if close := get_close_matches(bare, settings, 1, 0.8) or get_close_matches(
        bare, alike, 1, 0.75
    ):
        meant = _OURS[close[0]][0] if close[0].startswith("max") else close[0]
        raise InvalidModel(
            f"parameter {key!r} would have no effect. Did you mean {meant!r}? If it is for another "
            "program, give it a name that is less alike."
        )


def _read(options: dict[str, Any], kind: str, texts: Mapping[str, str], readers: _Readers) -> None:
    for key, text in sorted(texts.items()):
        if known := readers.get(_bare(key)):
            option, read = known
            try:
                value = read(text.strip())
            except Error as error:
                raise InvalidModel(f"{kind} {key!r} cannot be {text[:200]!r}: {error}") from error
            if value is not None and options.setdefault(option, value) != value:
                raise InvalidModel(
                    f"{kind} {key!r} is {value!r}, but another gives {options[option]!r}. Keep one."
                )


def _example(path: Path, allowance: Allowance) -> dict[str, Any]:
    files.read_bytes(path, 0)
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        allowance.take((size,), np.dtype(np.uint8), "the example")
        with np.load(path) as arrays:
            return dict(arrays)
    except Exception as error:
        raise InvalidModel(f"cannot read {path} as an .npz file: {error}") from error
