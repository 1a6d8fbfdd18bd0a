"""Engines whose weights do not all fit, on a simulated GPU that counts its bytes."""

import random

import pytest

from tests.scheduling.simulation import Simulation, make_group
from trt_async.errors import CallbackError, DeviceFault, OutOfMemory
from trt_async.scheduling.actions import Decline, Page, Run, TaskKind


class Gpu(Simulation):
    """A page-in, a batch or a graph fails just if it does not fit."""

    def __init__(self, capacity):
        super().__init__()
        self.capacity = capacity
        self.loading = {}  # The bytes that each load has.
        self.groups = {}

    def free(self):
        resident = [a for a in self.engines if not (a.paged_out or a.closed)]
        return self.capacity - sum(a.limits.weights for a in resident) - sum(self.loading.values())

    def refusal(self, size):
        shortfall = size - self.free()
        return OutOfMemory.lacking(shortfall, "no memory") if size and shortfall > 0 else None

    def end(self, work, needs=0):
        self.now += 1e-3
        if isinstance(work, Page):
            needs_memory = not work.out and work in self.mapping()
            error = self.refusal(self.engines[work.engine].limits.weights * needs_memory)
            if needs_memory and not error:
                self.map_page(work)
            else:
                self.end_page(work, error)
        elif isinstance(work, Run):
            self.finish(work, self.refusal(needs))
        else:
            takes_memory = work.kind in (TaskKind.SAMPLE, TaskKind.CAPTURE, TaskKind.WARM)
            self.end_task(work, self.refusal(needs * takes_memory))

    def work(self):
        return [*self.pages(), *self.tasks(), *self.batches()]

    def run(self, needs=0, until=lambda: False):
        for _ in range(10_000):
            for audit in self.engines:
                if audit.revisits:
                    self.revisit(audit)
            if until() or not self.work():
                return
            self.end(self.work()[0], needs)
        raise AssertionError("the work never ends")

    def load(self, weights, **limits):
        load = self.begin_load()
        while error := self.refusal(weights):
            waiter = self.page_for_load(load, error.shortfall)
            self.run(until=lambda waiter=waiter: waiter in self.notified)
            assert self.notified[waiter] is None
        audit = self.add_engine(weights=weights, **{"max_batch": 4} | limits)
        self.groups[audit] = make_group(1, 2, 4)
        self.end_load(load)
        return audit

    def ask(self, audit, count=1, **options):
        self.now += 1e-6
        return [self.submit(audit, self.groups[audit], **options) for _ in range(count)]

    def resident(self):
        return [index for index, audit in enumerate(self.engines) if not audit.paged_out]

    def order(self):
        return [batch.engine for batch in self.seen(Run)]


@pytest.fixture
def gpu():
    """There is room for two of the engines in these tests, and a little more."""
    yield (gpu := Gpu(25))
    gpu.wind_up()


def endings(audit):
    return [entry.ending for entry in audit.entries.values()]


def test_nothing_moves_while_there_is_room(gpu):
    for audit in [gpu.load(10), gpu.load(10), gpu.load(5)] * 3:
        gpu.ask(audit, 9)
    gpu.run()
    assert not gpu.seen(Page)


def test_one_request_does_not_displace_a_model_that_is_in_steady_use(gpu):
    steady, *rare = (gpu.load(10) for _ in range(4))
    for audit in (steady, steady, rare[0], rare[1], rare[2]):
        gpu.ask(audit)
        gpu.run()
    assert gpu.resident() == [0, 3]


def test_as_many_leave_as_the_newcomer_needs_and_no_more(gpu):
    for _ in range(5):
        gpu.load(5)
    gpu.load(12)
    assert gpu.resident() == [3, 4, 5]


def test_the_next_engine_is_copied_while_this_one_computes(gpu):
    first, second, *_ = (gpu.load(10) for _ in range(4))
    gpu.ask(first), gpu.ask(second)
    while not gpu.batches() or not gpu.pages() or gpu.mapping():
        gpu.end(gpu.pages()[0])
    assert [(each.engine) for each in (*gpu.batches(), *gpu.pages())] == [0, 1]


def test_room_is_made_for_the_next_engine_while_this_one_is_copied(gpu):
    first, second, *_ = (gpu.load(10) for _ in range(4))
    gpu.ask(first), gpu.ask(second)
    while gpu.mapping():
        gpu.end(*gpu.mapping())
    assert ([page.engine for page in gpu.pages()], gpu.resident()) == ([0, 1], [0, 1])
    assert not gpu.batches()


def test_an_engine_that_is_being_copied_keeps_its_room(gpu):
    first, second, _ = (gpu.load(20) for _ in range(3))
    gpu.ask(first)
    while gpu.mapping():
        gpu.end(*gpu.mapping())
    gpu.expire(second, *gpu.ask(second, timeout=0))
    while gpu.mapping():
        gpu.end(*gpu.mapping())
    assert gpu.resident() == [0]
    gpu.run()
    assert (endings(first), gpu.resident()) == (["answered"], [1])


def test_an_engine_serves_what_had_queued_and_then_gives_way(gpu):
    first, second = gpu.load(20), gpu.load(20)
    gpu.ask(first, 12)
    gpu.run(until=gpu.batches)
    gpu.ask(second), gpu.ask(first, 8)
    gpu.run()
    assert gpu.order() == [0, 0, 0, 1, 0, 0]


def test_of_two_engines_that_are_never_idle_one_is_made_to_be(gpu):
    cold = gpu.load(10)
    busy = [gpu.load(10, lanes=2, size_class=number) for number in (1, 2)]
    for audit in busy:
        gpu.grow(audit)
        gpu.run()
    for audit in busy * 2:
        gpu.ask(audit, rows=4)
    gpu.ask(cold)
    for _ in range(12):
        work, *_ = gpu.pages() or sorted(gpu.batches(), key=lambda batch: batch.started)
        gpu.end(work)
        if isinstance(work, Run) and work.engine:
            gpu.ask(gpu.engines[work.engine], rows=4)
    assert endings(cold) == ["answered"]


def test_an_urgent_request_does_not_wait_for_that(gpu):
    first, second = gpu.load(20), gpu.load(20)
    gpu.ask(first, 12)
    gpu.run(until=gpu.batches)
    gpu.ask(second, priority=-1)
    gpu.run()
    assert gpu.order() == [0, 1, 0, 0]


def test_an_engine_does_not_give_way_to_less_urgent_requests(gpu):
    first, second = gpu.load(20), gpu.load(20)
    gpu.ask(second, 12), gpu.ask(first, priority=1)
    gpu.run()
    assert gpu.order() == [1, 1, 1, 1, 0]


def test_a_request_expires_while_it_waits_and_the_busy_engine_that_was_leaving_goes_on(gpu):
    first, second = gpu.load(20), gpu.load(20)
    gpu.ask(second, 8)
    (request,) = gpu.ask(first, timeout=1)
    gpu.end(*gpu.pages())
    assert not second.engine.residence.is_resident
    gpu.now += 2
    gpu.expire(first, request)
    gpu.run()
    assert (endings(first), gpu.resident(), set(endings(second))) == (
        ["expired"],
        [1],
        {"answered"},
    )


def test_an_engine_comes_back_even_for_requests_that_cannot_wait_for_it(gpu):
    first, _ = gpu.load(20), gpu.load(20)
    for _ in range(2):
        gpu.expire(first, *gpu.ask(first, timeout=0))
        gpu.run()
    assert endings(first) == ["expired", "answered"]


def test_a_claim_that_has_to_wait_does_not_hold_up_a_load_behind_it(gpu):
    first, second = gpu.load(20), gpu.load(20)
    gpu.ask(second, 40), gpu.ask(first, priority=1)
    gpu.end(*gpu.pages())
    waiter = gpu.page_for_load(gpu.begin_load(), 15)
    gpu.run(until=lambda: waiter in gpu.notified)
    assert (gpu.notified[waiter], len(gpu.order())) == (None, 1)


def test_nor_does_a_warm_up_hold_up_an_urgent_request(gpu):
    bulk, cold, urgent, _ = (gpu.load(20) for _ in range(4))
    gpu.ask(bulk, 40, priority=9)
    gpu.run(until=gpu.batches)
    gpu.warm(cold, cold.instances[0], gpu.groups[cold], gpu.groups[cold].buckets[0])
    gpu.ask(urgent)
    gpu.run()
    assert gpu.order()[:2] == [0, 2]


def test_room_for_a_graph_that_is_never_made_keeps_no_engine_out(gpu):
    first, _, small = gpu.load(20), gpu.load(20), gpu.load(0, graphs=4)
    while not gpu.tasks():
        gpu.ask(small)
        gpu.run(until=gpu.tasks)
    gpu.run(needs=12)
    gpu.ask(first)
    gpu.run()
    assert endings(first) == ["answered"]


@pytest.mark.parametrize("timeout", [0, 1])
def test_a_request_that_was_refused_memory_expires_while_it_waits_for_room(gpu, timeout):
    first, second = gpu.load(10, size_class=1), gpu.load(10)
    gpu.ask(second, 12, priority=-1)
    (request,) = gpu.ask(first, timeout=timeout)
    gpu.end(*first.running.values(), needs=12)
    gpu.now += 2
    gpu.expire(first, request)
    assert (endings(first), gpu.resident()) == (["expired"], [0, 1])


def test_a_batch_waits_for_a_load_that_has_its_room(gpu):
    old = gpu.load(10)
    gpu.loading[load := gpu.begin_load()] = 10
    gpu.ask(old)
    gpu.run(needs=12)
    del gpu.loading[load]
    gpu.add_engine(weights=10)
    gpu.end_load(load)
    gpu.run(needs=12)
    assert (endings(old), gpu.resident()) == (["answered"], [0])


def test_weights_are_saved_again_only_after_tensorrt_has_been_called(gpu):
    first, second = gpu.load(20, graphs=4), gpu.load(20)
    gpu.warm(first, first.instances[0], gpu.groups[first], gpu.groups[first].buckets[0])
    gpu.run()
    for rows in (1, 1, 4, 1):  # Only the batch of four has no graph.
        gpu.ask(first, rows=rows)
        gpu.run()
        gpu.ask(second)
        gpu.run()
    saves = [page.save for page in gpu.seen(Page) if page.out and page.engine == 0]
    assert saves == [True, True, False, True, False]


def test_a_batch_takes_the_room_of_other_weights_before_any_graph(gpu):
    _, second = gpu.load(10), gpu.load(10, graphs=4)
    gpu.get_ready(second, gpu.groups[second])
    gpu.ask(second)
    gpu.run(needs=12)
    assert (endings(second), gpu.resident()) == (["answered"], [1])
    assert second.instances[0].graphs


@pytest.mark.parametrize(("engines", "graphs"), [(2, 0), (3, 1)])
def test_a_graph_displaces_weights_only_if_they_do_not_all_fit_anyway(gpu, engines, graphs):
    *_, last = (gpu.load(10, graphs=4) for _ in range(engines))
    waiter = gpu.warm(last, last.instances[0], gpu.groups[last], gpu.groups[last].buckets[0])
    gpu.run(needs=12, until=lambda: any(task.kind is TaskKind.WARM for task in gpu.tasks()))
    gpu.run()
    assert gpu.notified[waiter] is None
    assert (len(last.instances[0].graphs), len(gpu.resident())) == (graphs, 2 - graphs)


def test_the_room_that_a_load_was_given_is_kept_for_it(gpu):
    first, second = gpu.load(10), gpu.load(10)
    waiter = gpu.page_for_load(load := gpu.begin_load(), 5)
    gpu.run()
    assert gpu.notified[waiter] is None
    for audit in (first, second) * 2:
        gpu.ask(audit)
        gpu.run()
        assert gpu.free() == 15
    assert endings(first) == endings(second) == ["answered"] * 2
    gpu.end_load(load)


def test_a_request_waits_for_a_load_that_has_its_room(gpu):
    old = gpu.load(20)
    gpu.page_for_load(load := gpu.begin_load(), 15)
    gpu.run()
    gpu.loading[load] = 20
    gpu.scheduler.release(load, gpu.now)
    gpu.ask(old)
    gpu.run()
    assert endings(old) == [None]
    del gpu.loading[load]
    gpu.add_engine(weights=20)
    gpu.end_load(load)
    gpu.run()
    assert (endings(old), gpu.resident()) == (["answered"], [0])


def test_an_engine_that_no_longer_fits_alone_fails_its_requests_and_can_come_back(gpu):
    first, _ = gpu.load(20), gpu.load(20)
    gpu.capacity = 15
    gpu.ask(first, 2)
    gpu.run()
    gpu.capacity = 25
    gpu.ask(first)
    gpu.run()
    assert endings(first) == ["failed", "failed", "answered"]


def test_an_engine_that_the_host_has_no_room_for_stays_and_another_goes(gpu):
    gpu.load(10), gpu.load(10)
    gpu.page_for_load(load := gpu.begin_load(), 5)
    gpu.end_page(*gpu.pages(), OutOfMemory("the host is full"))
    waiter = gpu.page_for_load(load, 5)
    gpu.run()
    assert (gpu.notified[waiter], gpu.resident()) == (None, [0])
    assert gpu.seen(Decline) == [Decline(0, "paging", "the host is full")]


def test_a_fault_in_a_move_ends_whoever_waits(gpu):
    first, _ = gpu.load(20), gpu.load(20)
    gpu.ask(first)
    waiter = gpu.page_for_load(gpu.begin_load(), 5)
    gpu.end_page(*gpu.pages(), DeviceFault("it broke"))
    assert (type(gpu.notified[waiter]), endings(first)) == (DeviceFault, ["failed"])


@pytest.mark.parametrize("seeds", range(0, 120, 60))
def test_every_request_is_answered_in_bounded_time_if_each_engine_fits_alone(seeds):
    assert sum(play(seed) for seed in range(seeds, seeds + 60)) > 1000


def play(seed):
    """Callers never stop, and work ends in any order. Return the number of page-ins."""
    print("seed", seed)
    draw = random.Random(seed)
    sizes = [draw.choice([0, 4, 10, 10, 17]) for _ in range(draw.randint(2, 6))]
    needs = draw.choice([0, 0, 3, 12])
    gpu = Gpu(max(sizes) + needs + draw.choice([0, 5, 20]))
    for size in sizes:
        limits = {"lanes": [1, 2], "graphs": [0, 4], "size_class": [0, 0, 1]}
        gpu.load(size, **{name: draw.choice(values) for name, values in limits.items()})
    priorities, asked, warming = draw.choice([[0], [0], [0, 1]]), {}, {}
    for step in range(600):
        audit = draw.choice(gpu.engines)
        group = gpu.groups[audit]
        if draw.random() < 0.5 and len(audit.unended) < 8:
            options = {"rows": draw.choice([1, 1, 6]), "priority": draw.choice(priorities)}
            asked[audit, *gpu.ask(audit, **options)] = step
        elif draw.random() < 0.05 and audit.unended:
            gpu.cancel(audit, draw.choice([*audit.unended]))
        elif draw.random() < 0.05 and not warming:
            warming[gpu.warm(audit, audit.instances[0], group, draw.choice(group.buckets))] = step
        if audit.revisits:
            gpu.revisit(audit)
        if work := gpu.work():
            gpu.end(draw.choice(work), needs)
        asked = {key: since for key, since in asked.items() if key[1] in key[0].unended}
        warming = {waiter: since for waiter, since in warming.items() if waiter in gpu.waiters}
        waiting = [*warming.values(), *(at for (_, r), at in asked.items() if not r.priority)]
        assert step - min(waiting, default=step) < 300, "it starves"
    gpu.run(needs)
    assert {ending for audit in gpu.engines for ending in endings(audit)} <= {
        "answered",
        "cancelled",
    }
    assert not any(gpu.notified.values())
    gpu.wind_up()
    return sum(audit.engine.counts.page_ins for audit in gpu.engines)


def test_requests_that_are_refused_together_page_nothing_in():
    gpu = Gpu(10)
    away, _ = gpu.load(10), gpu.load(10)
    assert away.paged_out
    away.engine.instances.unclaimed = CallbackError("a task failed")
    gpu.submit_all(away, gpu.groups[away], 1)
    assert not gpu.pages()
