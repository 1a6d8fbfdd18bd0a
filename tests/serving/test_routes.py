"""Triton's extensions over HTTP, against models that only note what they are asked."""

import gzip
import json
import zlib

import numpy as np
import pytest

from tests.serving.support import JSON_SIZE, Echo, as_json, call, in_binary, model_info, tensor
from trt_async import Expired, InvalidInput, InvalidType
from trt_async.serving import classification
from trt_async.serving.budget import Budget
from trt_async.serving.http.asgi import ProtocolApp

INFER = "/v2/models/m/infer"
X = np.array([[1, -2, 4, 3], [9, 8, 7, 6]], np.float32)
CODINGS = {"gzip": gzip, "deflate": zlib}


@pytest.fixture
def models():
    return Echo(labels={"y": ("zero", "", 'two "é"')}, version=3)


@pytest.fixture
async def app(models):
    budget = Budget()
    app = ProtocolApp(models, budget)
    async with app.lifespan():
        yield app
    assert budget.used == 0


async def test_parameters_reach_the_models_as_fields(app, models):
    parameters = {"priority": 2, "timeout": 500, "sequence_id": "s", "sequence_end": True, "own": 1}
    body = as_json(X, parameters=parameters, outputs=[{"name": "y"}], id="7")
    answer = await call(app, "/v2/models/m/versions/3/infer", body)
    (seen,) = models.calls
    assert (seen.version, seen.outputs, seen.id, seen.priority) == (3, ("y",), "7", 2)
    assert (seen.timeout_us, seen.sequence_id) == (500, "s")
    assert (seen.sequence_start, seen.sequence_end) == (False, True)
    assert (answer.json["model_version"], models.observed) == ("3", [("m", 200)])


async def test_a_request_that_expires_gets_503(app, models):
    models.failure = Expired("too late")
    answer = await call(app, INFER, as_json(X))
    assert (answer.status, answer.json) == (503, {"error": "model 'm': too late"})


@pytest.mark.parametrize(
    ("path", "body", "asked"),
    [
        ("/v2/models/stats", None, ("statistics", "", 0)),
        ("/v2/models/m/stats", None, ("statistics", "m", 0)),
        ("/v2/models/m/versions/3/stats", None, ("statistics", "m", 3)),
        ("/v2/repository/index", b"", ("index", False)),
        ("/v2/repository/index", b'{"ready": true}', ("index", True)),
        ("/v2/repository/models/new/load", b"", ("load", "new")),
        ("/v2/repository/models/m/load", b'{"parameters": {}}', ("load", "m")),
        ("/v2/repository/models/m/unload", b'{"parameters": {"a": false}}', ("unload", "m", False)),
        (
            "/v2/repository/models/m/unload",
            b'{"parameters": {"unload_dependents": true}}',
            ("unload", "m", True),
        ),
    ],
)
async def test_each_route_asks_the_models_its_own_question(app, models, path, body, asked):
    assert (await call(app, path, body)).status == 200
    assert models.calls == [asked]


@pytest.mark.parametrize("parameters", [{"file:1/model.plan": "AA=="}, {"file:1/a": "A" * 100_000}])
async def test_a_load_takes_no_file_from_the_client(app, models, parameters):
    body = json.dumps({"parameters": parameters}).encode()
    answer = await call(app, "/v2/repository/models/m/load", body)
    assert "model 'm' loads only from the repository" in answer.json["error"]
    assert (answer.status // 100, models.calls) == (4, [])


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/", None, 404),
        ("/v2/systemsharedmemory/status", None, 404),
        ("/v2/models/other/config", None, 404),
        *((f"/v2/models/m/versions/{v}", None, 404) for v in ("0", "1", "-3", "٣", "9" * 5000)),
        ("/v2/repository/models/m/unload", None, 405),
        ("/v2/models/m/config", b"", 405),
        ("/v2/repository/index", b"[", 400),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_a_wrong_route_or_method_gets_the_protocols_error(app, models, path, body, status):
    answer = await call(app, path, body)
    assert (answer.status, list(answer.json), models.calls) == (status, ["error"], [])
    assert ("allow" in answer.headers) == (status == 405)


@pytest.mark.parametrize(("text", "reason"), [("0", "no version 0"), ("new", "must be a number")])
async def test_a_wrong_version_gets_404_with_the_same_reason_as_over_grpc(app, text, reason):
    answer = await call(app, f"/v2/models/m/versions/{text}")
    assert answer.status == 404
    assert reason in answer.json["error"]


async def test_a_model_is_described(app, models):
    assert (await call(app, "/v2/models/m/versions/3/config")).json == models.info.config
    about = (await call(app, "/v2/models/m")).json
    assert about["versions"] == ["3"]
    assert about["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}]


async def test_raw_bytes_are_answered_in_binary(app):
    answer = await call(app, INFER, X[0].tobytes(), {JSON_SIZE: 0})
    assert answer.body.endswith(X[0].tobytes())
    np.testing.assert_array_equal(answer.y, X[:1], strict=True)


@pytest.mark.parametrize("binary", [False, True])
async def test_tritons_client_reads_classes_with_their_labels(app, binary):
    triton = pytest.importorskip("tritonclient.http")
    outputs = [{"name": "y", "parameters": {"classification": 2, "binary_data": binary}}]
    answer = await call(app, INFER, as_json(X, outputs=outputs))
    size = int(answer.headers[JSON_SIZE]) if binary else None
    classes = triton.InferResult.from_response_body(answer.body, header_length=size).as_numpy("y")
    assert [[each.decode() if binary else each for each in row] for row in classes] == [
        ['4.000000:2:two "é"', "3.000000:3"],
        ["9.000000:0:zero", "8.000000:1"],
    ]


@pytest.mark.parametrize(
    ("values", "count", "classes"),
    [
        (np.array([[0, 255], [7, 255]], np.uint8), 3, [b"255:1", b"255:3", b"7:2"]),
        (np.array([-128, 127], np.int8), 9, [b"127:1", b"-128:0"]),
        (np.array([np.nan, -np.inf, 0.5], np.float16), 3, [b"0.500000:2", b"-inf:1", b"nan:0"]),
        (np.array([np.nan, 1], np.float32), 1, [b"1.000000:1"]),
        (np.array([0, 2**64 - 1, 2**63], np.uint64), 1, [b"18446744073709551615:1"]),
        (np.array([1e9, 1e9 + 1], np.float64), 1, [b"1000000001.000000:1"]),
        (np.zeros(0, np.float32), 2, []),
    ],
)
def test_without_a_batch_axis_the_whole_output_is_ranked(values, count, classes):
    ranked = classification.classify(model_info({}, {}), "y", values, count)
    assert (ranked.shape, list(ranked.elements())) == ((len(classes),), classes)


def test_more_classes_than_can_be_written_quickly_are_refused():
    with pytest.raises(InvalidInput, match="Ask for fewer"):
        classification.classify(model_info({}, {}), "y", np.zeros(1 << 20), 2**63)


@pytest.mark.parametrize("rows", [1, 200_000])
@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.both_loops
async def test_bodies_are_compressed_both_ways(app, coding, rows):
    x = np.random.default_rng(0).integers(0, 99, (rows, 4)).astype(np.float32)
    body, size = in_binary(x.tobytes(), x.shape, parameters={"binary_data_output": True})
    headers = {JSON_SIZE: size, "content-encoding": coding, "accept-encoding": coding}
    answer = await call(app, INFER, CODINGS[coding].compress(body, 1), headers)
    assert answer.headers["content-encoding"] == coding
    assert int(answer.headers["content-length"]) == len(answer.body)
    plain = answer._replace(body=CODINGS[coding].decompress(answer.body))
    np.testing.assert_array_equal(plain.y, x)


@pytest.mark.parametrize(
    ("accepted", "rows", "binary", "coding"),
    [
        ("gzip;q=0.5, deflate", 1, True, "deflate"),
        ("gzip;q=0", 1, False, None),
        ("identity", 2000, False, None),
        ("gzip, deflate, br", 1, False, None),
        ("gzip, deflate, br", 2000, True, None),
        ("gzip, deflate, br", 2000, False, "gzip"),
    ],
)
async def test_a_librarys_usual_offer_is_taken_up_only_for_long_text(
    app, accepted, rows, binary, coding
):
    body = as_json(np.zeros((rows, 4)), parameters={"binary_data_output": binary})
    answer = await call(app, INFER, body, {"accept-encoding": accepted})
    assert (answer.status, answer.headers.get("content-encoding")) == (200, coding)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda body: b"", "cut short"),
        (lambda body: body[:-1], "cut short"),
        (lambda body: body[:-5] + b"?" + body[-4:], "incorrect data check"),
        (lambda body: body + body, "goes on after"),
    ],
)
async def test_a_damaged_stream_is_refused(app, damage, cause):
    body = damage(gzip.compress(json.dumps({"inputs": [tensor([1, 2, 3, 4])]}).encode()))
    answer = await call(app, INFER, body, {"content-encoding": "gzip"})
    assert answer.status == 400
    assert cause in answer.json["error"]


@pytest.mark.parametrize(
    "limit", [{"max_body": 0}, {"read_timeout": float("nan")}, {"write_timeout": "1"}]
)
def test_a_wrong_limit_is_refused_by_name(models, limit):
    with pytest.raises((InvalidInput, InvalidType), match=next(iter(limit))):
        ProtocolApp(models, Budget(), **limit)


async def test_a_step_that_asks_for_too_many_classes_never_runs(app, models, monkeypatch):
    monkeypatch.setattr(classification, "MAX_CLASSES", 2)
    outputs = [{"name": "y", "parameters": {"classification": 3}}]
    answer = await call(app, INFER, as_json(X[:1], parameters={"sequence_id": 1}, outputs=outputs))
    assert (answer.status, models.calls) == (400, [])
