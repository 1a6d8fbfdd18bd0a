import itertools
from types import SimpleNamespace

import pytest

import trt_async
from tests.gates.stories import explode, unguarded
from trt_async import owners
from trt_async.events import LIFECYCLE, BuildProgressed, CallbackFailed, LayerTimed, Logged, Step
from trt_async.owners.journal import describe, scrub
from trt_async.owners.scope import Scope
from trt_async.testing import Scenario

KINDS = {
    "allocator": lambda s: owners.AllocatorOwner(s.journal, s.memory),
    "output": lambda s: owners.OutputOwner(s.allocator, {}),
    "debug": lambda s: owners.DebugOwner(s.journal, s.memory),
    "selector": lambda s: owners.SelectorOwner(s.journal),
    "logger": lambda s: owners.LoggerOwner(s.journal),
    "errors": lambda s: owners.ErrorOwner(s.journal),
    "profiler": lambda s: owners.ProfilerOwner(s.journal),
    "progress": lambda s: owners.ProgressOwner(s.journal),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_owner_follows_the_one_table_and_records_each_step(kind):
    s = Scenario()
    for steps in itertools.product(Step, repeat=4):
        owner = KINDS[kind](s)
        for step in steps:
            before, status = owner.state, getattr(owner, step)()
            assert status == ("ok" if (before, step) in LIFECYCLE else "invalid-state")
            assert owner.state == LIFECYCLE.get((before, step), before)
            assert (s.journal.events[-1].step, s.journal.events[-1].status) == (step, status)


@pytest.mark.parametrize("kind", KINDS)
def test_no_callback_raises_into_tensorrt_and_the_exception_is_kept(kind):
    s = Scenario()
    owner = s.attach(KINDS[kind](s))
    assert owner.callbacks()
    for name in owner.callbacks():
        getattr(owner, name)()  # With its arguments missing.
        with pytest.raises(trt_async.CallbackError) as caught:
            owner.raise_pending()
        assert isinstance(caught.value.__cause__, TypeError)
        with pytest.raises(trt_async.CallbackError), Scope():
            getattr(owner, name)()
    assert owner.in_flight == 0


def test_an_owner_is_not_attached_on_a_line_that_lacks_it():
    owner = owners.SelectorOwner(Scenario("rtx").journal)
    assert (owner.attach(), owner.state) == ("not-supported", "created")
    with pytest.raises(trt_async.Unavailable, match="IAlgorithmSelector"):
        owner.require_attach()


def test_an_attach_that_fails_half_way_is_undone():
    s, place = Scenario(), []
    listener = owners.DebugOwner(s.journal, s.memory)
    socket = SimpleNamespace(
        install=lambda: explode(place.append(listener.id)),
        remove=place.clear,
        occupant=lambda: sum(place),
    )
    assert (listener.attach(socket), place, s.failed) == ("runtime-error", [], set())


def test_the_steps_do_not_raise_even_if_the_whole_socket_does():
    owner = owners.LoggerOwner(Scenario().journal)
    socket = SimpleNamespace(install=explode, remove=explode, occupant=explode, methods=())
    assert owner.attach(socket) == "runtime-error"
    socket.install = list
    assert (owner.attach(socket), owner.detach()) == ("ok", "runtime-error")


def test_foreign_text_loses_its_addresses_and_cannot_break_the_guard():
    class Unspeakable(Exception):
        __str__ = explode

    assert scrub("at 0x7f00deadbeef \udc80") == "at <address> ?"
    assert describe(Unspeakable()) == "Unspeakable"


def test_errors_reach_the_scope_that_caused_them_and_no_other():
    s = Scenario()
    logger, errors = (s.attach(KINDS[kind](s)) for kind in ("logger", "errors"))
    with Scope() as scope:
        logger.log("debug", "chatter")
        logger.log("error", "bad plan")
        errors.report_error("invalid_argument", "bad shape")
        assert [error.code for error in errors.errors] == ["invalid_argument"]
    assert (scope.messages, errors.errors) == (["bad plan", "bad shape"], [])
    assert [event.message for event in s.events if isinstance(event, Logged)] == ["bad plan"]


def test_layer_times_belong_to_the_request_that_ran():
    s = Scenario()
    with s.engine("e"), s.request():
        s.call(s.attach(KINDS["profiler"](s)), "report_layer_time", "conv", 1.5)
    [timed] = [event for event in s.events if isinstance(event, LayerTimed)]
    assert (timed.engine, timed.request, timed.layer, timed.ms) == (1, 1, "conv", 1.5)


def test_cancelling_stops_a_build_at_its_next_step():
    s = Scenario()
    progress = s.attach(KINDS["progress"](s))
    progress.phase_start("tactics", None, 2)
    assert progress.step_complete("tactics", 0)
    progress.cancel.set()
    assert not progress.step_complete("tactics", 1)
    steps = [(e.state, e.done, e.steps) for e in s.events if isinstance(e, BuildProgressed)]
    assert steps == [("started", 0, 2), ("stepped", 1, 2), ("cancelled", 2, 2)]


def test_an_escaped_exception_fails_the_run_even_if_its_owner_is_unknown():
    with Scenario() as s:
        s.emit(CallbackFailed(99, "notify_shape", "RuntimeError: boom", escaped=True))
    assert s.failed == {"lifecycle/no-throw"}


def test_an_interface_whose_only_callback_raised_was_used():
    with Scenario() as s:
        profiler = s.attach(unguarded(owners.ProfilerOwner, "report_layer_time")(s.journal))
        assert not s.call(profiler, "report_layer_time", "conv", 1.5)
    assert [str(error) for error in s.exceptions] == ["boom"]
    assert (s.failed, s.report.interfaces["IProfiler"].shown) == ({"lifecycle/no-throw"}, "dry-run")
