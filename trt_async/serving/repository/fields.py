"""What becomes of each field of Triton's ``ModelConfig``.

A field is implemented, or a hint that cannot change an answer, or refused. A decision on a message
that is a hint or refused covers all that it holds. A field with no decision, which a newer schema
may bring, is refused.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from trt_async.errors import InvalidModel

#: For each message, by its name in the schema, the fields that are read.
IMPLEMENTED = {
    "ModelConfig": "name platform backend version_policy max_batch_size input output optimization "
    "dynamic_batching sequence_batching instance_group default_model_filename parameters "
    "model_warmup model_operations model_transaction_policy model_repository_agents "
    "ensemble_scheduling",
    "ModelEnsembling": "step max_inflight_requests",
    "ModelEnsembling.Step": "model_name model_version input_map output_map",
    "ModelVersionPolicy": "latest all specific",
    "ModelVersionPolicy.Latest": "num_versions",
    "ModelVersionPolicy.Specific": "versions",
    "ModelInput": "name data_type dims reshape is_shape_tensor optional allow_ragged_batch",
    "ModelOutput": "name data_type dims reshape is_shape_tensor label_filename",
    "ModelTensorReshape": "shape",
    "ModelOptimizationPolicy": "execution_accelerators",
    "ModelOptimizationPolicy.ExecutionAccelerators": "gpu_execution_accelerator",
    "ModelOptimizationPolicy.ExecutionAccelerators.Accelerator": "name parameters",
    "ModelDynamicBatching": "priority_levels default_priority_level default_queue_policy "
    "priority_queue_policy",
    "ModelQueuePolicy": "timeout_action default_timeout_microseconds allow_timeout_override "
    "max_queue_size",
    "ModelSequenceBatching": "oldest max_sequence_idle_microseconds control_input state",
    "ModelSequenceBatching.StrategyOldest": "max_candidate_sequences",
    "ModelSequenceBatching.ControlInput": "name control",
    "ModelSequenceBatching.Control": "kind int32_false_true fp32_false_true bool_false_true "
    "data_type",
    "ModelSequenceBatching.State": "input_name output_name data_type dims initial_state",
    "ModelSequenceBatching.InitialState": "data_type dims zero_data data_file",
    "ModelRepositoryAgents": "agents",
    "ModelRepositoryAgents.Agent": "name parameters",
    "ModelTransactionPolicy": "decoupled",
    "ModelInstanceGroup": "name kind count gpus",
    "ModelParameter": "string_value",
    "ModelWarmup": "name batch_size inputs",
    "ModelWarmup.Input": "data_type dims zero_data random_data input_data_file",
}

#: These are accepted, and reported in the model's configuration.
HINTS = {
    "ModelConfig": "metric_tags response_cache model_metrics",
    "ModelInput": "format",
    "ModelOptimizationPolicy": "graph priority cuda input_pinned_memory output_pinned_memory "
    "gather_kernel_buffer_threshold eager_batching",
    "ModelOptimizationPolicy.ExecutionAccelerators": "cpu_execution_accelerator",
    "ModelDynamicBatching": "preferred_batch_size max_queue_delay_microseconds preserve_ordering",
    "ModelSequenceBatching": "direct",
    "ModelSequenceBatching.StrategyOldest": "preferred_batch_size max_queue_delay_microseconds "
    "preserve_ordering",
    "ModelSequenceBatching.State": "use_same_buffer_for_input_output use_growable_memory",
    "ModelSequenceBatching.InitialState": "name",
    "ModelInstanceGroup": "rate_limiter profile passive host_policy",
    "ModelWarmup": "count",
}

RAGGED = "ragged batches are not supported. Pad the inputs, or set the parameter 'lengths'"
_LINEAR = "only tensors in the linear format are supported. Build the plan with those"

REFUSED = {
    "ModelConfig": {
        "runtime": "only plans and ONNX files are served, and TensorRT runs both",
        "batch_input": RAGGED,
        "batch_output": RAGGED,
        "cc_model_filenames": "no file is chosen by GPU. Name one in default_model_filename",
    },
    "ModelEnsembling.Step": {"model_namespace": "all repositories share one set of names"},
    "ModelInput": {"is_non_linear_format_io": _LINEAR},
    "ModelOutput": {"is_non_linear_format_io": _LINEAR},
    "ModelSequenceBatching": {"iterative_sequence": "a request is one step, with one response"},
    "ModelInstanceGroup": {"secondary_devices": "models run on the GPU alone"},
    "ModelOperations": {"op_library_filename": "give TensorRT plugins to --plugin"},
}


def check_fields(config: Any) -> None:
    """Raise one error for all the refused fields. A field at its default value is accepted."""
    if refusals := list(_refusals(config, "")):
        raise InvalidModel(" ".join(refusals[:8]))


def _refusals(message: Any, prefix: str) -> Iterator[str]:
    kind = message.DESCRIPTOR.full_name.removeprefix("inference.")
    for field, value in message.ListFields():
        path = prefix + field.name
        if field.name in IMPLEMENTED.get(kind, "").split():
            for place, inner in _messages(field, value):
                yield from _refusals(inner, f"{path}{place}.")
        elif field.name not in HINTS.get(kind, "").split():
            reason = REFUSED.get(kind, {}).get(field.name, "it is newer than this release")
            yield f"{path} is refused: {reason}."


def _messages(field: Any, value: Any) -> list[tuple[str, Any]]:
    """The messages that a field holds, each paired with its index or key."""
    if field.message_type is None:
        return []
    if field.has_presence:
        return [("", value)]
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return [(f"[{key!r}]", item) for key, item in items if not isinstance(item, str)]
