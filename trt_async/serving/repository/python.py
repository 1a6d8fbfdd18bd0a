"""The configuration of a Python model. None of the model's code is run here."""

import contextlib
import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from trt_async.errors import InvalidModel
from trt_async.serving.models.spec import ModelSpec, PythonSettings
from trt_async.serving.repository import defaults, files, tensors
from trt_async.serving.repository.config import Message, as_json, parse_json
from trt_async.serving.repository.queues import with_queues
from trt_async.serving.repository.sequences import is_direct, sequence_batching
from trt_async.serving.repository.warmup import warmup_samples

ENVIRONMENT = "EXECUTION_ENV_PATH"
TIMEOUT = "EXECUTION_TIMEOUT_SECONDS"
MAX_INSTANCES = 256


def configured(spec: ModelSpec, folder: Path, config: Message) -> ModelSpec:
    """``parameters`` are for the model's own code, so none of them is an option of ``load``."""
    files.read_bytes(spec.file, 0)
    if spec.file.suffixes != [".py"] or spec.file.parent.parent != folder:
        raise InvalidModel(f"{spec.file} must be a module, as NAME.py, in its version's folder")
    allowance, direct = tensors.Allowance(), is_direct(config)
    _complete(config)
    _check_instances(config)
    inputs, outputs = tensors.declared(config, "input"), tensors.declared(config, "output")
    scheduler, batching = config.WhichOneof("scheduling_choice"), config.sequence_batching
    settings = PythonSettings(
        (),
        _environment(folder, config),
        frozenset(tensor.name for tensor in config.input if tensor.allow_ragged_batch),
        max(0 if direct else batching.oldest.max_candidate_sequences, config.max_batch_size, 1),
        partial(_completed, spec, folder),
        _patience(config),
    )
    spec = replace(
        spec,
        kind="python",
        python=settings,
        decoupled=config.model_transaction_policy.decoupled,
        max_batch_size=config.max_batch_size,
        joined=bool(scheduler) and config.max_batch_size > 1,
        inputs=inputs,
        outputs=outputs,
        labels=tensors.labels_of(folder, config),
        warmup=warmup_samples(folder, config, allowance),
        config=as_json(config),
    )
    if scheduler == "dynamic_batching":
        return with_queues(spec, config.dynamic_batching)
    if scheduler == "sequence_batching":
        steps = sequence_batching(folder, config, allowance, direct=direct, onnx=None)
        return replace(spec, sequence_batching=replace(steps, on_host=True))
    return spec


def environment_text(config: Message) -> str:
    parameters = config.parameters
    return str(parameters[ENVIRONMENT].string_value) if ENVIRONMENT in parameters else ""


def _completed(spec: ModelSpec, folder: Path, text: str) -> ModelSpec:
    return configured(spec, folder, parse_json(text))


def _complete(config: Message) -> None:
    """Fill in what Triton would, since the model's code reads the result."""
    config.backend = "python"
    config.default_model_filename = config.default_model_filename or "model.py"
    if not config.instance_group:
        config.instance_group.add(name=config.name)
    for index, group in enumerate(config.instance_group):
        group.name = group.name or f"{config.name}_{index}"
        group.count = group.count or 1
    defaults.fill_in(config)


def _check_instances(config: Message) -> None:
    groups = [group for group in config.instance_group if not group.passive]
    counts = [group.count * (len(group.gpus) or 1) for group in groups]
    if min(counts, default=0) < 1 or sum(counts) > MAX_INSTANCES:
        raise InvalidModel(
            f"instance_group must ask for 1 to {MAX_INSTANCES} instances that are not passive, "
            f"got the counts {counts}"
        )


def _patience(config: Message) -> float:
    if TIMEOUT not in config.parameters:
        return PythonSettings.patience
    text = config.parameters[TIMEOUT].string_value
    with contextlib.suppress(ValueError):
        if (seconds := float(text)) >= 0:
            return seconds or math.inf
    raise InvalidModel(f"{TIMEOUT} is a number of seconds, or 0 for no limit, got {text[:64]!r}")


def _environment(folder: Path, config: Message) -> Path | None:
    if not (text := environment_text(config)):
        return None
    path = Path(text.replace("$$TRITON_MODEL_DIRECTORY", str(folder))).absolute()
    if os.path.isfile(path) or path.name.endswith((".tar", ".gz", ".tgz", ".zip")):
        raise InvalidModel(
            f"{ENVIRONMENT} names the archive {path}, which is refused. Unpack it, and name the "
            "folder."
        )
    if not os.path.isfile(path / "bin" / "python"):
        raise InvalidModel(f"{ENVIRONMENT} names {path}, which has no bin/python")
    return path
