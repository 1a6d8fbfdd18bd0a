import json
import tracemalloc

import anyio
import numpy as np
import pytest

from tests.serving.support import decode, in_binary, tensor
from trt_async import InvalidInput, InvalidType
from trt_async.serving import protocol
from trt_async.serving.http import json_data, messages


def with_data(text, shape, datatype="FP32"):
    return json.dumps({"inputs": [tensor("@", shape, datatype)]}).replace('"@"', text).encode()


@pytest.mark.parametrize(
    ("text", "shape", "values"),
    [
        ("[1,2,3,4]", [2, 2], [[1, 2], [3, 4]]),
        (" [ [1 ,2] ,\n[3,4e0 ] ] ", [2, 2], [[1, 2], [3, 4]]),
        *(
            (text, [2, 2], [[1, 2], [3, 4]])
            for text in ("[[1,2,3],[4]]", "[[1,2,3,4]]", "[[[1],[2]],[[3],[4]]]", "[1,[2,[3]],4]")
        ),
        ("[5]", [], 5),
        ("[]", [0, 3], np.zeros((0, 3))),
        ("[[],[]]", [2, 0, 5], np.zeros((2, 0, 5))),
        ("[NaN,Infinity,-Infinity]", [3], [np.nan, np.inf, -np.inf]),
    ],
)
async def test_data_is_flat_or_nested_in_any_way(text, shape, values):
    x = (await decode(with_data(text, shape))).inputs["x"]
    np.testing.assert_array_equal(x, np.array(values, np.float32), strict=True)


@pytest.mark.parametrize(
    "text",
    [
        *("[1,2,3]", "[1,2,3,4,5]", "[1,2],[3,4]", "[[1,2],[3,4]", "[[1,2]],[[3,4]]"),
        *("[1,2,3,]", "[1,2,3 4,]", "[1[,2],[3,4]]", "[[1,]2,[3,4]]", "[1,2,3,4]]", "[1,2,3,4"),
        *('[1,2,3,"4"]', "[1,2,3,null]", "[1,2,3,{}]", "[1,2,3,true]", "[1,2,3,-NaN]", "4"),
    ],
)
async def test_data_that_is_not_four_numbers_in_a_square_is_refused(text):
    with pytest.raises(InvalidInput):
        await decode(with_data(text, [2, 2]))


@pytest.mark.parametrize(
    ("datatype", "value"),
    [
        *(("BOOL", "1"), ("UINT8", "256"), ("UINT8", "-1"), ("INT8", "128"), ("INT8", "true")),
        *(("INT32", "2147483648"), ("INT32", "1.5"), ("INT64", str(2**63)), ("INT64", "NaN")),
        *(("FP16", "65520"), ("BF16", "1e39"), ("FP32", "-1e39"), ("FP32", "1e999")),
        *(("INT16", "32768"), ("UINT16", "65536"), ("UINT32", "-1"), ("FP64", "1e999")),
        *(("UINT64", "-1"), ("UINT64", str(2**64)), ("UINT64", "1.0")),
        pytest.param("FP32", "9" * 400, id="a-long-float"),
        pytest.param("INT64", "9" * 9000, id="a-long-integer"),
    ],
)
async def test_a_value_that_does_not_fit_its_type_is_refused(datatype, value):
    with pytest.raises(InvalidInput, match=r"input 'x': (a value does not fit|.*not valid JSON)"):
        await decode(with_data(f"[{value}]", [1], datatype), datatype=datatype)


GOOD = tensor([1, 2, 3, 4])


def top(count):
    return {"name": "y", "parameters": {"classification": count}}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not an inference request"),
        (b'{"inputs": [], "id": "\xff"}', "not an inference request"),
        (b'{"inputs": [{"data": [1, 2, 3] x}]}', r"JSON is malformed: [^0-9]*$"),
        ({"inputs": [{**GOOD, "data": [1, 2, 3, None]}]}, "Expected `float`, got `null`"),
        ({"inputs": [{**GOOD, "data": ["a"]}]}, "does not fit float32: it is a string"),
        *(
            ({"inputs": [GOOD], "parameters": {name: value}}, f"the parameter '{name}'")
            for name, value in [
                *(("priority", -1), ("priority", True), ("timeout", "1"), ("timeout", 1.5)),
                *(("sequence_id", 2**64), ("sequence_id", "s" * 129), ("sequence_end", 1)),
            ]
        ),
        ({"inputs": [GOOD, GOOD]}, "given twice"),
        ({"inputs": [{**GOOD, "name": "w"}]}, r"unknown input 'w', expected \['x'\]"),
        ({"inputs": [{**GOOD, "datatype": "FP64"}]}, "'FP64', expected 'FP32'"),
        ({"inputs": [{**GOOD, "shape": [-1, 4]}]}, "shape"),
        ({"inputs": [{**GOOD, "shape": [1] * 8 + [4]}]}, "length <= 8"),
        ({"inputs": [tensor([], [0] + [2**31 - 1] * 7)]}, "input 'x'"),
        ({"inputs": [{**GOOD, "data": None}]}, 'needs "data"'),
        ({"inputs": [{**GOOD, "parameters": {"binary_data_size": 16}}]}, "not both"),
        ({"inputs": [{**GOOD, "parameters": {"shared_memory_region": "r"}}]}, "not supported"),
        ({"inputs": [GOOD], "outputs": [{"name": "w"}]}, "unknown output 'w'"),
        ({"inputs": [GOOD], "outputs": [{"name": "y"}, top(1)]}, "twice"),
        ({"inputs": [GOOD], "outputs": [top(-1)]}, "'classification' must be an unsigned"),
        ({"inputs": [GOOD], "parameters": {"binary_data_output": "no"}}, "must be bool"),
        ({"inputs": [GOOD], "id": "i" * protocol.MAX_ENVELOPE}, "not counting its data"),
    ],
)
async def test_a_bad_request_is_refused_with_its_cause(body, cause):
    with pytest.raises((InvalidInput, InvalidType), match=cause):
        await decode(body)


async def test_binary_data_must_fill_its_shape_and_the_body_exactly():
    whole, size = in_binary(bytes(16))
    for arguments, cause in [
        (in_binary(bytes(12)), "its shape takes 16 bytes"),
        (in_binary(bytes(12), size=16), "12 left"),
        (in_binary(bytes(20), size=16), "4 bytes that no input claims"),
        ((whole, len(whole) + 1), "Inference-Header-Content-Length"),
        ((whole, size - 1), "not an inference request"),
        ((*in_binary(b"\0\1\2\0", datatype="BOOL"), "BOOL"), "0 or 1"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            await decode(*arguments)


async def test_a_binary_input_is_not_copied():
    body, size = in_binary(bytes(16))
    assert np.shares_memory((await decode(body, size)).inputs["x"], np.frombuffer(body, np.uint8))


async def test_text_that_looks_like_data_stays_text():
    text = '"data": [1, 2]}'
    assert (await decode({"id": text, "inputs": [GOOD]})).id == text


async def test_an_outputs_own_parameter_overrides_the_requests():
    outputs = [{"name": "z", "parameters": {"binary_data": False}}, {"name": "y"}]
    request = {"inputs": [], "outputs": outputs, "parameters": {"binary_data_output": True}}
    forms = (await decode(request)).outputs
    assert [(name, form.binary) for name, form in forms.items()] == [("z", False), ("y", True)]


@pytest.mark.parametrize("data", [[9, 9, 9, 9], ["a", "b"], [{"data": [9]}], {"a": [[]]}])
async def test_an_unknown_field_is_ignored_even_if_it_is_called_data(data):
    x = {"other": {"data": data}, **GOOD, "parameters": {"data": data}}
    call = await decode({"data": data, "inputs": [x], "outputs": [{"name": "y", "data": data}] * 2})
    assert (call.inputs["x"].tolist(), list(call.outputs)) == ([[1, 2, 3, 4]], ["y"])


async def test_requests_with_the_same_json_have_their_own_values_and_their_own_models_checks():
    for value in (1, 2):
        x = np.full((1, 4), value, np.float32)
        for body in (in_binary(x.tobytes()), (with_data(str(x.tolist()), x.shape), None)):
            np.testing.assert_array_equal((await decode(*body)).inputs["x"], x)
    with pytest.raises(InvalidType, match="expected 'INT32'"):
        await decode(*body, "INT32")


async def test_only_so_many_envelopes_are_remembered():
    for rows in range(2 * messages._MOST_REMEMBERED):
        await decode(*in_binary(b"", (rows, 0)))
    assert 0 < len(messages._envelopes) <= messages._MOST_REMEMBERED


@pytest.mark.parametrize(
    ("shape", "max_batch_size", "outcome"),
    [
        ((2, 3), 0, (2, 3)),
        ((2, -1), 0, (2, 3)),
        ((-1, 6), 8, (1, 6)),
        ((-1, 3), 8, (2, 3)),
        ((-1, -1, 2), 8, (1, 3, 2)),
        ((-1, -1), 0, "cannot give each -1"),
        ((-1, 4), 0, r"24 bytes are not FP32 \[-1, 4\]"),
        ((3,), 0, "24 bytes are not"),
    ],
)
async def test_a_raw_body_gets_its_shape_from_its_size(shape, max_batch_size, outcome):
    x = np.arange(6, dtype=np.float32)
    reading = decode(x.tobytes(), 0, "FP32", shape, max_batch_size)
    if isinstance(outcome, str):
        with pytest.raises(InvalidInput, match=outcome):
            await reading
    else:
        np.testing.assert_array_equal((await reading).inputs["x"], x.reshape(outcome), strict=True)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.both_loops
async def test_a_large_tensor_takes_many_turns_of_the_loop_and_little_memory(nested):
    x = np.random.default_rng(0).random((300, 500), np.float32)
    body = with_data(json.dumps((x if nested else x.ravel()).tolist()), x.shape)
    turns = 0

    async def count():
        nonlocal turns
        while True:
            turns += 1
            await anyio.lowlevel.checkpoint()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(count)
        tracemalloc.start()
        call = await decode(body)
        peak, reading = tracemalloc.get_traced_memory()[1], turns
        tracemalloc.stop()
        text = b"".join(await json_data.write(x))
        tasks.cancel_scope.cancel()
    np.testing.assert_array_equal(call.inputs["x"], x)
    assert json.loads(b"[%b]" % text) == x.ravel().tolist()
    assert min(reading, turns - reading) > 20
    assert peak < len(body)
