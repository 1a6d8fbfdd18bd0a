"""We answer the script as Triton does, apart from a short list of differences."""

import shutil

import pytest

from benchmarks import triton_environment
from tests.triton import record, servers
from tests.triton.differences import OURS, is_as_listed, listed_as
from tests.triton.script import CALLS

TRITON = record.read()


@pytest.fixture(scope="module")
def answers(server):
    return server.run_script()


def test_the_record_is_of_this_script():
    assert list(TRITON) == ["Triton", *CALLS]


def test_every_listed_difference_is_a_call_of_the_script():
    assert set(OURS) <= set(map(listed_as, CALLS))


@pytest.mark.parametrize("call", CALLS)
def test_our_answer_is_tritons_or_a_listed_difference(answers, call):
    if listed_as(call):
        assert answers[call] != TRITON[call], "we now agree, so take it off the list"
        assert is_as_listed(call, answers[call]), answers[call]
    else:
        assert answers[call] == TRITON[call]


@pytest.mark.skipif(not shutil.which("tritonserver"), reason="needs tritonserver on PATH")
@pytest.mark.skipif(not triton_environment.numpy_folder(), reason=triton_environment.ADVICE)
def test_real_triton_still_answers_as_recorded(tmp_path):
    with servers.triton(tmp_path) as server:
        assert server.run_script() == {call: TRITON[call] for call in CALLS}
