import contextlib
import importlib.metadata
import itertools
import json
import re

import anyio
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.middleware.trustedhost import TrustedHostMiddleware

import trt_async
from tests import models
from tests.serving.models.support import SUM
from tests.serving.support import JSON_SIZE, as_json, call, in_binary, logged, tensor
from tests.support import gather, until
from trt_async.events import Dropped, Inferred
from trt_async.serving import InferenceApp
from trt_async.serving.http.routes import ROUTES
from trt_async.serving.protocol import server_version

INFER = "/v2/models/double/infer"
X = models.rows(1)


@pytest.fixture
def make(double, log):
    def make(backend="dry-run", max_body=10_000, **options):
        async def load(harness):
            return {"double": await harness.load(double, models.ROWS, **options)}

        return InferenceApp(load, log=log, backend=backend, max_body=max_body)

    return make


@pytest.fixture
async def app(make):
    app = make(lanes=1, max_queue=1)
    async with app.lifespan():
        yield app


@contextlib.asynccontextmanager
async def stuck(app):
    """One request holds the only lane until the block ends, and then gets its answer."""
    device, engine = app.harness._device.backend.memory, app.engines["double"]
    device.running.clear()

    async def hold():
        assert ((await call(app, INFER, as_json(X))).y == 2 * X).all()

    async with anyio.create_task_group() as tasks:
        try:
            tasks.start_soon(hold)
            await until(lambda: engine.statistics().running)
            yield tasks, engine
        finally:
            device.running.set()


async def metrics(app):
    page = (await call(app, "/metrics")).body.decode()
    samples = (s for family in text_string_to_metric_families(page) for s in family.samples)
    return {(s.name.removeprefix("trt_async_"), *s.labels.values()): s.value for s in samples}


@pytest.mark.both_loops
async def test_concurrent_clients_share_batches_and_get_their_own_answers(make, backend, log):
    app, xs = make(backend, max_batch=16), [models.rows(1 + i % 3, i) for i in range(60)]

    def ask(index, x):
        if index % 2:
            return call(app, INFER, as_json(x))
        body, size = in_binary(x.tobytes(), x.shape, parameters={"binary_data_output": True})
        return call(app, INFER, [body[:9], body[9:]], {JSON_SIZE: size})

    async with app.lifespan():
        answers = await gather(*itertools.starmap(ask, enumerate(xs)))
        assert app.engines["double"].statistics().executions < len(xs)
    for x, answer in zip(xs, answers, strict=True):
        np.testing.assert_array_equal(answer.y, 2 * x)
    assert trt_async.check(log).verdict == "passed"


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "cause"),
    [
        (INFER, b"{", {}, 400, "not an inference request"),
        (INFER, b'{"inputs": []}', {}, 400, "['x']"),
        (INFER, as_json(np.zeros((1, 5))), {}, 400, "expected (1, 4) to (16, 4)"),
        (INFER, as_json(X).replace(b"FP32", b"INT32"), {}, 400, "expected 'FP32'"),
        (INFER, as_json(X).replace(b'"x"', b'"%b"' % (b"x" * 5000)), {}, 400, "expected ['x']"),
        (INFER, as_json(X), {JSON_SIZE: "-1"}, 400, "a number of bytes"),
        (INFER, as_json(X), {"content-encoding": "br"}, 415, "compressed"),
        (INFER, None, {}, 405, "Method Not Allowed"),
        ("/v2/models/triple/infer", as_json(X), {}, 404, "expected one of ['double']"),
        ("/v2/models/double/versions/2/infer", as_json(X), {}, 404, "version 1"),
        ("/v2/logging", b"", {}, 404, "Not Found"),
    ],
    ids=itertools.count(),
)
async def test_a_bad_request_gets_the_protocols_error_and_the_next_succeeds(
    app, path, body, headers, status, cause
):
    answer = await call(app, path, body, headers)
    assert (answer.status, list(answer.json)) == (status, ["error"])
    assert cause in answer.json["error"]
    assert len(answer.body) < 1100
    np.testing.assert_array_equal((await call(app, INFER, as_json(X))).y, 2 * X)


async def test_a_body_past_the_limit_is_not_read(app):
    chunks = iter([b" " * 1000] * 100)
    assert (await call(app, INFER, chunks, {"content-length": 10_001})).status == 413
    assert chunks.__length_hint__() == 100
    assert (await call(app, INFER, chunks)).status == 413
    assert chunks.__length_hint__() == 89
    assert (await call(app, INFER, as_json(X).ljust(10_000))).status == 200


@pytest.mark.both_loops
async def test_tensors_of_many_megabytes_go_in_and_come_out(double):
    x = models.rows(600_000)

    async def load(harness):
        return {"double": await harness.load(double, {"x": (x.shape,) * 3})}

    app = InferenceApp(load, backend="dry-run")
    body, size = in_binary(x.tobytes(), x.shape, parameters={"binary_data_output": True})
    async with app.lifespan():
        answer = await call(app, INFER, [body[:999], body[999:]], {JSON_SIZE: size})
    assert int(answer.headers["content-length"]) == len(answer.body)
    np.testing.assert_array_equal(answer.y, 2 * x)


@pytest.mark.both_loops
async def test_overload_gets_503_at_once(app):
    async with stuck(app) as (tasks, engine):
        tasks.start_soon(call, app, INFER, as_json(X))
        await until(lambda: engine.statistics().queued)
        answer = await call(app, INFER, as_json(X))
        assert (answer.status, answer.headers["retry-after"]) == (503, "1")
    assert (await call(app, INFER, as_json(X))).status == 200


@pytest.mark.both_loops
async def test_a_client_that_leaves_cancels_its_request_and_no_other(make, log):
    app, gone = make(lanes=1), anyio.Event()
    async with app.lifespan(), stuck(app) as (tasks, engine):
        tasks.start_soon(call, app, INFER, as_json(X, id="impatient"), (), gone)
        await until(lambda: engine.statistics().queued)
        gone.set()
        await until(lambda: engine.statistics().cancelled)
        assert (await metrics(app))["http_request_seconds_count", "double", "499"] == 1
    (dropped,) = logged(log, Dropped)
    assert (dropped.reason, dropped.context) == ("cancelled", {"request_id": "impatient"})


@pytest.mark.both_loops
async def test_a_requests_id_comes_back_and_reaches_its_events_alone(make, log):
    app = make()
    async with app.lifespan():
        assert (await call(app, INFER, as_json(X, id="first"))).json["id"] == "first"
        assert "id" not in (await call(app, INFER, as_json(X))).json
        await call(app, INFER, as_json(X), {"x-request-id": "third"})
    contexts = [event.context for event in logged(log, Inferred)]
    assert contexts == [({"request_id": "first"},), (), ({"request_id": "third"},)]


@pytest.mark.both_loops
async def test_after_a_device_fault_every_probe_says_no(app):
    probes = ("/v2/health/live", "/v2/health/ready", "/v2/models/double/ready")
    assert [(await call(app, probe)).status for probe in probes] == [200] * 3
    app.harness._device.backend.memory.fault = "an illegal address"
    answer = await call(app, INFER, as_json(X))
    assert answer.status == 503
    assert re.fullmatch("model 'double'.*: an illegal address", answer.json["error"])
    assert [(await call(app, probe)).status for probe in probes] == [400] * 3
    assert (await metrics(app))["healthy",] == 0
    assert (await call(app, "/v2/verdicts")).json["verdict"] != "passed"


async def test_metrics_and_verdicts_are_live(app):
    for path, body in [(INFER, as_json(X))] * 3 + [(INFER, b"?"), ("/v2/models/new/infer", b"")]:
        await call(app, path, body)
    seen, report = await metrics(app), (await call(app, "/v2/verdicts")).json
    assert seen["requests_total", "double"] == 3
    assert seen["http_request_seconds_count", "double", "200"] == 3
    assert seen["http_request_seconds_count", "double", "400"] == 1
    assert seen["device_bytes", "live"] > 0
    assert seen["verdict", "all", report["verdict"]] == 1
    assert not any("new" in key for key in seen)
    assert (report["runs"][0]["inferences"], report["runtime_proof"]) == (3, False)


@pytest.mark.both_loops
async def test_an_engine_replaced_during_an_upload_fails_no_request(app, tmp_path):
    square = models.save(tmp_path, models.DOUBLE.replace("Add", "Mul"))
    new = await app.harness.load(square, models.ROWS)

    def upload():
        app.engines["double"] = new
        yield as_json(X)

    np.testing.assert_array_equal((await call(app, INFER, upload())).y, X * X)


@pytest.mark.parametrize("during", ["upload", "decoding"])
async def test_a_request_is_read_against_the_engine_that_runs_it(make, double, tmp_path, during):
    app, x = make(max_body=1 << 20), models.rows(5000)  # Its JSON is read in several turns.
    renamed = models.save(tmp_path, models.DOUBLE.replace("y", "z"), "renamed.onnx")

    async def replace():
        app.engines["double"] = new

    def upload():
        if during == "upload":
            app.engines["double"] = new
        else:
            tasks.start_soon(replace)
        yield as_json(x)

    async with app.lifespan(), anyio.create_task_group() as tasks:
        app.engines["double"] = await app.harness.load(double, {"x": (x.shape,) * 3})
        new = await app.harness.load(renamed, {"x": (x.shape,) * 3})
        answer = await call(app, INFER, upload())
    assert answer.json["outputs"][0]["name"] == "z"
    np.testing.assert_array_equal(answer.y, 2 * x)


@pytest.mark.both_loops
async def test_it_mounts_in_fastapi_and_says_so_if_its_lifespan_was_forgotten(make):
    fastapi, app = pytest.importorskip("fastapi"), make()
    api = fastapi.FastAPI(lifespan=app.lifespan)
    api.mount("/gpu", app)
    answer = await call(api, "/gpu" + INFER, as_json(X))
    assert answer.status == 503
    assert "lifespan=app.lifespan" in answer.json["error"]
    async with api.router.lifespan_context(api):
        np.testing.assert_array_equal((await call(api, "/gpu" + INFER, as_json(X))).y, 2 * X)


@pytest.mark.parametrize("reads_body", [False, True])
@pytest.mark.both_loops
async def test_its_router_honours_the_dependencies_of_fastapi(make, reads_body):
    fastapi, app, afterwards = pytest.importorskip("fastapi"), make(), []

    async def authenticate(request: fastapi.Request, tasks: fastapi.BackgroundTasks):
        if request.headers.get("x-key") != "open":
            raise fastapi.HTTPException(401)
        tasks.add_task(afterwards.append, await request.body() if reads_body else None)

    api = fastapi.FastAPI(lifespan=app.lifespan, dependencies=[fastapi.Depends(authenticate)])
    api.include_router(app.api_router(), prefix="/gpu")
    body, key = as_json(X), {"x-key": "open"}
    async with api.router.lifespan_context(api):
        for path, (methods, name) in ROUTES.items():
            path = "/gpu" + path.format(model="double", version=1)
            given = body if "POST" in methods else None
            if name.startswith("generate"):
                given = b'{"x": [1, 2, 3, 4]}'
            assert (await call(api, path, given)).status == 401
            assert (await call(api, path, given, key)).status in (200, 503)  # No model control.
        np.testing.assert_array_equal((await call(api, "/gpu" + INFER, body, key)).y, 2 * X)
        assert afterwards[-1] == (body if reads_body else None)
        answer = await call(api, "/gpu/v2/models/triple/infer", body, key)
        assert (answer.status, list(answer.json)) == (404, ["error"])
        assert app.engines["double"].statistics().requests == 7


@pytest.mark.both_loops
async def test_a_client_that_leaves_the_router_cancels_its_request(make):
    fastapi, app, gone = pytest.importorskip("fastapi"), make(lanes=1), anyio.Event()
    api = fastapi.FastAPI()
    api.include_router(app.api_router())
    async with app.lifespan(), stuck(app) as (tasks, engine):
        tasks.start_soon(call, api, INFER, as_json(X), (), gone)
        await until(lambda: engine.statistics().queued)
        gone.set()
        await until(lambda: engine.statistics().cancelled)


@pytest.mark.both_loops
async def test_a_step_whose_client_has_gone_by_its_answer_ends_the_sequence(app, tmp_path, clock):
    """The clock stands still, so no round of the watchdog can notice for it."""
    path, state = models.save(tmp_path, SUM, "sum.onnx"), {"before": "after"}
    app.engines["sum"] = await app.harness.load(path, axes={"n": (1, 1, 1)}, state=state)
    (gone := anyio.Event()).set()

    async def step(gone=None, **flags):
        body = as_json(X, parameters={"sequence_id": 5, **flags})
        return await call(app, "/v2/models/sum/infer", body, (), gone)

    np.testing.assert_array_equal((await step(sequence_start=True)).y, X)
    np.testing.assert_array_equal((await step()).y, 2 * X)
    await step(gone)
    assert "is not open" in (await step()).json["error"]


@pytest.mark.parametrize(
    ("declared", "sent", "status"), [("", [], 200), ("", [1], 200), ("[1]", [], 400)]
)
async def test_one_element_stands_for_a_scalar_and_not_the_reverse(
    app, tmp_path, declared, sent, status
):
    text = f"neg (float{declared} x) => (float{declared} y) {{ y = Neg(x) }}"
    app.engines["neg"] = await app.harness.load(models.save(tmp_path, text, "neg.onnx"))
    body = json.dumps({"inputs": [tensor([2], sent)]}).encode()
    answer = await call(app, "/v2/models/neg/infer", body)
    assert answer.status == status
    assert answer.y == -2 if status == 200 else "input 'x'" in answer.json["error"]


async def test_it_runs_from_a_tree_that_is_not_installed(make, monkeypatch):
    monkeypatch.setattr(importlib.metadata.Distribution, "discover", lambda **search: iter(()))
    server_version.cache_clear()
    async with (app := make()).lifespan():
        assert (await call(app, "/v2")).json["version"] == "unknown"
    server_version.cache_clear()


async def test_middleware_that_is_added_sees_inference_too(make):
    app = make()
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost"])
    async with app.lifespan():
        assert (await call(app, INFER, as_json(X), {"host": "localhost"})).status == 200
        assert (await call(app, INFER, as_json(X), {"host": "other"})).status == 400


@pytest.mark.both_loops
async def test_an_exception_comes_out_of_the_lifespan_as_itself(make, log):
    with pytest.raises(KeyError):
        async with make().lifespan():
            raise KeyError
    assert trt_async.check(log).runs[0].ended


async def test_tritons_extensions_answer_for_its_engines(app):
    assert (await call(app, INFER, X.tobytes(), {JSON_SIZE: 0})).status == 200
    config = (await call(app, "/v2/models/double/config")).json
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (16, [4])
    (statistics,) = (await call(app, "/v2/models/double/stats")).json["model_stats"]
    assert statistics["inference_count"] == 1
    index = (await call(app, "/v2/repository/index", b"")).json
    assert index == [{"name": "double", "version": "1", "state": "READY"}]
    refused = await call(app, "/v2/repository/models/double/unload", b"")
    assert "not allowed" in refused.json["error"]
    assert "double" in app.engines


@pytest.mark.both_loops
async def test_a_request_that_cannot_start_within_its_timeout_gets_503(app):
    async with stuck(app) as (_, engine):
        answer = await call(app, INFER, as_json(X, parameters={"timeout": 1000}))
        assert (answer.status, engine.statistics().expired) == (503, 1)


async def test_tritons_metrics_include_the_requests_of_the_applications_own_routes(make):
    app = make(max_batch=8, lanes=1, max_queue=1)
    async with app.lifespan():
        engine = app.engines["double"]
        await call(app, INFER, as_json(models.rows(2)))
        for rows in (1, 3):
            await engine.infer({"x": models.rows(rows)})
        async with stuck(app):
            with pytest.raises(trt_async.Expired):
                await engine.infer({"x": X}, timeout=0.001)
            assert (await call(app, INFER, as_json(X, parameters={"timeout": 1}))).status == 503
        said = await metrics(app)
        [stats] = (await call(app, "/v2/models/double/stats")).json["model_stats"]

    def counter(name, *labels):
        return said[f"nv_inference_{name}_total", "double", *labels, "1"]

    assert [counter(name) for name in ("request_success", "count", "exec_count")] == [4, 7, 4]
    assert counter("request_failure", "REJECTED") == 2
    parts = counter("queue_duration_us") + counter("compute_infer_duration_us")
    assert counter("request_duration_us") == pytest.approx(parts, abs=2)
    assert (stats["inference_count"], stats["execution_count"]) == (7, 4)
    counts = {
        name: stats["inference_stats"][name]["count"] for name in ("success", "fail", "queue")
    }
    assert counts == {"success": 4, "fail": 2, "queue": 4}


async def test_engines_of_one_name_have_the_metrics_of_their_own_keys(app, double):
    app.engines["twin"] = await app.harness.load(double, models.ROWS)
    await call(app, INFER.replace("double", "twin"), as_json(models.rows(3)))
    said = await metrics(app)
    assert [said["requests_total", key] for key in ("double", "twin")] == [0, 1]
    assert [said["nv_inference_count_total", key, "1"] for key in ("double", "twin")] == [0, 3]
