"""The selector, against objects with just the members that the 10.16 binding gives them."""

import enum

import numpy as np
import pytest

import trt_async
from trt_async.events import AlgorithmSeen, AlgorithmsOffered, TensorLayout
from trt_async.testing import Scenario

DataType = enum.Enum("DataType", ["FLOAT", "HALF"])


class Build:
    """Lends objects that may not be touched once the callback has returned."""

    def __init__(self):
        self.lending = True

    def lend(build, **members):
        class Lent:
            def __getattr__(self, name):
                assert build.lending, "used after the callback"
                return members[name]

        return Lent()

    def dims(build, *axes):
        class Dims:  # No tuple: it has a length and items, and no more.
            def __len__(self):
                return len(axes)

            def __getitem__(self, index):
                assert build.lending, "used after the callback"
                return axes[index]

        return Dims()

    def context(self):
        # A tensor that has no dimensions gives an empty list.
        shapes = [[self.dims(n, 8) for n in (1, 4, 16)], [], [self.dims(2)] * 3]
        return self.lend(name="conv", num_inputs=2, num_outputs=1, get_shape=shapes.__getitem__)

    def algorithm(self, tactic):
        facts = {"dtype": DataType.HALF, "vectorized_dim": 1, "components_per_element": 8}
        infos = [self.lend(strides=self.dims(index, 1), **facts) for index in range(3)]
        return self.lend(
            get_algorithm_io_info=infos.__getitem__,
            algorithm_variant=self.lend(implementation=2147483657, tactic=tactic),
            timing_msec=0.25,
            workspace_size=1 << 33,
        )


def select(handler):
    s, build = Scenario(), Build()
    selector = s.selector(handler)
    kept = selector.select_algorithms(build.context(), [build.algorithm(t) for t in (5, 6, 7)])
    build.lending = False
    return s, selector, kept


def test_every_part_is_copied_while_it_is_lent(log):
    build = Build()
    with Scenario() as s:
        s.selector().report_algorithms([build.context()], [build.algorithm(-(2**63))])
        build.lending = False
    s.save(log)
    [seen] = [event for event in trt_async.read(log) if isinstance(event, AlgorithmSeen)]
    assert (seen.layer, seen.inputs, seen.outputs) == ("conv", 2, 1)
    assert seen.shapes == (((1, 8), (4, 8), (16, 8)), (), ((2,),) * 3)
    assert seen.layouts[2] == TensorLayout("HALF", "", (2, 1), 1, 8)
    assert (seen.implementation, seen.tactic) == ("2147483657", str(-(2**63)))
    assert (seen.timing_ms, seen.workspace, s.verdict) == (0.25, 1 << 33, "passed")


def test_with_no_handler_every_choice_is_kept():
    assert select(None)[2] == [0, 1, 2]


@pytest.mark.parametrize("answer", [[2, 0], (2, 0, 2, 0, 2), np.array([2, 0])])
def test_a_handler_narrows_the_choice_from_copies_that_it_may_keep(answer):
    copies = []
    s, _, kept = select(lambda choices: copies.extend(choices) or answer)
    assert (kept, {type(index) for index in kept}) == ([2, 0], {int})
    assert [copy.tactic for copy in copies] == ["5", "6", "7"]
    [offer] = [event for event in s.events if isinstance(event, AlgorithmsOffered)]
    assert (offer.offered, offer.kept) == (3, 2)


@pytest.mark.parametrize("answer", [[], [3], [-1], None, ["0"]])
def test_an_answer_that_the_binding_would_misread_never_reaches_it(answer):
    _, selector, kept = select(lambda choices: answer)
    assert len(kept) == 0
    with pytest.raises(trt_async.CallbackError):
        selector.raise_pending()
