"""Whatever a ``config.pbtxt`` holds, only our own errors come out, and they are short and plain."""

import json
import re
import tracemalloc

import pytest
from google.protobuf import json_format
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tests.serving.repository.support import PLAIN, parameters, write
from tests.serving.repository.test_config import SEQUENCE, accelerator, warmup
from trt_async import InvalidModel
from trt_async.serving.repository.config import MAX_CONFIG

QUEUES = """dynamic_batching { priority_levels: 2 default_priority_level: 1
    priority_queue_policy { key: 1 value { timeout_action: DELAY } } }"""
OURS = {
    "axes": "rows:1,8",
    "maxShapes": "x:8x4",
    "lanes": "2",
    "max-batch": "8",
    "state": "x:y",
    "lengths": '{"axis": 1, "sizes": [4], "fill": {"x": 0}}',
}
SOUND = [
    PLAIN + SEQUENCE + "version_policy { latest { num_versions: 1 } }",
    PLAIN + QUEUES + warmup("random_data: true") + accelerator("precision_mode", "FP16"),
    parameters({"axes": "rows:1,8", "lanes": "2"}),
]
TOKENS = [
    *"{}[]<>:,;#\"'\\-\n\0\x1b é",
    *["", "0", "-1", "99", "1e999", "nan", "0x", "08", "9" * 30, "true", "TYPE_BF16", "TYPE_BOOL"],
    *['""', r'"\xff"', r'"\777"', r'"\ud800"', r'"\U99999999"', r'"\x1b[2J"', "[a.b]", "[a/b]"],
]


@pytest.fixture(scope="module")
def decode(tmp_path_factory):
    repository = write(tmp_path_factory.mktemp("fuzzing"), files={"initial_state/h": bytes(16)})

    def decode(text):
        """The model, or None if it is refused."""
        data = text if isinstance(text, bytes) else text.encode()
        (repository.path / "m/config.pbtxt").write_bytes(data)
        try:
            (spec,) = repository.read("m")
        except InvalidModel as error:
            message = str(error)
        else:
            json_format.Parse(json.dumps(spec.config, allow_nan=False), ModelConfig())
            return spec
        assert message.startswith("model 'm', in ")
        assert message.isprintable()
        assert len(message) < 2000
        return None

    return decode


@settings(max_examples=100)
@given(st.binary())
def test_random_bytes_are_refused_or_say_nothing(decode, data):
    spec = decode(data)
    assert spec is None or spec == decode("")


@pytest.mark.filterwarnings("ignore:invalid.* escape sequence")
@settings(max_examples=600)
@given(st.sampled_from(SOUND), st.data())
def test_a_damaged_configuration_is_refused_or_can_be_reported(decode, text, data):
    words = re.findall(r"[\w-]+|\"[^\"]*\"|'[^']*'|\S", text)
    values = [at + 1 for at, word in enumerate(words) if word in ":[,"]
    damage = data.draw(st.integers(0, 3))
    for _ in range(damage):
        at = data.draw(st.sampled_from(values) | st.integers(0, len(words) - 1))
        words[at] = data.draw(st.sampled_from(TOKENS) | st.sampled_from(words))
    assert decode(" ".join(words)) or damage


@settings(max_examples=300)
@given(st.sampled_from(list(OURS)), st.booleans(), st.data())
def test_a_damaged_parameter_is_refused_or_kept_as_written(decode, key, declared, data):
    text = OURS[key]
    at = data.draw(st.integers(0, len(text)))
    text = text[:at] + data.draw(st.sampled_from(TOKENS)) + text[at + 1 :]
    spec = decode(PLAIN * declared + parameters({key: text}))
    assert spec is None or spec.config["parameters"][key]["string_value"] == text


COSTLY = {
    "too long": "#" * (MAX_CONFIG + 1),
    "deep messages": "optimization { " * 50_000,
    "deep lists": "input: " + "[" * 500_000,
    "a deep unknown field": "a { " * 200_000,
    "one endless number": "max_batch_size: " + "1" * 1_000_000,
    "one endless name": "a" * 1_000_000,
    "an endless name of a tensor": f'input {{ name: "{"a" * 100_000}" dims: -2 }}',
    "many axes": PLAIN.replace("dims: 4", "dims: [" + "1," * 5_000 + "4]"),
    "a vast sample": PLAIN + warmup("zero_data: true", 8, "2147483647, 2147483647"),
    "a vast empty sample": PLAIN + warmup("zero_data: true", 8, "2147483647, " * 7 + "0"),
    "deep JSON": parameters({"lengths": '{"fill": {"x": ' + "[" * 50_000}),
}


@pytest.mark.parametrize("kind", COSTLY)
def test_a_configuration_made_to_be_costly_is_refused_within_a_cap(decode, kind):
    tracemalloc.start()
    try:
        assert decode(COSTLY[kind]) is None
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
