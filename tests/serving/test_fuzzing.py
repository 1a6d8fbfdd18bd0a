"""Whatever the body, only our own errors come out, and what is accepted is read rightly."""

import json
import time
import tracemalloc
from unittest import mock

import anyio
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from tests.serving import support
from tests.serving.support import NUMBERS, in_binary, tensor
from trt_async import InvalidInput, InvalidType
from trt_async.serving.http import json_data, json_strings
from trt_async.serving.strings import Strings

MIB = 1 << 20


def decode(body, json_size=None, datatype="FP32"):
    """The input, or None if the body is refused. The caps are far above what any body needs."""

    async def bounded():
        started = time.process_time()
        tracemalloc.start()
        try:
            return (await support.decode(body, json_size, datatype)).inputs.get("x")
        except (InvalidInput, InvalidType):
            return None
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < 4 * MIB + 6 * len(body)
            assert time.process_time() - started < 10

    return anyio.run(bounded)


def flattened(data):
    return [value for each in data for value in flattened(each)] if type(data) is list else [data]


datatypes = st.sampled_from(list(NUMBERS))
shapes = array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
anything = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6
)
tokens = st.sampled_from([*(b"%c" % c for c in b'[]{},:" \\-e.01\xff'), b"", b"NaN", b'"data":['])


@settings(max_examples=200)
@given(st.binary(), st.none() | st.integers(0, 50))
def test_random_bytes_are_refused(body, json_size):
    assert decode(body, json_size) is None


@settings(max_examples=300)
@given(datatypes, st.data())
def test_any_value_in_any_field_is_refused_or_gives_the_declared_tensor(datatype, data):
    x = tensor(NUMBERS[datatype].tolist(), [3], datatype)
    request = {"inputs": [x]}
    places = [(x, key) for key in (*x, "parameters")]
    places += [(request, key) for key in ("inputs", "outputs", "id", "parameters")]
    owner, key = data.draw(st.sampled_from(places))
    sizes = st.fixed_dictionaries({"binary_data_size": scalars})
    owner[key] = data.draw(anything | sizes | st.lists(st.integers(-1, 2**64)))
    decoded = decode(json.dumps(request).encode(), datatype=datatype)
    assert decoded is None or list(decoded.shape) == x["shape"]


@settings(max_examples=600)
@given(shapes, st.booleans(), st.sampled_from([24, json_data.PIECE]), st.data())
def test_damaged_json_is_refused_or_read_as_the_standard_library_reads_it(
    shape, nested, piece, data
):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    values = (x if nested and shape else x.ravel()).tolist()
    whole = json.dumps({"inputs": [tensor(values, shape)]}).encode()
    body, first = bytearray(whole), data.draw(st.sampled_from([whole.index(b'"data"'), 0]))
    for _ in range(data.draw(st.integers(0, 3))):
        at = data.draw(st.integers(first, len(body)))
        body[at : at + data.draw(st.integers(0, 1))] = data.draw(tokens)
    with mock.patch.object(json_data, "PIECE", piece):
        decoded = decode(bytes(body))
    if body == whole and x.size:
        assert decoded is not None
    if decoded is not None:
        (expected,) = json.loads(body.decode("latin-1"))["inputs"]
        values = np.array(flattened(expected["data"]), np.float32).reshape(expected["shape"])
        np.testing.assert_array_equal(decoded, values, strict=True)


@settings(max_examples=300)
@given(datatypes, shapes, st.tuples(*[st.sampled_from([0, 0, 0, -1, 1])] * 3), st.data())
def test_binary_data_is_accepted_just_when_every_size_agrees(datatype, shape, slips, data):
    size = int(np.prod(shape)) * NUMBERS[datatype].itemsize
    length = max(size + slips[0], 0)
    blob = data.draw(st.binary(min_size=length, max_size=length))
    body, json_size = in_binary(blob, shape, datatype, size + slips[1])
    decoded = decode(body, json_size + slips[2], datatype)
    if (length, *slips[1:]) == (size, 0, 0) and (datatype != "BOOL" or set(blob) <= {0, 1}):
        assert (decoded.shape, decoded.tobytes()) == (shape, blob)
    elif not (slips[2] == 1 and blob[:1].isspace()):  # Which JSON may end with.
        assert decoded is None


tricky = st.sampled_from([*'"\\[]{},: \0\né😀', '"data":[', "\\u", "a" * 30])
texts = st.lists(tricky | st.characters(codec="utf-8"), max_size=6).map("".join)
pieces = st.sampled_from([16, json_strings.PIECE])


@settings(max_examples=600)
@given(shapes, st.booleans(), st.booleans(), st.sampled_from([None, 1]), pieces, st.data())
def test_damaged_strings_are_refused_or_read_as_the_standard_library_reads_them(
    shape, nested, escaped, indent, piece, data
):
    count = int(np.prod(shape := shape[:2]))
    x = np.array(data.draw(st.lists(texts, min_size=count, max_size=count)), object)
    values = (x.reshape(shape) if nested and shape else x).tolist()
    request = {"inputs": [{"data": 0, **tensor(values, shape, "BYTES")}], "id": data.draw(texts)}
    whole = json.dumps(request, ensure_ascii=escaped, indent=indent).encode()
    body = bytearray(whole)
    for _ in range(data.draw(st.integers(0, 2))):
        at = data.draw(st.integers(0, whole.rindex(b'"name"')))
        body[at : at + data.draw(st.integers(0, 1))] = data.draw(tokens)
    with mock.patch.object(json_strings, "PIECE", piece):
        decoded = decode(bytes(body), datatype="BYTES")
    assert decoded is not None or body != whole
    if decoded is not None:
        (expected,) = json.loads(body.decode("utf-8", "surrogateescape"))["inputs"]
        assert decoded.shape == shape
        assert [each.decode() for each in decoded.elements()] == flattened(expected["data"])


@settings(max_examples=200)
@given(st.lists(texts), pieces)
def test_strings_are_written_as_json_and_counted(values, piece):
    strings, sizes = Strings.of(map(str.encode, values), (len(values),)), []
    with mock.patch.object(json_strings, "PIECE", piece):
        text = b"".join(anyio.run(json_strings.write, strings, sizes.append))
    assert (json.loads(b"[%b]" % text), sum(sizes)) == (values, len(text))


@settings(max_examples=300)
@given(st.lists(st.binary(max_size=5), max_size=4), st.sampled_from([0, 0, -1, 1]), st.data())
def test_binary_strings_are_accepted_just_when_they_fill_their_shape_and_size(values, slip, data):
    whole = b"".join(len(each).to_bytes(4, "little") + each for each in values)
    blob = data.draw(st.sampled_from([whole, whole, whole[:-1], whole + b"\0"]))
    decoded = decode(*in_binary(blob, [len(values) + slip], "BYTES"), "BYTES")
    if blob == whole and not slip:
        assert list(decoded.elements()) == values
    else:
        assert decoded is None


def around(text, shape=(1,)):
    return json.dumps({"inputs": [tensor("@", shape)]}).encode().replace(b'"@"', text)


COSTLY = {
    "deep data": lambda: around(b"[" * 4 * MIB + b"]" * 4 * MIB),
    "deep parameters": lambda: b'{"parameters":' + b'{"a":' * 10_000,
    "a deep unknown field": lambda: b'{"a":' + b"[" * 60_000,
    "many inputs": lambda: b'{"inputs":[' + b'{"data":[]},' * MIB,
    "many keys": lambda: b'"data"   ' * MIB,
    "many axes": lambda: around(b"[1]", [1] * 20_000),
    "more values than the shape": lambda: around(b"[" + b"0," * 4 * MIB + b"0]"),
    "a vast shape": lambda: around(b"[1]", [2**31 - 1] * 8),
    "a vast empty shape": lambda: around(b"[[]]", [2**31 - 1, 2**31 - 1, 0]),
    "one endless number": lambda: around(b"[" + b"1" * 8 * MIB + b"]"),
    "an endless string": lambda: around(b'["' + b"\\n" * MIB),
    "deep strings": lambda: around(b"[" * MIB + b'""' + b"]" * MIB),
    "nothing but commas": lambda: around(b"[" + b"," * 8 * MIB + b"]", [4 * MIB]),
}


@pytest.mark.parametrize("kind", COSTLY)
def test_a_body_made_to_be_costly_is_refused_within_the_caps(kind):
    assert decode(COSTLY[kind]()) is None
