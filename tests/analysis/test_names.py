"""Engines that have one name are told apart."""

import pytest

import trt_async
from tests import models
from tests.logs.samples import allocated, inferred, made, released, save
from trt_async import events as ev
from trt_async.gates import judge


def tenant(engine, run_us):
    """Another engine called ``net``, from its load to its close."""
    return [
        ev.EngineOpened(engine, "net"),
        inferred(run_us, 0, engine=engine),
        ev.EngineClosed(engine),
    ]


def loads(one_at_a_time):
    """Thirty engines called ``net``, each larger than the last, that release all that they take."""
    events, closes = [], []
    for n in range(2, 32):
        events += [ev.EngineOpened(n, "net"), allocated(n, 1000 * n, "load", engine=n)]
        events += [inferred(100, 0, engine=n)] * 10
        (events if one_at_a_time else closes).extend([released(n), ev.EngineClosed(n)])
    return events + closes


@pytest.mark.parametrize("one_at_a_time", [False, True])
def test_many_engines_of_one_name_are_no_growth(one_at_a_time):
    events = made(*loads(one_at_a_time))
    assert judge(events).runs[0].gates["growth"].checks["ledger-growth"] == "passed"


def test_a_watched_line_that_keeps_making_engines_is_growth():
    [finding] = judge(made(*loads(False), mode="watch")).findings
    assert finding.message.startswith("memory from net, phase load grows by")


def test_a_finding_names_the_one_that_grows():
    body = [ev.EngineOpened(2, "net")]
    for n in range(2, 100):
        body += [allocated(n, 1024, engine=2), inferred(100, 0), inferred(100, 0, engine=2)]
    [finding] = judge(made(*body, *map(released, range(2, 100)))).findings
    assert finding.message.startswith("memory from net#2, phase infer grows by 512 B")


def test_report_explain_and_the_trace_keep_them_apart_even_one_after_another(cli, log, tmp_path):
    save(log, made(*tenant(2, 100), *tenant(3, 200), name="other"))
    engines = trt_async.explain(log).engines
    assert {name: it.threshold for name, it in engines.items()} == {"net": 1e-4, "net#3": 2e-4}
    result = cli("report", log, "--trace", tmp_path / "trace.json")
    assert "net 1 0 0 0 0 net#3 1 0 0 0 0" in result.words
    assert "net#3, lane 1" in (tmp_path / "trace.json").read_text()


def test_a_load_that_is_tried_again_gets_the_plain_name(log):
    save(log, made(ev.EngineOpened(2, "net"), ev.EngineClosed(2), *tenant(3, 100), name="other"))
    assert list(trt_async.explain(log).engines) == ["net"]


@pytest.mark.parametrize(
    ("b", "code", "words"),
    [
        ([*tenant(5, 100), *tenant(6, 200)], 0, "median latency of net#6 200 µs 200 µs"),
        ([*tenant(5, 100), *tenant(6, 250)], 1, "median latency of net#6 rose by 25.0%"),
        ([*tenant(2, 100), *tenant(3, 200), *tenant(4, 900)], 3, "none to compare net#4 with"),
    ],
)
def test_diff_pairs_them_in_the_order_of_their_loads(cli, tmp_path, b, code, words):
    a = save(tmp_path / "a", made(*tenant(2, 100), *tenant(3, 200), name="other"))
    result = cli("diff", a, save(tmp_path / "b", made(*b, name="other")), "--max-latency", 5)
    assert (result.code, words in result.words) == (code, True)


@pytest.mark.anyio
async def test_statistics_have_every_open_engine(dry, double):
    names = ["m#3", "m", "m"]  # The first is the name that the third would be given.
    engines = [await dry.load(double, models.ROWS, name=name) for name in names]
    for count, engine in enumerate(engines, 1):
        for _ in range(count):
            await engine.infer({"x": models.rows(1)})
    assert [engine.id for engine in engines] == [1, 2, 3]
    counts = {name: it.requests for name, it in dry.statistics().engines.items()}
    assert counts == {"m#3": 1, "m": 2, "m#3#3": 3}
