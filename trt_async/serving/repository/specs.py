"""From a model's folder and configuration to the versions to serve."""

import copy
from dataclasses import replace
from pathlib import Path

from trt_async.errors import InvalidModel
from trt_async.models.files import ModelFile, identify
from trt_async.serving.models.spec import ModelSpec
from trt_async.serving.repository import defaults, ensembles, python, ranges, tensors, versions
from trt_async.serving.repository.config import CONFIG_FILE, Message, as_json
from trt_async.serving.repository.parameters import Parameters, parameters_of
from trt_async.serving.repository.queues import with_queues
from trt_async.serving.repository.sequences import is_direct, sequence_batching
from trt_async.serving.repository.warmup import warmup_samples

DEFAULT_MAX_BATCH_SIZE = 4  # Triton's, for an ONNX file whose tensors are not declared.
DEFAULT_MAX_SEQUENCES = 256  # As in ``Harness.load``.


def check_complete(config: Message) -> None:
    if lacking := [side for side in ("input", "output") if not getattr(config, side)]:
        raise InvalidModel(
            f"--disable-auto-complete-config needs a config.pbtxt that declares each {lacking[0]}"
        )
    for tensor in (*config.input, *config.output):
        if not (tensor.dims and tensor.data_type):
            raise InvalidModel(
                f"--disable-auto-complete-config needs the dims and data_type of {tensor.name!r}"
            )


def versions_of(folder: Path, config: Message) -> list[int]:
    """Check what holds for the whole model, fill in its defaults, and choose its versions."""
    as_json(config)  # It refuses numbers that their enumerations lack, ahead of any use of them.
    versions.backend_of(config)
    if config.name not in ("", folder.name):
        raise InvalidModel(f"name is {config.name!r}, but it must be that of the model's folder")
    if config.max_batch_size < 0:
        raise InvalidModel(f"max_batch_size cannot be {config.max_batch_size}")
    config.name = folder.name
    if not config.HasField("version_policy"):
        config.version_policy.latest.num_versions = 1
    return versions.versions_to_serve(folder, config)


def spec_of(folder: Path, version: int, config: Message, config_file: Path | None) -> ModelSpec:
    backend = versions.backend_of(config)
    if backend == versions.ENSEMBLE:
        spec = ModelSpec(folder.name, version, folder / CONFIG_FILE, config_file=config_file)
        return ensembles.configured(spec, folder, config)
    path = versions.model_file(folder / str(version), backend, config.default_model_filename)
    spec = ModelSpec(folder.name, version, path, config_file=config_file)
    if backend == "python" or (backend is None and path.suffix == ".py"):
        return python.configured(spec, folder, copy.deepcopy(config))
    return _configured(spec, folder, identify(path), copy.deepcopy(config))


def _configured(spec: ModelSpec, folder: Path, file: ModelFile, config: Message) -> ModelSpec:
    tensors.check_for_engine(config)
    allowance = tensors.Allowance()
    parameters = parameters_of(folder, config, file.is_onnx, allowance)
    _check_generation(config, parameters)
    asked, direct = config.HasField("dynamic_batching"), is_direct(config)
    _complete(config, file, parameters)
    scheduler = config.WhichOneof("scheduling_choice")
    options = parameters.options
    spec = replace(
        spec,
        options=options,
        max_batch_size=config.max_batch_size or (0 if config.input or config.output else None),
        joined=_joined(config, file, asked=asked or bool(parameters.generation)),
        inputs=tensors.declared(config, "input"),
        outputs=tensors.declared(config, "output"),
        labels=tensors.labels_of(folder, config),
        warmup=warmup_samples(folder, config, allowance),
        warm_lanes=parameters.warm_lanes,
        config=as_json(config),
        decoupled=bool(parameters.generation),
        generation=parameters.generation,
    )
    if scheduler == "dynamic_batching":
        spec = with_queues(spec, config.dynamic_batching)
    if scheduler == "sequence_batching":
        onnx = file.path if file.is_onnx else None
        batching = sequence_batching(folder, config, allowance, direct=direct, onnx=onnx)
        if batching.on_host and options.keys() & {"state", "mask", "constants"}:
            raise InvalidModel(
                "state that is also an output, or whose shape follows an input's, is kept on the "
                "host. It cannot go with the parameters 'state', 'mask' and 'constants'."
            )
        spec = replace(spec, sequence_batching=batching)
        candidates = config.sequence_batching.oldest.max_candidate_sequences
        if (wanted := max(candidates, config.max_batch_size)) > DEFAULT_MAX_SEQUENCES:
            options.setdefault("max_sequences", wanted)
    if file.is_onnx:
        return ranges.with_ranges(spec, parameters.shapes, parameters.limits)
    if any(parameters.shapes) or parameters.limits or "precision" in options:
        raise InvalidModel(
            f"{file.path} is a plan, whose shapes and precision were fixed when it was built. "
            "Remove the parameters for those."
        )
    return spec


def _check_generation(config: Message, parameters: Parameters) -> None:
    if parameters.generation is None:
        if config.model_transaction_policy.decoupled:
            raise InvalidModel(
                "model_transaction_policy.decoupled is refused: an engine gives exactly one "
                "response, unless the parameter 'steps' makes it generate."
            )
        return
    about = "the parameter 'steps' makes each request a sequence of its own"
    if config.HasField("sequence_batching"):
        raise InvalidModel(
            f"{about}, so it cannot go with sequence_batching. Name the state in the parameter "
            "'state'."
        )
    if not parameters.options.keys() & {"state", "constants"}:
        raise InvalidModel(f"{about}, so it needs the parameter 'state' or 'constants'")
    batching = config.dynamic_batching
    policies = [batching.default_queue_policy, *batching.priority_queue_policy.values()]
    if any(policy.timeout_action == policy.DELAY for policy in policies):
        raise InvalidModel(
            f"{about}, which cannot be put back in the queue, so timeout_action cannot be DELAY"
        )


def _complete(config: Message, file: ModelFile, parameters: Parameters) -> None:
    """Fill in what Triton would, apart from the tensors, which need the engine."""
    config.backend = config.backend or ("onnxruntime" if file.is_onnx else "tensorrt")
    platform, filename = versions.BACKENDS[config.backend]
    config.platform = config.platform or platform
    config.default_model_filename = config.default_model_filename or filename

    if parameters.generation:
        config.model_transaction_policy.decoupled = True
    elif parameters.options.keys() & {"state", "constants"}:
        if config.HasField("dynamic_batching"):
            raise InvalidModel(
                "a model with state or constants needs sequence_batching, not dynamic_batching"
            )
        config.sequence_batching.SetInParent()
    if file.is_onnx and not (config.input or config.output) and ranges.has_batch_axis(file.path):
        if not config.max_batch_size:
            config.max_batch_size = _default_rows(file, parameters)
        if config.max_batch_size > 1 and not config.WhichOneof("scheduling_choice"):
            config.dynamic_batching.SetInParent()
    defaults.fill_in(config)


def _joined(config: Message, file: ModelFile, *, asked: bool) -> bool | None:
    """Triton adds a batcher if there is none, except to an ONNX file with both sides declared."""
    if config.max_batch_size < 2:
        return False
    if asked or config.HasField("sequence_batching"):
        return True
    return False if file.is_onnx and config.input and config.output else None


def _default_rows(file: ModelFile, parameters: Parameters) -> int:
    """A range that our own parameters give the batch axis beats Triton's default."""
    rows = parameters.options.get("max_batch") or ranges.most_rows(file.path, parameters.shapes)
    return min(rows or DEFAULT_MAX_BATCH_SIZE, 2**31 - 1)
