"""The configuration of an ensemble, checked as far as it can be without its members."""

from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

from trt_async.errors import InvalidModel
from trt_async.serving.models.spec import ModelSpec, Step
from trt_async.serving.repository import tensors
from trt_async.serving.repository.config import Message, as_json

MAX_STEPS = 1024


def configured(spec: ModelSpec, folder: Path, config: Message) -> ModelSpec:
    for field, _ in config.ListFields():
        if field.name in ("instance_group", "optimization", "model_warmup"):
            raise InvalidModel(f"an ensemble cannot have {field.name}. Give it to the members.")
    scheduling = config.ensemble_scheduling
    if not 1 <= len(scheduling.step) <= MAX_STEPS:
        raise InvalidModel(
            f"an ensemble needs ensemble_scheduling with 1 to {MAX_STEPS} steps, got "
            f"{len(scheduling.step)}"
        )
    inputs, outputs = tensors.declared(config, "input"), tensors.declared(config, "output")
    if not (inputs and outputs):
        raise InvalidModel("an ensemble must declare its inputs and its outputs")
    for tensor in (*inputs, *outputs):
        if tensor.dtype is None or not tensor.dims:
            raise InvalidModel(f"{tensor.name!r} needs dims and a data_type in an ensemble")
    steps = [_step(index, step) for index, step in enumerate(scheduling.step)]
    writers = _writers(steps, [each.name for each in inputs], [each.name for each in outputs])
    return replace(
        spec,
        kind="ensemble",
        steps=_in_order(steps, writers),
        max_inflight_requests=scheduling.max_inflight_requests,
        max_batch_size=config.max_batch_size,
        inputs=inputs,
        outputs=outputs,
        labels=tensors.labels_of(folder, config),
        config=as_json(config),
    )


def _step(index: int, given: Message) -> Step:
    inputs, outputs = (dict(sorted(each.items())) for each in (given.input_map, given.output_map))
    step = Step(index, given.model_name, max(given.model_version, 0), inputs, outputs)
    for field in ("model_name", "input_map", "output_map"):
        if not getattr(given, field):
            raise InvalidModel(f"{step} has no {field}")
    if given.model_version < -1:
        raise InvalidModel(f"{step} has the model_version {given.model_version}. The latest is -1.")
    return step


def _writers(steps: list[Step], inputs: list[str], outputs: list[str]) -> dict[str, Step]:
    """The step that writes each tensor. Every tensor has one source, and is put to some use."""
    read = {tensor for step in steps for tensor in step.inputs.values()}
    writers: dict[str, Step] = {}
    for step in steps:
        for tensor in step.outputs.values():
            if tensor in inputs:
                raise InvalidModel(f"{step} writes {tensor!r}, which is an input of the ensemble")
            if tensor in writers:
                raise InvalidModel(f"{step} writes {tensor!r}, and so does {writers[tensor]}")
            writers[tensor] = step
    for step in steps:
        for tensor in step.inputs.values():
            if tensor not in writers and tensor not in inputs:
                raise InvalidModel(
                    f"{step} reads {tensor!r}, which is not an input of the ensemble, and which no "
                    "step writes. In a map, the key is the member's name for a tensor, and the "
                    "value is the ensemble's."
                )
    if unwritten := [name for name in outputs if name not in writers and name not in inputs]:
        raise InvalidModel(f"no step writes the output {unwritten[0]!r}")
    if unread := [name for name in inputs if name not in read]:
        raise InvalidModel(f"no step reads the input {unread[0]!r}")
    for tensor, step in writers.items():
        if tensor not in read and tensor not in outputs:
            raise InvalidModel(
                f"{step} writes {tensor!r}, which is not an output of the ensemble, and which no "
                "step reads. Leave it out of the output_map."
            )
    return writers


def _in_order(steps: list[Step], writers: dict[str, Step]) -> tuple[Step, ...]:
    earlier = {step: [writers[t] for t in step.inputs.values() if t in writers] for step in steps}
    try:
        return tuple(TopologicalSorter(earlier).static_order())
    except CycleError as error:
        cycle: list[Step] = error.args[1]
        links = [
            f"{reader} reads {min({*step.outputs.values()} & {*reader.inputs.values()})!r} "
            f"from {step}"
            for step, reader in pairwise(cycle)
        ]
        raise InvalidModel(f"the steps form a cycle: {', and '.join(links)}") from None
