"""Which shapes have graphs, as the traffic changes."""

import random

from tests.scheduling.simulation import make_group
from trt_async.scheduling import actions
from trt_async.scheduling.actions import TaskKind


def run(sim, audit, groups):
    for group in groups:
        sim.submit(audit, group)
        sim.settle()


def having_graphs(audit, groups):
    return [i for i, group in enumerate(groups) if group.buckets[0] in audit.instances[0].graphs]


def test_new_favourites_take_the_place_of_old_ones_however_popular_those_were(sim):
    audit, groups = sim.add_engine(graphs=4), [make_group(1) for _ in range(8)]
    run(sim, audit, groups[:4] * 3)
    for group in groups[:4]:
        group.buckets[0].uses = 10**9
    run(sim, audit, groups[4:] * 200)
    assert having_graphs(audit, groups) == [4, 5, 6, 7]
    assert len(sim.seen(actions.Evicted)) == 4


def test_more_shapes_than_places_in_equal_use_do_not_thrash(sim):
    for count in (5, 8, 100):
        audit, groups = sim.add_engine(graphs=4), [make_group(1) for _ in range(count)]
        run(sim, audit, random.Random(count).choices(groups, k=3000))
        assert len(having_graphs(audit, groups)) == 4
    assert sim.seen(actions.Evicted) == []


def test_a_scan_of_rare_shapes_evicts_nothing(sim):
    audit, groups = sim.add_engine(graphs=2), [make_group(1) for _ in range(2)]
    run(sim, audit, groups * 3 + [make_group(1) for _ in range(2000)])
    assert having_graphs(audit, groups) == [0, 1]


def test_batches_are_padded_and_served_while_their_own_bucket_compiles(sim):
    audit, group = sim.add_engine(graphs=4), make_group(1, 2, 4)
    sim.get_ready(audit, group)

    def one_request():
        sim.submit(audit, group)
        sim.finish(batch := sim.batches()[0])
        return batch.bucket.rows

    assert [one_request() for _ in range(3)] == [4, 4, 4]
    sim.end_task(*sim.tasks())
    assert [task.kind for task in sim.tasks()] == [TaskKind.COMPILE]
    assert one_request() == 4
    sim.settle()
    assert one_request() == 1


def test_a_new_instance_opens_with_the_graphs_that_were_made_at_load(sim):
    audit, group = sim.add_engine(lanes=2, graphs=4), make_group(1, 2, 4)
    sim.get_ready(audit, group)
    sim.grow(audit)
    sim.settle()
    assert [each.graphs for each in audit.instances] == [{group.buckets[-1]}] * 2


def test_a_plain_enqueue_is_not_padded_for_a_graph_that_will_not_come(sim):
    audit, group, other = sim.add_engine(graphs=1), make_group(1, 2, 4), make_group(1)
    sim.get_ready(audit, group)
    run(sim, audit, [other] * 100 + [group] * 6)
    assert [batch.bucket.rows for batch in sim.seen(actions.Run)[-6:]] == [4, 4, 4, 1, 1, 1]
