"""What ``auto_complete_config`` is given, and Triton's helpers for reading a configuration."""

import json
from typing import Any

Config = dict[str, Any]

_REQUIRED = ("name", "data_type", "dims")
_UNSET: tuple[object, ...] = ("TYPE_INVALID", [], None)


def get_input_config_by_name(model_config: Config, name: str) -> Config | None:
    return _named(model_config, "input", name)


def get_output_config_by_name(model_config: Config, name: str) -> Config | None:
    return _named(model_config, "output", name)


def using_decoupled_model_transaction_policy(model_config: Config) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def _named(config: Config, side: str, name: str) -> Config | None:
    return next((tensor for tensor in config.get(side, ()) if tensor["name"] == name), None)


class ModelConfig:
    """Each method raises ``ValueError`` if the file says otherwise."""

    def __init__(self, model_config: str) -> None:
        self._config: Config = json.loads(model_config)

    def as_dict(self) -> Config:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (given := self._config["max_batch_size"]) > max_batch_size:
            raise _conflict("max_batch_size", max_batch_size, given)
        self._config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        if "sequence_batching" in self._config:
            raise _conflict("the scheduler", "dynamic_batching", "sequence_batching")
        self._config.setdefault("dynamic_batching", {})

    def add_input(self, input: Config) -> None:
        self._add("input", input, (*_REQUIRED, "optional"))

    def add_output(self, output: Config) -> None:
        self._add("output", output, _REQUIRED)

    def set_model_transaction_policy(self, transaction_policy_dict: Config) -> None:
        if others := transaction_policy_dict.keys() - {"decoupled"}:
            raise ValueError(f"a transaction policy has only 'decoupled', got {sorted(others)}")
        policy = self._config.setdefault("model_transaction_policy", {})
        _merge(policy, transaction_policy_dict, "the transaction policy")

    def _add(self, side: str, tensor: Config, allowed: tuple[str, ...]) -> None:
        if not {*_REQUIRED} <= tensor.keys() <= {*allowed}:
            raise ValueError(f"an {side} has the fields {list(allowed)}, got {list(tensor)}")
        if (known := _named(self._config, side, tensor["name"])) is None:
            self._config[side].append(known := {})
        _merge(known, tensor | {"dims": list(tensor["dims"])}, f"{side} {tensor['name']!r}")


def _merge(known: Config, more: Config, about: str) -> None:
    for field, value in more.items():
        if known.get(field) not in (*_UNSET, value):
            raise _conflict(f"{field} of {about}", value, known[field])
    known |= more


def _conflict(what: str, ours: object, given: object) -> ValueError:
    return ValueError(f"auto_complete_config sets {what} to {ours}, but the file has {given}")
