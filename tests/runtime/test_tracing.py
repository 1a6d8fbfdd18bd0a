"""OpenTelemetry spans and NVTX ranges."""

import sys

import anyio
import pytest

import trt_async
from tests.models import ROWS, rows, save
from tests.runtime.test_causes import parts_by_request
from tests.support import gather, python, until


@pytest.fixture
def telemetry(monkeypatch):
    """A tracer of the application's, and what has been exported."""
    sdk = pytest.importorskip("opentelemetry.sdk.trace")
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = sdk.TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(
        "opentelemetry.trace._TRACER_PROVIDER", provider
    )  # It can be set only once.
    provider.finished = exporter.get_finished_spans
    return provider


def children(spans, parent):
    return [span for span in spans if span.parent and span.parent.span_id == parent.context.span_id]


@pytest.mark.both_loops
async def test_each_request_is_under_its_own_caller_with_the_logs_parts(
    harness, log, double, telemetry
):
    engine = await harness.load(double, ROWS, max_batch=4, name="twice")

    async def ask(count):
        with telemetry.get_tracer("app").start_as_current_span("caller") as caller:
            await engine.infer({"x": rows(count)}, priority=count)
        return caller

    callers = await gather(*map(ask, range(1, 10)))
    spans, logged_parts = telemetry.finished(), parts_by_request(harness, log)
    for count, caller in enumerate(callers, 1):
        (span,) = children(spans, caller)
        about = span.attributes
        assert (span.name, about["trt_async.outcome"]) == ("infer twice", "answered")
        assert (about["trt_async.rows"], about["trt_async.priority"]) == (count, count)
        assert about["trt_async.run"] == harness.report().runs[0].run
        parts = {p.name: (p.end_time - p.start_time) // 1000 for p in children(spans, span)}
        assert parts == {k: us for k, us in logged_parts[about["trt_async.request"]].items() if us}
        assert all(about[f"trt_async.{name}_us"] == us for name, us in parts.items())
        assert all(p.end_time <= span.end_time for p in children(spans, span))


@pytest.mark.both_loops
async def test_a_refusal_is_an_error_and_a_cancellation_is_not(dry, double, paused, telemetry):
    engine = await dry.load(double, ROWS, lanes=1)
    with paused():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(engine.infer, {"x": rows(1)})
            await until(lambda: engine.statistics().running)
            with pytest.raises(trt_async.Expired):
                await engine.infer({"x": rows(1)}, timeout=0.01)
            tasks.cancel_scope.cancel()
    ends = [s for s in telemetry.finished() if s.name.startswith("infer")]
    assert [(s.attributes["trt_async.outcome"], s.status.is_ok) for s in ends] == [
        ("expired", False),
        ("cancelled", True),
    ]
    assert ends[0].attributes["error.type"] == "Expired"


def test_the_steps_of_a_threads_sequence_have_spans(tmp_path, telemetry):
    text = "total (float[1] x, float[1] s) => (float[1] y, float[1] t) { t = Add(x, s) y = Neg(t) }"
    with trt_async.open_blocking(backend="dry-run") as harness:
        engine = harness.load(save(tmp_path, text), state={"s": "t"})
        with engine.sequence() as sequence:
            for _ in range(3):
                sequence.infer({"x": rows(1)[0, :1]})
    assert sum(span.name == "infer model.onnx" for span in telemetry.finished()) == 3


async def test_a_broken_processor_costs_no_answer(dry, double, telemetry, monkeypatch):
    monkeypatch.setattr(telemetry._active_span_processor, "on_end", lambda span: 1 / 0)
    engine = await dry.load(double, ROWS)
    assert ((await engine.infer({"x": rows(2)}))["y"] == 2 * rows(2)).all()


def test_neither_library_is_imported_unless_it_is_used(double):
    program = f"""
import sys, numpy, trt_async
with trt_async.open_blocking(backend="dry-run") as harness:
    harness.load(sys.argv[1], {ROWS}).infer({{"x": numpy.ones((1, 4), "f")}})
print([name for name in sys.modules if name.startswith(("opentelemetry", "nvtx"))])"""
    assert python("-c", program, double).stdout == "[]\n"


@pytest.mark.both_loops
async def test_every_nvtx_range_ends_and_no_message_varies(backend, double, monkeypatch):
    nvtx = pytest.importorskip("nvtx")
    start, begun, ended = nvtx.start_range, [], []

    def start_range(message, **more):
        begun.append((message, more["payload"]))
        return message, start(message, **more)

    monkeypatch.setattr(nvtx, "start_range", start_range)
    monkeypatch.setattr(
        nvtx, "end_range", lambda it, end=nvtx.end_range: (ended.append(it[0]), end(it[1]))
    )
    async with trt_async.open_harness(backend=backend, nvtx=True) as harness:
        engine = await harness.load(double, ROWS, max_batch=4, name="m")
        await gather(*(engine.infer({"x": rows(1)}) for _ in range(9)))
    assert sorted(message for message, _ in begun) == sorted(ended)
    assert {"infer m", "batch m", "compile m", "capture m"} <= set(ended)
    assert sorted(number for message, number in begun if message == "infer m") == [*range(1, 10)]


def test_nvtx_without_its_package_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvtx", None)
    with pytest.raises(trt_async.Unavailable, match=r"trt-async\[nvtx\]"):
        trt_async.open_blocking(backend="dry-run", nvtx=True)


async def test_a_span_with_an_enormous_priority_can_be_exported(dry, double, telemetry):
    engine = await dry.load(double, ROWS)
    await engine.infer({"x": rows(1)}, priority=10**5000)
    assert f'"trt_async.priority": {2**63 - 1}' in telemetry.finished()[-1].to_json()
