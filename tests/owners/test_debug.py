import ml_dtypes
import numpy as np
import pytest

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
