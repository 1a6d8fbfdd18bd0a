import itertools
import math
import random
from collections import deque

import anyio
import pytest

import trt_async
from tests import models
from tests.gates.stories import hoarding, play
from trt_async.events import GraphCaptured
from trt_async.gates.judges import RunJudge
from trt_async.gates.series import Series
from trt_async.owners.scope import Scope
from trt_async.testing import Scenario

MIB = 1 << 20
LENGTHS = [*range(40, 300, 7), *range(300, 1300, 53), 5000]


def rate(size_at, length, every=1):
    """The growth that is found in a series, or 0."""
    series = Series()
    for count in range(every, length + 1, every):
        if count >= series.due:
            series.add(count, {"it": int(size_at(count))})
    return sum(found for _, found, _ in series.rising())


def test_a_steady_leak_is_found_at_every_length_with_its_rate():
    for length in LENGTHS:
        assert rate(lambda n: 500 * MIB + n, length) == pytest.approx(1), length
        assert rate(lambda n: 64 * n, 32 * length, every=32) == pytest.approx(64), length


@pytest.mark.parametrize("steps", [10, 13, 20, 37])
def test_a_small_leak_that_the_driver_shows_in_steps_is_found(steps):
    for length in LENGTHS[5:]:
        assert rate(lambda n, length=length: n * steps // length * 2 * MIB, length), length


def test_a_leak_is_found_under_noise_and_after_a_costly_warm_up():
    noise = random.Random(0)
    assert rate(lambda n: 1000 * n + noise.randrange(50_000), 1000)
    assert rate(lambda n: 1000 * n + (n < 200) * 500 * MIB, 1000)


def test_one_off_costs_are_not_growth_wherever_they_fall():
    for first in range(0, 200, 7):
        for second in range(first, 200, 11):
            assert not rate(lambda n, a=first, b=second: MIB * ((n > a) + (n > b)), 200)


@pytest.mark.parametrize("full_at", [0.1, 0.5, 0.7, 0.85])
def test_a_cache_that_has_filled_is_not_growth(full_at):
    for length in LENGTHS:
        assert not rate(lambda n, most=full_at * length: MIB * min(n, most), length), length


def test_a_cache_that_is_nearly_full_is_not_growth():
    assert not rate(lambda n: 1e9 * -math.expm1(-n / 200), 1000)


def test_healthy_noisy_series_never_fail():
    for seed in range(1000):
        noise, length = random.Random(seed), [40, 48, 64, 100, 300][seed % 5]
        for every in (1, 3):
            assert not rate(lambda n, r=noise: 1e9 + r.gauss(0, 1e7), length, every), seed


@pytest.mark.parametrize("period", [2, 7, 50, 130, 400])
def test_memory_that_is_freed_now_and_then_is_not_growth(period):
    assert not rate(lambda n: MIB * (n % period), 1000)


def test_growth_names_its_origin_and_rate_though_all_is_freed_at_exit():
    s = play(hoarding)
    [finding] = s.report.findings
    assert s.report.live_bytes == 0
    assert finding.message == (
        "memory from app.py:7, phase infer grows by 1.0 KiB for each inference, "
        "and has reached 50.0 KiB"
    )


def serve(s, requests, keep):
    for _ in range(requests):
        with s.request():
            s.free(s.allocate(MIB, origin="scratch"))
            keep()
    return s.report.gates["growth"]


def test_a_run_that_was_killed_can_still_fail():
    s = Scenario()
    result = serve(s, 60, lambda: s.allocate(8, origin="cache"))
    assert (s.report.ended, result.verdict) == (False, "failed")
    assert ["cache" in finding.message for finding in result.findings] == [True]


def collect(s, requests=60):
    outputs = []

    def keep():
        outputs.append(s.allocate(1024, origin="output"))
        s.hand_over(outputs[-1])

    serve(s, requests, keep)
    return outputs


def test_hoarded_outputs_are_a_warning_until_the_close_and_then_fail():
    with Scenario() as s:
        collect(s)
        judge = RunJudge()
        judge.feed(s.events)
        live, killed = judge.report(live=True), judge.report()
    assert (live.verdict, killed.verdict, s.verdict) == ("passed", "inconclusive", "failed")
    [warning], [failure] = live.findings, s.report.findings
    assert (warning.verdict, live.gates["growth"].blockers) == ("passed", ())
    assert killed.findings == (warning,)
    assert failure.message == (
        "memory from output, phase infer grows by 1.0 KiB for each inference, "
        "and has reached 60.0 KiB, in outputs that the caller never let go"
    )
    assert failure.events == (*warning.events, s.events[-1].seq)


@pytest.mark.parametrize(
    ("kept", "verdict"),
    [
        (slice(0), "passed"),
        (slice(5), "passed"),
        (slice(-5, None), "passed"),
        (slice(0, None, 5), "failed"),
    ],
)
def test_outputs_that_were_let_go_before_the_close_count_for_nothing(kept, verdict):
    with Scenario() as s:
        outputs = collect(s, 200)
        for block in outputs:
            if block not in outputs[kept]:
                s.free(block)
    assert (s.verdict, bool(s.report.findings)) == (verdict, verdict == "failed")


@pytest.mark.parametrize("tensors", [1, 24, 55])
def test_a_fixed_number_of_growing_outputs_is_not_growth_though_held_at_the_close(tensors):
    cache, sizes = deque(), itertools.count(1024, 1024)

    def step():
        cache.append(s.allocate(next(sizes), origin="cache"))
        s.hand_over(cache[-1])
        if len(cache) > tensors:
            s.free(cache.popleft())

    with Scenario() as s:
        serve(s, 100, step)
    assert (s.report.gates["growth"].verdict, s.report.findings) == ("passed", ())


@pytest.mark.anyio
@pytest.mark.parametrize("hoards", [False, True])
async def test_decoders_pass_unless_they_keep_every_step(tmp_path, hoards):
    text = "g (float[t, 4] past, float[1, 4] x) => (float[u, 4] y) { y = Concat<axis=0>(past, x) }"
    kept = {}

    async def decode(sequence):
        past = x = models.rows(1)
        for step in range(40):
            past = (await engine.infer({"past": past, "x": x}, device_outputs=True))["y"]
            kept[sequence, hoards and step] = past

    async with trt_async.open_harness(backend="dry-run") as harness:
        shapes = {"past": ((1, 4), (8, 4), (64, 4))}
        engine = await harness.load(models.save(tmp_path, text), shapes)
        async with anyio.create_task_group() as tasks:
            for sequence in range(3):
                tasks.start_soon(decode, sequence)
        assert harness.report().verdict == "passed"
    assert harness.report().verdict == ("failed" if hoards else "passed")


def test_too_short_a_run_is_not_applicable():
    s = Scenario()
    result = serve(s, 39, lambda: s.allocate(8))
    assert result.verdict == "not-applicable"
    assert result.notes == ("too short to judge: fewer than 40 inferences",)


def test_a_flat_run_passes_what_it_has_samples_for():
    with Scenario() as s:
        serve(s, 60, lambda: None)
    checks = s.report.gates["growth"].checks
    assert checks == {"ledger-growth": "passed", "unattributed-growth": "not-applicable"}


def test_releases_that_were_lost_are_not_taken_for_growth():
    def lose_the_release():
        block = s.allocate(8)
        with s.gap():
            s.free(block)

    s = Scenario()
    assert serve(s, 60, lose_the_release).verdict == "inconclusive"


def test_the_harness_filling_its_graph_cache_is_not_growth():
    def capture():
        with Scope(phase="graph"):
            s.allocator.allocate(MIB, 256)
        s.emit(GraphCaptured(1, 1, {}))
        s.sample(unattributed=70 * s.allocator.live_bytes)

    s = Scenario()
    assert not serve(s, 60, capture).findings


def test_a_series_keeps_a_bounded_number_of_points():
    series = Series()
    for count in range(200_000):
        if count >= series.due:
            series.add(count, {})
    assert 32 <= sum(map(len, series.windows())) <= 256
