"""Whatever the message, only our own errors come out, and what is accepted is read rightly."""

import math
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import anyio
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from tritonclient.grpc.service_pb2 import InferTensorContents, ModelInferRequest

from tests.serving.grpc.support import MIB, Echoes, of_size, request
from tests.serving.support import DTYPES, NUMBERS
from trt_async import InvalidInput, InvalidType
from trt_async.serving.grpc import messages
from trt_async.serving.interface import NotFound, TooLarge


def request_in(message, decoder):
    with ThreadPoolExecutor() as thread:  # This one has the package's loop.
        arguments = (message, messages.Heading(), lambda size, model: None)
        return thread.submit(anyio.run, decoder.decode, *arguments).result()


def decode(message):
    """The input, or None if the message is refused."""
    message = message if isinstance(message, bytes) else message.SerializeToString()
    models = Echoes()
    tracemalloc.start()
    try:
        decoded = request_in(message, messages.Decoder(models))
        return decoded.inference.inputs.get("x")
    except (InvalidInput, InvalidType, NotFound, TooLarge):
        return None
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 4 * MIB + 6 * len(message)


def message_of(datatype, shape, raw=(), **contents):
    x = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents}
    return ModelInferRequest(model_name=datatype, inputs=[x], raw_input_contents=raw)


datatypes = st.sampled_from(list(NUMBERS))
shapes = array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)
slips = st.sampled_from([0, 0, 0, -1, 1])
FIELDS = {
    "bool_contents": (["BOOL"], st.booleans()),
    "int_contents": (["INT8", "INT16", "INT32"], st.integers(-130, 130) | st.just(-(2**31))),
    "int64_contents": (["INT64"], st.integers(-(2**63), 2**63 - 1)),
    "uint_contents": (["UINT8", "UINT16", "UINT32"], st.integers(0, 260) | st.just(2**32 - 1)),
    "uint64_contents": (["UINT64"], st.integers(0, 2**64 - 1)),
    "fp32_contents": (["FP32"], st.floats(width=32)),
    "fp64_contents": (["FP64"], st.floats()),
    "bytes_contents": (["BYTES"], st.binary(max_size=40)),
}


@settings(max_examples=200)
@given(st.binary())
def test_random_bytes_are_refused(message):
    assert decode(message) is None


@settings(max_examples=600)
@given(shapes, st.booleans(), st.data())
def test_a_damaged_message_is_refused_or_read_as_protobuf_reads_it(shape, raw, data):
    x = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    whole = request(x, id="a") if raw else message_of("FP32", shape, fp32_contents=x.ravel())
    whole.parameters["priority"].uint64_param = 1
    whole.outputs.add(name="y").parameters["classification"].int64_param = 1
    message = bytearray(whole.SerializeToString())
    damages = data.draw(st.integers(0, 3))
    for _ in range(damages):
        at = data.draw(st.integers(0, len(message)))
        message[at : at + data.draw(st.integers(0, 1))] = data.draw(st.binary(max_size=2))
    decoded = decode(bytes(message))
    assert damages or decoded is not None
    if decoded is not None:
        expected = ModelInferRequest.FromString(bytes(message))
        (tensor,) = expected.inputs
        values = np.array(tensor.contents.fp32_contents, np.float32)
        if expected.raw_input_contents:
            values = np.frombuffer(*expected.raw_input_contents, np.float32)
        np.testing.assert_array_equal(decoded, values.reshape(tuple(tensor.shape)), strict=True)


@settings(max_examples=300)
@given(datatypes, shapes, slips, st.sampled_from([1, 1, 1, 2]), st.data())
def test_raw_contents_are_accepted_just_when_every_size_agrees(datatype, shape, slip, count, data):
    size = math.prod(shape) * DTYPES[datatype].itemsize
    length = max(size + slip, 0)
    blob = data.draw(st.binary(min_size=length, max_size=length))
    decoded = decode(message_of(datatype, shape, [blob] * count))
    if (length, count) == (size, 1) and (datatype != "BOOL" or set(blob) <= {0, 1}):
        assert (decoded.shape, decoded.tobytes()) == (shape, blob)
    else:
        assert decoded is None


@settings(max_examples=400)
@given(
    st.sampled_from(list(FIELDS)),
    st.integers(1, 9),
    slips,
    st.sampled_from([16, 1 << 13]),
    st.data(),
)
def test_typed_contents_are_accepted_just_when_they_fit(field, count, slip, piece, data):
    takers, elements = FIELDS[field]
    datatype = data.draw(st.sampled_from([*takers * 8, *DTYPES]))
    values = data.draw(st.lists(elements, min_size=count + slip, max_size=count + slip))
    with mock.patch("trt_async.serving.grpc.contents.PIECE", piece):
        decoded = decode(message_of(datatype, [count], **{field: values}))
    dtype, fits = DTYPES[datatype], datatype in takers and not slip
    if fits and dtype.kind in "iu":
        fits = np.iinfo(dtype).min <= min(values) <= max(values) <= np.iinfo(dtype).max
    if fits and datatype == "BYTES":
        assert list(decoded.elements()) == values
    elif fits:
        np.testing.assert_array_equal(decoded, np.array(values, dtype), strict=True)
    else:
        assert decoded is None


def test_the_limit_has_room_for_the_longest_spelling_of_the_largest_request():
    count = Echoes().find("INT8").max_input_bytes
    contents = InferTensorContents(int_contents=[-1] * count)
    message = message_of("INT8", [count])
    message.inputs[0].contents.CopyFrom(contents)
    assert message.ByteSize() <= messages.size_limit(Echoes().find("INT8"))


def test_raw_contents_are_not_copied():
    message = of_size(MIB).SerializeToString()
    assert np.shares_memory(decode(message), np.frombuffer(message, np.uint8))


def test_a_remembered_envelope_is_checked_against_its_contents_and_its_present_model():
    models = Echoes()
    infos = [models.find("FP32")]
    models.find = lambda name, version: infos[-1]
    decoder = messages.Decoder(models)

    def decoded(message):
        return request_in(message.SerializeToString(), decoder).inference

    for number in range(3):
        got = decoded(request(x := np.full((1, 4), number, np.float32), id=str(number)))
        assert (got.id, got.inputs["x"].tolist()) == (str(number), x.tolist())
    short = request()
    short.raw_input_contents[0] = bytes(3)
    with pytest.raises(InvalidInput, match="it has 3 bytes"):
        decoded(short)
    infos.append(Echoes().find("INT8"))
    with pytest.raises(InvalidType, match="expected 'INT8'"):
        decoded(request())


COSTLY = {
    "many inputs": lambda: request().SerializeToString() + b"\x2a\x00" * MIB,
    "many raw contents": lambda: request().SerializeToString() + b"\x3a\x00" * MIB,
    "deep groups": lambda: b"\x7b" * MIB,
    "one endless number": lambda: b"\xff" * 8 * MIB,
    "a vast field": lambda: b"\x3a" + b"\xff" * 9 + b"\x01",
    "a long id": lambda: request(id="a" * MIB),
    "many axes": lambda: message_of("FP32", [1] * MIB, fp32_contents=[1]),
    "more values than the model takes": lambda: message_of("FP32", [MIB], fp32_contents=[0] * MIB),
    "a vast shape": lambda: message_of("FP32", [2**31 - 1] * 8, fp32_contents=[1]),
    "a vast empty shape": lambda: message_of("FP32", [2**31 - 1] * 7 + [0]),
    "an open axis": lambda: message_of("FP32", [-1, -1], fp32_contents=[1]),
    "many empty strings": lambda: message_of("BYTES", [1], bytes_contents=[b""] * 200_000),
    "a vast shape of strings": lambda: message_of("BYTES", [2**31 - 1] * 8, [bytes(8)]),
    "a vast empty shape of strings": lambda: message_of("BYTES", [2**31 - 1] * 7 + [0], [b""]),
    "both kinds of contents": lambda: message_of("FP32", [1], [bytes(4)], fp32_contents=[1]),
}


@pytest.mark.parametrize("kind", COSTLY)
def test_a_message_made_to_be_costly_is_refused_within_the_cap(kind):
    assert decode(COSTLY[kind]()) is None
