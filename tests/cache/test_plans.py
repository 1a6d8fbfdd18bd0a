"""Plans and timings, from TensorRT-RTX's real builder, which needs no GPU."""

import threading
from dataclasses import replace

import pytest

from tests.cache.test_loading import change_one_byte, external  # noqa: F401
from trt_async import InvalidModel
from trt_async.backends.nvidia import building
from trt_async.backends.nvidia.caching import with_plan
from trt_async.backends.nvidia.library import find_library
from trt_async.cache.entries import StoredEntries
from trt_async.cache.store import Store
from trt_async.events import BuildProgressed, Line
from trt_async.models.files import identify
from trt_async.models.options import LoadOptions
from trt_async.owners import Journal
from trt_async.owners.scope import Scope

pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def obtain(external, cache):  # noqa: F811
    """Return the plan, whether it was built, and what the cache said."""

    def run(use=bytes, **options):
        library, file, events, said = find_library(), identify(external), [], []
        files, report = [file.path, *file.weights], lambda *words: said.append(words[:2])
        entries = StoredEntries(Store(cache), ["a GPU"], files, threading.Event(), report)
        given = replace(LoadOptions(max_batch=4, cache=entries), **options)
        with Scope(phase="load"):
            plan = with_plan(library, Journal(events.append, Line.RTX), file, given, use)
        return plan, any(isinstance(event, BuildProgressed) for event in events), said

    return run


def test_a_plan_is_built_once_and_again_when_a_weight_changes(obtain, external):  # noqa: F811
    plan, *first = obtain()
    assert first == [True, [("plan", "miss")]]
    assert obtain() == (plan, False, [("plan", "hit")])
    assert obtain(max_batch=8)[1]
    change_one_byte(external.with_name("w"))
    assert obtain()[1:] == (True, [("plan", "miss")])


def test_a_plan_that_tensorrt_will_not_load_is_built_again(obtain):
    def refuse_once(plan):
        if refusals:
            raise refusals.pop()

    obtain()
    refusals = [InvalidModel("it is for another GPU")]
    assert obtain(refuse_once)[1:] == (True, [("plan", "hit"), ("plan", "damaged")])


def test_lines_10_and_11_carry_their_timings_from_one_build_to_the_next(obtain, monkeypatch):
    """RTX has the same calls but times nothing, so this stands in for the cache's content."""
    library, begun_with = find_library(), []

    class Timings:
        def __init__(self, config, data):
            begun_with.append(bytes(data))

        def serialize(self):
            return begun_with[-1] + b"+"

    monkeypatch.setattr(library, "line", Line("10"))
    monkeypatch.setattr(building, "_workspace", lambda asked: 1 << 30)  # There may be no GPU.
    config = library.trt.IBuilderConfig
    monkeypatch.setattr(config, "create_timing_cache", lambda *given: Timings(*given))
    monkeypatch.setattr(config, "set_timing_cache", lambda *given: begun_with[-1] != b"++")
    for most in (2, 4, 8):
        said = obtain(max_batch=most)[2]
    assert begun_with == [b"", b"+", b"++", b""]
    assert ("timings", "damaged") in said
