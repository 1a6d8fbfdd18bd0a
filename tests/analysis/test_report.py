import json
from itertools import pairwise

import pytest

from tests.logs.samples import EPOCH, allocated, inferred, made, released, save, split
from tests.support import python
from trt_async import events as ev


def test_the_summary_has_leaks_latency_and_layers(cli, log):
    body = [allocated(2, 2048, origin="[bold]cache"), inferred(200, 50)]
    result = cli("report", save(log, made(*body, ev.LayerTimed(1, 1, 1, "conv", 1.5))))
    assert result.code == 0
    for words in [
        "Verdict: failed",
        "[bold]cache, net, phase infer 2.0 KiB - 2.0 KiB",
        "net queued 50 µs 50 µs 50 µs on a lane 200 µs 200 µs 200 µs total 250 µs",
        "net conv 1.50 ms",
    ]:
        assert words in result.words


def test_the_summary_has_causes_priorities_stalls_and_host_memory(cli, log):
    body = [ev.HostSampled(1 << 20), *split(1, gpu=100, late=40_000, priorities=(3,))]
    body += [ev.LoopStalled(39_000), ev.HostSampled(3 << 20)]
    words = cli("report", save(log, made(*body))).words
    assert "on a lane" not in words
    for expected in [
        "net gpu 100 µs 100 µs 100 µs loop 40.00 ms 40.00 ms 40.00 ms total 40.06 ms",
        "net 3 1 40.06 ms",
        "The main cause is loop",
        "The event loop had 1 stall, and the longest lasted at least 39.00 ms.",
        "Host memory went from 1.0 MiB to 3.0 MiB",
    ]:
        assert expected in words


BASE_INSTALL = """
import sys
sys.modules.update(dict.fromkeys(["plotly", "jinja2", "onnx", "onnxruntime", "cuda", "starlette"]))
from trt_async.cli import main
log = sys.argv[1]
for sys.argv[1:] in (
    ["check", log], ["explain", log], ["diff", log, log],
    ["report", log, "--trace", "t"], ["report", log, "-o", "p"],
):
    try:
        main()
    except SystemExit as exited:
        print("exit", exited.code, file=sys.stderr)
"""


def test_only_the_page_needs_more_than_the_base_install(real, log):
    log.write_bytes(real)
    result = python("-c", BASE_INSTALL, log, cwd=log.parent)
    needs = "error: the HTML page needs: pip install 'trt-async[report]'"
    assert result.stderr.splitlines() == [*["exit 0"] * 4, needs, "exit 2"]


def test_an_output_never_replaces_a_log(cli, real, log):
    log.write_bytes(real)
    (link := log.with_name("link")).symlink_to(log)
    for option in ("-o", "--trace"):
        result = cli("report", log, option, link)
        assert (result.code, "would be overwritten" in result.err) == (2, True)
    assert log.read_bytes() == real


def test_a_log_that_is_refused_leaves_the_old_output_and_nothing_else(cli, log):
    log.touch()
    (old := log.with_name("trace.json")).write_text('{"traceEvents":[]}')
    assert "is empty" in cli("report", log, "--trace", old).err
    assert old.read_text() == '{"traceEvents":[]}'
    assert set(log.parent.iterdir()) == {log, old}


@pytest.mark.parametrize("target", ["missing/trace.json", "."])
def test_an_output_that_cannot_be_written_is_named(cli, log, target):
    result = cli("report", save(log, made()), "--trace", log.parent / target)
    assert result.code == 2
    assert f"cannot write {log.parent / target}" in result.err


@pytest.fixture
def trace_of(cli, log):
    def trace(*runs):
        assert cli("report", save(log, *runs), "--trace", log.with_name("t.json")).code == 0
        events = json.loads(log.with_name("t.json").read_text())["traceEvents"]
        return {phase: [e for e in events if e["ph"] == phase] for phase in "MXCbei"}

    return trace


def test_a_trace_has_executions_waits_memory_and_incidents(trace_of):
    body = [inferred(300, 40, lane=2), allocated(2, 76), released(2), ev.Gap(1, "why")]
    trace, end = trace_of(made(*body)), round(EPOCH * 1e6) + 5000
    assert [e["args"]["name"] for e in trace["M"]] == ["run a (dry-run)", "net, lane 2"]
    [execution], [began], [ended] = trace["X"], trace["b"], trace["e"]
    assert (execution["ts"], execution["dur"]) == (end - 300, 300)
    assert execution["tid"] == trace["M"][1]["tid"]
    assert (began["ts"], ended["ts"], began["id2"]) == (end - 340, end - 300, ended["id2"])
    assert [e["args"]["bytes"] for e in trace["C"]] == [1024, 1100, 1024, 0]
    assert [e["args"]["what"] for e in trace["i"]] == ["Events were lost: why"]


def test_a_trace_has_stalls_delays_host_memory_and_the_parts_of_an_execution(trace_of):
    body = [ev.LoopStalled(900), ev.Delayed(1, "compile", 700), ev.HostSampled(5)]
    trace = trace_of(made(*body, *split(1, gpu=30)))
    spans = {b["name"]: e["ts"] - b["ts"] for b, e in zip(trace["b"], trace["e"], strict=True)}
    assert spans == {"event loop stalled": 900, "net, delayed: compile": 700}
    assert [e["args"]["bytes"] for e in trace["C"] if e["name"] == "host_resident"] == [5]
    assert trace["X"][0]["args"]["parts_us"] == {"gpu": 30}


def test_slices_on_a_lane_never_overlap_and_runs_never_share_a_lane(trace_of):
    body = [inferred(1010, 0)] * 5
    slices = trace_of(made(*body), made(*body, run="b"))["X"]
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices[:5]))
    assert len({e["pid"] for e in slices}) == len({e["tid"] for e in slices}) == 2


def test_engines_that_share_a_lane_are_traced_under_their_own_names(trace_of):
    body = [ev.EngineOpened(2, "other"), inferred(10, 0, engine=2), inferred(20, 0)]
    trace = trace_of(made(*body, ev.EngineClosed(2), inferred(30, 0)))
    threads = {e["tid"]: e["args"]["name"] for e in trace["M"]}
    slices = [(threads[e["tid"]], e["dur"]) for e in trace["X"]]
    assert slices == [("other, lane 1", 10), ("net, lane 1", 20), ("net, lane 1", 30)]


def test_an_execution_that_ends_no_request_is_traced_on_its_lane(cli, log, tmp_path):
    save(log, made(inferred(100, others=(1,)), ev.Dropped(1, 1, "cancelled", queued_us=7)))
    assert cli("report", log, "--trace", tmp_path / "trace.json").code == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    facts = {event["name"]: event.get("args") for event in events}
    assert facts["thread_name"] == {"name": "net, lane 1"}
    assert (facts["replay"]["requests"], facts["replay"]["others"]) == ([], [1])
    assert facts["request dropped: cancelled"]["queued_us"] == 7


def test_each_of_many_runs_has_its_counts_beside_its_verdict(cli, log):
    runs = [made(*[inferred(10, 1)] * n, run=f"r{n}") for n in range(5)]
    words = cli("report", save(log, *runs)).words
    assert "Run r4, dry-run: passed (4 answered, 0 failed, 0 cancelled," in words
    assert "Requests: 10 answered" in words
