import json

import pytest

import trt_async
from tests.gates.stories import STORIES, healthy, play
from tests.support import command, python
from trt_async.events import Allocated, Interface
from trt_async.testing import Scenario


@pytest.mark.parametrize(("story", "code"), [(healthy, 0), (STORIES["ledger/leak"][0], 1)])
def test_the_check_command_reads_a_saved_scenario(story, code, log):
    s = play(story)
    s.save(log)
    done = command("check", log, "--json")
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["verdict"], answer["runtime_proof"]) == (code, s.verdict, False)


def test_saving_appends(log):
    first, second = play(healthy), play(healthy)
    first.save(log)
    second.save(log)
    assert list(trt_async.read(log)) == first.events + second.events


def test_a_log_that_cannot_be_written_is_an_error(tmp_path):
    with pytest.raises(trt_async.InvalidLog, match="cannot write"):
        Scenario().save(tmp_path / "missing" / "run.jsonl")


def test_streams_are_numbered_as_they_are_named():
    s = Scenario()
    for name in ("b", "default", "a", "b", None):
        s.allocate(8, on=name)
    assert [e.stream for e in s.events if isinstance(e, Allocated)] == [1, 0, 2, 1, None]
    assert s.streams == {"default": 0, "b": 1, "a": 2}


def test_on_line_8_the_allocator_is_the_synchronous_one():
    s = play(lambda s: s.free(s.allocate(8)), line="8")
    assert (s.verdict, s.report.interfaces[Interface.GPU_ALLOCATOR].callbacks) == ("passed", 1)


def test_a_scenario_in_which_nothing_happens_does_not_pass():
    assert Scenario().end().verdict == "inconclusive"


@pytest.mark.parametrize(
    ("move", "message"),
    [
        (lambda s: s.use(s.allocate(101)), "was its allocation refused"),
        (lambda s: s.free(1234), "expected a block"),
        (lambda s: s.call(s.allocator, "malloc"), "allocate, deallocate"),
        (lambda s: s.listener(fault="lost"), "fault is one of"),
        (lambda s: s.tensor(s.listener(), "x", [1], "disk"), "location is"),
        (lambda s: s.tensor(s.listener(), "x", ["text"]), "numbers"),
        (lambda s: s.choose(s.selector(), "conv", {}), "at least one tactic"),
        (lambda s: s.choose(s.selector(), "conv", {1: 1}, "name"), "without is one of"),
        (lambda s: s.end() and s.allocate(8), "has ended"),
        (lambda s: Scenario("9"), "a line is one of"),
    ],
)
def test_a_mistake_in_the_script_itself_is_an_error(move, message):
    with pytest.raises(trt_async.Error, match=message):
        move(Scenario(memory_limit=100))


def test_importing_it_needs_neither_pytest_nor_a_backend():
    done = python("-c", "import sys, trt_async.testing; print(*sys.modules)")
    assert "trt_async.testing" in done.stdout.split()
    assert not {"pytest", "onnxruntime", "tensorrt", "cuda"} & set(done.stdout.split())
