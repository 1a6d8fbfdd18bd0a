"""From the text of a ``config.pbtxt`` to a ``ModelConfig``, and from that to JSON's types."""

import math
from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2

from trt_async.errors import InvalidModel
from trt_async.serving.repository import files
from trt_async.serving.repository.fields import check_fields

CONFIG_FILE = "config.pbtxt"
MAX_CONFIG = 1 << 20

Message = Any  # The generated classes have no types.


def read_config(path: Path | None) -> Message:
    return parse(files.read_text(path, MAX_CONFIG) if path else "")


def parse(text: str) -> Message:
    """Nesting is bounded, as no message of the schema holds itself or takes unknown fields."""
    config = model_config_pb2.ModelConfig()
    try:
        text_format.Parse(text, config)
    except text_format.ParseError as error:
        raise InvalidModel(_explained(error, text)) from error
    except (ValueError, OverflowError) as error:  # The parser lets a few of these through.
        raise InvalidModel(f"a value cannot be read: {error}") from error
    check_fields(config)
    return config


def parse_json(text: str) -> Message:
    config = model_config_pb2.ModelConfig()
    try:
        json_format.Parse(text, config)
    except (json_format.ParseError, RecursionError) as error:
        raise InvalidModel(f"it is not a ModelConfig in JSON: {error}") from error
    check_fields(config)
    return config


def _explained(error: text_format.ParseError, text: str) -> str:
    """The parser quotes the whole line, which may be the whole file, ahead of the cause."""
    number = error.GetLine()
    if number is None:
        return str(error)
    line = "".join(text.split("\n")[number - 1 : number])
    cause = str(error).partition(" : ")[2].removeprefix(f"'{line}': ")
    return f"line {number}, column {error.GetColumn()}: {cause}"


def as_json(message: Message) -> dict[str, Any]:
    """Convert as Triton does: with defaults and, unlike protobuf's JSON, numbers as numbers."""
    found: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.has_presence:
            if message.HasField(field.name):
                found[field.name] = _value(field, value)
        elif field.message_type and field.message_type.GetOptions().map_entry:
            inner = field.message_type.fields_by_name["value"]
            found[field.name] = {str(key): _value(inner, value[key]) for key in sorted(value)}
        elif isinstance(value, str | int | float):
            found[field.name] = _value(field, value)
        else:
            found[field.name] = [_value(field, item) for item in value]
    return found


def _value(field: Any, value: Any) -> Any:
    if field.message_type:
        return as_json(value)
    if field.enum_type:
        if value not in field.enum_type.values_by_number:
            raise InvalidModel(f"{field.name} cannot be {value}")
        return field.enum_type.values_by_number[value].name
    if isinstance(value, float) and not math.isfinite(value):
        raise InvalidModel(f"{field.name} cannot be {value}")
    return value
