"""A client's ``traceparent`` is OpenTelemetry's current span while the engine is called."""

import contextvars
import sys

import pytest

from tests import models
from tests.serving.models.support import SUM
from tests.serving.support import as_json, call, traceparent
from tests.support import gather
from trt_async import Engine, Sequence
from trt_async.serving import InferenceApp
from trt_async.serving.trace_context import continuing_trace, trace_headers

trace = pytest.importorskip("opentelemetry.trace")

INFER = "/v2/models/double/infer"
X = models.rows(1)


def current():
    return trace.get_current_span().get_span_context()


@pytest.fixture
def seen(monkeypatch):
    """The span context that was current in each call of an engine or of a sequence."""

    def spy_on(infer):
        def spy(*arguments, **options):
            seen.append(current())
            return infer(*arguments, **options)

        return spy

    seen = []
    for kind in (Engine, Sequence):
        monkeypatch.setattr(kind, "infer", spy_on(kind.infer))
    return seen


@pytest.fixture
async def app(double, tmp_path):
    async def load(harness):
        summing, state = models.save(tmp_path, SUM, "sum.onnx"), {"before": "after"}
        return {
            "double": await harness.load(double, models.ROWS),
            "sum": await harness.load(summing, axes={"n": (1, 1, 1)}, state=state),
        }

    app = InferenceApp(load, backend="dry-run")
    async with app.lifespan():
        yield app


async def infer(app, **headers):
    assert ((await call(app, INFER, as_json(X), headers)).y == 2 * X).all()


@pytest.mark.parametrize("flags", ["00", "01"])
@pytest.mark.both_loops
async def test_the_clients_span_is_current_for_its_own_request_only(app, seen, flags):
    await infer(app, traceparent=traceparent(7, flags), tracestate="a=1,b=2")
    assert not current().is_valid
    await infer(app, tracestate="a=1")
    traced, plain = seen
    assert (traced.trace_id, traced.span_id, traced.trace_flags) == (7, 7, int(flags))
    assert (traced.is_remote, dict(traced.trace_state)) == (True, {"a": "1", "b": "2"})
    assert not plain.is_valid


@pytest.mark.both_loops
async def test_concurrent_requests_keep_their_own_traces(app, seen):
    await gather(*(infer(app, traceparent=traceparent(n)) for n in range(1, 9)))
    assert sorted(each.trace_id for each in seen) == [*range(1, 9)]


@pytest.mark.both_loops
async def test_each_step_of_a_sequence_has_its_own_trace(app, seen):
    for number in (1, 2):
        body = as_json(X, parameters={"sequence_id": 5, "sequence_start": number == 1})
        answer = await call(app, "/v2/models/sum/infer", body, {"traceparent": traceparent(number)})
        assert (answer.y == number * X).all()
    assert [each.trace_id for each in seen] == [1, 2]


@pytest.mark.both_loops
async def test_a_request_that_fails_leaves_no_span_current(app):
    body = as_json(models.rows(1000))
    assert (await call(app, INFER, body, {"traceparent": traceparent(7)})).status == 400
    assert not current().is_valid


async def test_a_span_that_middleware_has_started_wins(app, seen):
    ours = trace.SpanContext(3, 4, is_remote=False)
    with trace.use_span(trace.NonRecordingSpan(ours)):
        await infer(app, traceparent=traceparent(7))
    assert seen == [ours]


async def test_a_malformed_or_huge_traceparent_is_ignored(app, seen):
    wrong = ["", "nonsense", "é", traceparent(0), traceparent(7)[:-1], traceparent(7) + " " * 9999]
    for header in wrong:
        await infer(app, traceparent=header)
    assert [each.is_valid for each in seen] == [False] * len(wrong)


async def test_a_malformed_or_huge_tracestate_leaves_the_parent(app, seen):
    for header in ("=", "a=1" + "," * 9999):
        await infer(app, traceparent=traceparent(7), tracestate=header)
    assert [(each.trace_id, len(each.trace_state)) for each in seen] == [(7, 0), (7, 0)]


async def test_a_process_without_opentelemetry_does_not_import_it(app, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("opentelemetry")]:
        monkeypatch.delitem(sys.modules, name)
    await infer(app, traceparent=traceparent(7))
    assert "opentelemetry" not in sys.modules


def test_repeated_tracestate_headers_are_joined_and_bounded_together():
    headers = [("tracestate", "a=1"), ("traceparent", "p"), ("other", "x"), ("tracestate", "b=2")]
    assert trace_headers(headers) == {"traceparent": "p", "tracestate": "a=1,b=2"}
    assert trace_headers(headers * 1000) == {"traceparent": "p"}


def test_a_request_that_is_garbage_collected_logs_no_error(caplog):
    def request():
        with continuing_trace({"traceparent": traceparent(7)}):
            yield

    contextvars.copy_context().run(next, abandoned := request())
    abandoned.close()
    assert not caplog.records
