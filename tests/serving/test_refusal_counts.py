"""Each refused request is counted once, by its reason, whoever refused it."""

import contextlib
from collections import Counter

import pytest

import trt_async
from tests import models
from tests.serving.models.support import SUM, ask, serving, spec_of, step
from tests.serving.processes import started
from tests.serving.support import as_json, call, fetch, logged
from tests.support import until
from trt_async.events import ServerRefused
from trt_async.gates import Requests
from trt_async.serving import InferenceApp

X = models.rows(1)
INFER = "/v2/models/m/infer"
#: A path, a body, its headers, the status, and the reason under which it counts.
REQUESTS = [
    (INFER, b"{", {}, 400, "invalid"),  # The transport refuses these,
    (INFER, as_json(X), {"content-encoding": "br"}, 415, "invalid"),
    (INFER, b" " * 20_000, {}, 413, "too-large"),
    ("/v2/models/other/infer", as_json(X), {}, 404, "not-found"),
    ("/v2/models/m/versions/x/infer", as_json(X), {}, 404, "not-found"),
    (INFER, b'{"inputs": []}', {}, 400, "invalid"),  # the model this,
    (INFER, as_json(models.rows(17)), {}, 400, "invalid"),  # and the engine this.
    ("/v2/models/other", None, {}, 404, None),  # These ask for no inference.
    ("/favicon.ico", None, {}, 404, None),
]
REASONS = Counter(reason for *_, reason in REQUESTS if reason)


@pytest.fixture
def app(double, log):
    async def load(harness):
        return {"m": await harness.load(double, models.ROWS)}

    return InferenceApp(load, log=log, backend="dry-run", max_body=10_000)


@pytest.mark.anyio
async def test_an_app_that_only_refuses_is_inconclusive(app, log):
    async with app.lifespan():
        for path, body, headers, status, _ in REQUESTS:
            assert (await call(app, path, body, headers)).status == status
        assert (await call(app, "/v2/verdicts")).json["refusals"] == REASONS
        await call(app, INFER, b"{")
        page = (await call(app, "/metrics")).body
        assert b'trt_async_refused_total{reason="invalid"} 5.0' in page
        await app.engines["m"].aclose()
        assert (await call(app, INFER, as_json(X))).status == 503
        await call(app, INFER, b"{")  # Only the shutdown puts this one on record.
    report = trt_async.check(log)
    assert (report.verdict, report.requests) == ("inconclusive", Requests(refused=10))
    assert report.refusals == REASONS + Counter(invalid=2, closed=1)


@pytest.mark.anyio
async def test_a_flood_of_refusals_shares_events_that_come_without_being_asked_for(
    dry, tmp_path, log
):
    async with serving(dry, spec_of(tmp_path)) as served:
        for _ in range(5000):  # None of these waits, so they fall in one interval.
            with pytest.raises(trt_async.Error, match="unknown model"):
                await ask(served, model="other")
        await until(lambda: dry.report().refusals)
    dry._recording._writer.flush()
    assert [event.counts for event in logged(log, ServerRefused)] == [{"not-found": 5000}]


@pytest.mark.anyio
async def test_steps_that_no_engine_saw_are_counted(dry, tmp_path):
    options = {"state": {"before": "after"}, "max_sequences": 1}
    async with serving(dry, spec_of(tmp_path, SUM, options=options)) as served:
        await step(served, 1, "start")
        for flags, kind in ("", trt_async.InvalidInput), ("start", trt_async.Overloaded):
            with pytest.raises(kind):
                await step(served, 2, flags)
        report = served.report()
    assert (report.requests.answered, report.refusals) == (1, {"invalid": 1, "overloaded": 1})


@pytest.mark.parametrize("workers", [0, 2])
def test_the_command_counts_both_transports(double, log, workers):
    pytest.importorskip("httptools")
    grpc = pytest.importorskip("grpc")
    support = pytest.importorskip("tests.serving.grpc.support")

    def message(model="m", x=X):
        request = support.request(x)
        request.model_name = model
        return request

    messages = [message(), message("other"), message(x=models.rows(17)), message()]
    messages[-1].ClearField("inputs")
    messages[-1].ClearField("raw_input_contents")
    flags = ["--minShapes=x:1x4", "--optShapes=x:1x4", "--maxShapes=x:16x4", "--max-body=10000"]
    flags += [f"--workers={workers}", f"--log={log}", "--grpc-port=0"]
    with started(f"m={double}", *flags) as server:
        options = [("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", options) as channel:
            stub = support.service_pb2_grpc.GRPCInferenceServiceStub(channel)
            for each in messages:
                with contextlib.suppress(grpc.RpcError):
                    stub.ModelInfer(each)
            replies = stub.ModelStreamInfer(iter(messages))
            assert [bool(reply.error_message) for reply in replies] == [False, True, True, True]
        for path, body, headers, status, _ in reversed(REQUESTS):
            assert fetch(server.port, path, body, headers).status == status
    report = trt_async.check(log)
    assert (report.verdict, report.requests) == ("passed", Requests(answered=2, refused=13))
    assert report.refusals == REASONS + Counter({"invalid": 4, "not-found": 2})
