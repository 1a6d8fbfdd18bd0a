import ml_dtypes
import numpy as np
import pytest

from trt_async.owners import DebugOwner
from trt_async.testing import Scenario

pytestmark = pytest.mark.filterwarnings("error")


def trace_of(tensors, location="host", handler=None, **wishes):
    with Scenario() as s:
        listener = s.listener(handler)
        with s.request(listener, **wishes) as trace:
            for name, values in tensors.items():
                s.tensor(listener, name, values, location)
    return s, trace


@pytest.mark.parametrize("location", ["host", "device"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_tensor_is_summarised_wherever_it_arrives(location, dtype):
    values = np.array([[-2, np.nan, 3], [np.inf, -np.inf, 0]], dtype)
    s, trace = trace_of({"x": values}, location)
    [seen] = trace.tensors
    assert (seen.dtype, seen.shape, seen.location) == (np.dtype(dtype).name, (2, 3), location)
    assert (seen.minimum, seen.maximum, seen.nans, seen.infs) == (-2, 3, 1, 2)
    assert s.verdict == "passed"


@pytest.mark.parametrize("location", ["host", "device"])
@pytest.mark.parametrize(
    ("values", "summary"),
    [
        (np.empty((0, 4), np.float32), (None, None, 0)),
        (np.int64(7), (7, 7, 0)),
        (np.array([True, False]), (0, 1, 0)),
        (np.array([0x7F800001], np.uint32).view(np.float32), (None, None, 1)),  # Signalling.
        (np.append(np.zeros(2 << 20, np.float16), np.float16([np.nan, 5])), (0, 5, 1)),
    ],
)
def test_odd_tensors_are_summarised_too(values, summary, location):
    s, trace = trace_of({"x": values}, location)
    assert [(seen.minimum, seen.maximum, seen.nans) for seen in trace.tensors] == [summary]
    assert (s.verdict, s.exceptions) == ("passed", [])


def test_the_first_bad_tensor_is_named():
    assert trace_of({"a": [1.0], "b": [np.inf], "c": [np.nan]})[1].first_bad.tensor == "b"
    assert trace_of({"a": [1.0]})[1].first_bad is None


@pytest.mark.parametrize("location", ["host", "device"])
def test_copies_are_the_callers_own_and_stop_at_the_byte_cap(location):
    tensors = {
        name: np.arange(n, dtype=np.uint8) for name, n in zip("abcd", [60, 60, 40, 1], strict=True)
    }
    s, trace = trace_of(tensors, location, copy=["a", "b", "c", "typo"], max_bytes=100)
    assert (list(trace.copies), trace.too_large, trace.missing) == (["a", "c"], ["b"], ["typo"])
    assert [seen.copied for seen in trace.tensors] == [True, False, True, False]
    assert trace.copies["a"].flags.owndata
    np.testing.assert_array_equal(trace.copies["a"], tensors["a"])
    assert s.verdict == "passed"


def test_a_handler_cannot_write_to_tensorrts_memory():
    s, _ = trace_of({"x": [1.0]}, handler=lambda seen, view: view.fill(0))
    assert "read-only" in str(s.exceptions[0])


def test_a_chain_of_exceptions_does_not_keep_the_view():
    def inspect(view):
        raise KeyError

    def handler(seen, view):
        try:
            inspect(view)
        except KeyError as error:
            raise ValueError from error

    s, _ = trace_of({"x": [1.0]}, handler=handler)
    assert (s.verdict, len(s.exceptions)) == ("passed", 1)


def test_a_packed_type_is_recorded_and_not_read():
    with Scenario() as s:
        listener = s.listener()
        with s.request(listener) as trace:
            s.call(listener, "process_debug_tensor", 0, "device", "int4", (8,), "x", 0)
    assert (trace.tensors[0].status, s.verdict) == ("not-supported", "passed")


def test_a_tensor_that_could_not_be_read_fails_the_gate():
    with Scenario() as s:
        s.call(s.listener(), "process_debug_tensor", 1, "device", np.dtype("f4"), (8,), "x", 0)
    assert s.failed == {"debug/borrowed-tensor"}


def blamed(tensors, sources=None, **outputs):
    """``sources`` has, for each tensor, the one-letter names of those that its layer reads."""
    with Scenario() as s:
        listener = s.attach(DebugOwner(s.journal, s.memory, sources=sources))
        with s.request(listener) as trace:
            for name, value in tensors.items():
                s.tensor(listener, name, [0.0, value])
    trace.outputs = {name: np.array([0.0, value]) for name, value in outputs.items()}
    return trace.first_bad and trace.first_bad.tensor


INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("tensors", "sources", "y", "culprit"),
    [
        pytest.param({"m": -INF}, {"y": "m"}, 1, None, id="a mask"),
        pytest.param({"m": -INF, "a": INF}, {"y": "ma"}, 1, "a", id="a hidden overflow"),
        pytest.param({"m": -INF, "a": NAN}, None, NAN, "a", id="no account of the layers"),
        pytest.param({"a": -INF, "b": -INF}, None, -INF, "a", id="no account, and only -Inf"),
        pytest.param({"m": -INF, "a": INF}, {"y": "ma"}, NAN, "a", id="mask plus overflow"),
        pytest.param({"m": -INF, "a": -INF}, {"y": "ma"}, NAN, "a", id="mask plus -Inf"),
        pytest.param({"m": -INF, "a": -INF}, {"a": "m", "y": "a"}, NAN, "m", id="a harmful mask"),
        pytest.param({"m": -INF, "a": 1}, {"a": "m", "y": "am"}, NAN, "y", id="a fused mask"),
        pytest.param(
            {"a": NAN, "b": 1, "c": -INF}, {"b": "a", "c": "b", "y": "c"}, NAN, "c", id="mended"
        ),
        pytest.param({"a": -INF}, {"u": "a", "y": "u"}, NAN, "a", id="an undelivered tensor"),
        pytest.param({"a": NAN, "b": NAN}, {"b": "", "y": "b"}, NAN, "a", id="read by a branch"),
        pytest.param({"a": NAN}, {"u": "a"}, NAN, "a", id="an output under another name"),
    ],
)
def test_blame_goes_to_the_tensor_that_spoiled_the_output(tensors, sources, y, culprit):
    assert blamed(tensors, sources, y=y) == culprit


def test_an_output_that_is_a_mask_does_not_hide_one_that_is_nan():
    assert blamed({"m": -INF, "a": NAN}, {"z": "m", "y": "a"}, z=-INF, y=NAN) == "a"
