import pytest

import trt_async
from trt_async.events import Allocated, OutputRequested
from trt_async.owners import OutputRequest
from trt_async.testing import Scenario


def test_a_request_copies_its_shape_and_defaults_the_rest():
    shape = [2, 3]
    request = OutputRequest.reallocate("y", 24, 256, shape)
    shape.append(4)
    assert (request.kind, request.shape, request.rank) == ("reallocate", (2, 3), 2)
    assert (request.reason, request.has_memory, request.has_stream) == ("", False, False)
    assert OutputRequest.reallocate("y", 0, 1, None).rank == 0
    told = OutputRequest("notify", "y", shape=[1] * 8)
    assert (told.size, told.alignment, told.rank) == (0, 0, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("reallocate", " ", 8, 8), "needs a tensor name"),
        (("reallocate", None, 8, 8), "needs a tensor name"),
        (("reallocate", "y", -1, 8), "negative size"),
        (("reallocate", "y", 8, 0), "power of two"),
        (("reallocate", "y", 8, 24), "power of two"),
        (("notify", "y", 0, 0, [1] * 9), "rank 9"),
        (("notify", "y", 8), "no size or alignment"),
        (("free", "y"), "kind is"),
    ],
)
def test_a_bad_request_is_refused_by_name(arguments, message):
    with pytest.raises(trt_async.InvalidInput, match=message):
        OutputRequest(*arguments)


def test_a_buffer_is_reused_until_it_is_too_small_and_freed_with_its_owner():
    with Scenario() as s:
        outputs = s.outputs(y="float32")
        for rows in (4, 0, 2, 8):
            with s.request(outputs):
                assert s.reallocate(outputs, "y", 4 * rows)
                outputs.notify_shape("y", (rows,))
                assert outputs.result("y")[1] == (rows,)
    assert [event.size for event in s.events if isinstance(event, Allocated)] == [16, 32]
    assert (s.verdict, s.report.peak_bytes, s.report.live_bytes) == ("passed", 32, 0)


def test_a_refused_buffer_is_null_and_the_owner_works_afterwards():
    with Scenario(memory_limit=100) as s:
        outputs = s.outputs(y="int8")
        answers = [s.reallocate(outputs, "y", size) for size in (50, 101, 100)]
    statuses = [event.status for event in s.events if isinstance(event, OutputRequested)]
    assert (answers, statuses) == ([True, False, True], ["ok", "out-of-memory", "ok"])
    assert s.verdict == "passed"


@pytest.mark.parametrize(
    ("shape", "message"), [(None, "no shape"), ((-1,), "negative"), ((5,), "needs 20 bytes")]
)
def test_a_shape_that_is_missing_negative_or_too_large_is_an_error(shape, message):
    s = Scenario()
    outputs = s.outputs(y="float32")
    with s.request(outputs):
        outputs.notify_shape("y", (0,))
    with s.request(outputs):
        s.reallocate(outputs, "y", 16)
        if shape:
            outputs.notify_shape("y", shape)
        with pytest.raises(trt_async.InferenceError, match=message):
            outputs.result("y")
