"""Host memory that keeps growing is a warning, and changes no verdict."""

import random

import pytest
from msgspec.structs import replace

from tests.logs.samples import allocated, inferred, made
from trt_async import events as ev
from trt_async.gates import judge
from trt_async.gates.judges import RunJudge

MIB = 1 << 20


def serving(resident_at, requests=300, every=7):
    """As the harness does, this logs a sample only now and then, and only if it has changed."""
    logged = 0
    for count in range(requests):
        yield inferred(100, 1)
        if count % every == 0 and abs((resident := int(resident_at(count))) - logged) >= MIB:
            yield ev.HostSampled(logged := resident)


def leak(count):
    return (200 + count) * MIB


def warnings(*body):
    return [finding.check for finding in judge(made(*body)).findings]


@pytest.mark.parametrize("every", [1, 7, 25])
@pytest.mark.parametrize("requests", [200, 300, 5000])
def test_a_leak_of_a_mebibyte_a_request_is_found(requests, every):
    assert warnings(*serving(leak, requests, every)) == ["host-growth"]


def test_the_warning_gives_the_rate_and_changes_nothing_else():
    body = list(serving(leak, every=1))
    [leaky] = judge(made(*body)).runs
    [unsampled] = judge(made(*(e for e in body if not isinstance(e, ev.HostSampled)))).runs
    [warning] = leaky.findings
    assert warning.message == (
        "the process's host memory grows by 1.0 MiB for each inference, and has reached 498.0 MiB"
    )
    assert warning.verdict == leaky.verdict == unsampled.verdict == "passed"
    assert leaky.gates["growth"].checks == unsampled.gates["growth"].checks
    assert "host-growth" not in leaky.gates["growth"].checks


@pytest.mark.parametrize(
    "resident_at",
    [
        pytest.param(lambda n: leak(min(n, 120)), id="warm-up"),
        pytest.param(lambda n: leak(min(n, 250)), id="a cache that has filled"),
        pytest.param(lambda n: leak(500 * (n > 180) + 500 * (n > 260)), id="two steps"),
        pytest.param(lambda n: leak(n / 10), id="drift"),
        pytest.param(lambda n: leak(random.Random(n).randrange(100)), id="noise"),
    ],
)
def test_what_is_no_leak_gets_no_warning(resident_at):
    assert warnings(*serving(resident_at)) == []


def test_capturing_graphs_is_no_leak():
    captured = ev.GraphCaptured(1, 1, {})
    body = [(e, captured) if isinstance(e, ev.HostSampled) else (e,) for e in serving(leak)]
    assert warnings(*(event for events in body for event in events)) == []


def test_a_build_beside_an_engine_that_serves_is_no_leak_but_what_follows_it_is():
    opened, loaded = ev.EngineOpened(2, "next"), ev.EngineLoaded(2, 60)
    assert warnings(opened, *serving(leak), loaded) == []
    assert warnings(opened, *serving(leak), loaded, *serving(leak)) == ["host-growth"]


def test_compiling_a_graph_in_the_background_is_no_leak_but_what_follows_it_is():
    sample = ev.Allocated(1, 90, 64, 256, None, callback=False, origin=ev.SAMPLE_ORIGIN)
    assert "host-growth" not in warnings(sample, *serving(leak))
    assert "host-growth" in warnings(
        sample, *serving(leak), ev.Released(1, 90, None), *serving(leak)
    )


def enqueued(events, shapes):
    for count, event in enumerate(events):
        plain = {"path": "enqueue", "shapes": {"x": (count % shapes,)}}
        yield replace(event, **plain) if isinstance(event, ev.Inferred) else event


@pytest.mark.parametrize("requests", [300, 500, 1000, 1400, 3000, 20_000])
def test_what_a_context_keeps_until_it_is_replaced_is_no_leak(requests):
    assert warnings(*enqueued(serving(lambda n: leak(n % 512 * 2), requests), 249)) == []


@pytest.mark.parametrize(("shapes", "requests"), [(1, 300), (249, 5000)])
def test_a_leak_is_found_in_plain_enqueues_too(shapes, requests):
    assert warnings(*enqueued(serving(leak, requests), shapes)) == ["host-growth"]


def test_a_rotated_file_is_judged_although_its_checkpoint_has_an_idle_engine():
    events = made(ev.EngineOpened(2, "idle"), ev.EngineLoaded(2, 1), *serving(leak))
    checkpoint = ev.Checkpoint(tuple(events[:6]), run="a", seq=7)
    assert [f.check for f in judge([checkpoint, *events[7:]]).findings] == ["host-growth"]


def test_a_live_warning_always_cites_the_same_event_so_that_it_is_announced_once():
    live, cited = RunJudge(), []
    for event in made(*serving(leak), ev.LaneOpened(1, 2, 2), *serving(leak), ended=False):
        live.feed([event])
        cited += [finding.events for finding in live.report(live=True).findings]
    assert len(cited) > 100
    assert len(set(cited)) == 1


def test_engines_that_take_turns_on_a_lane_have_not_changed_their_shapes():
    def in_turn(engines):
        for count in range(300):
            shapes = {"x": (count % 2 + 1,)}
            execution = inferred(100, 1, engine=count % engines + 1, shapes=shapes)
            yield from (replace(execution, path="enqueue"), ev.HostSampled(leak(count)))

    assert (warnings(*in_turn(2)), warnings(*in_turn(1))) == (["host-growth"], [])


@pytest.mark.parametrize(("models", "expected"), [(300, []), (3, ["host-growth"])])
def test_the_first_copy_of_some_weights_is_no_leak_and_later_moves_hide_none(models, expected):
    def paging():
        for count in range(300):
            number = 2 + count % models
            if count < models:
                yield allocated(number, MIB, "load")
            yield from (
                ev.PagedOut(1, number, MIB, 1),
                ev.HostSampled(leak(count)),
                inferred(100, 1),
            )

    assert [check for check in warnings(*paging()) if check == "host-growth"] == expected
