"""Whatever the bytes, the reader, the gates and the reports give an answer or an InvalidLog."""

import gzip
import io
import json
import os
import tracemalloc
from random import Random
from typing import get_args

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import inspect

from tests.gates.stories import healthy_sequences, play
from tests.logs.samples import made
from trt_async import InvalidLog
from trt_async.analysis.comparison import Limits, compare
from trt_async.analysis.profile import profile_logs
from trt_async.analysis.trace import Trace
from trt_async.events import AnyEvent, Checkpoint
from trt_async.events.latency import CAUSES
from trt_async.events.writer import encode

page = pytest.importorskip("trt_async.analysis.page")

fuzz = settings(
    max_examples=int(os.environ.get("TRT_ASYNC_FUZZ", "30")),
    deadline=30_000,
    suppress_health_check=list(HealthCheck),
)

ODD = [0, 1, 2, -1, 2**63 - 1, 10**30, 1e11, 1e308, 0.5, "", "ok", "<b>", None, True, [], [0], {}]


@pytest.fixture
def survives(log, cli, monkeypatch):
    monkeypatch.setattr(page, "get_plotlyjs", str)

    def read(data):
        log.write_bytes(data)
        trace = Trace(traced := io.BytesIO())
        tracemalloc.start()
        try:
            report, profiles = profile_logs([log], also=trace.add)
        except InvalidLog:
            assert cli("check", log).code == cli("explain", log).code == 2
            return
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < 20 << 20
        trace.close()
        assert "traceEvents" in json.loads(traced.getvalue())
        assert json.loads(report.to_json())["verdict"] == report.verdict
        assert f"<title>trt-async report: {report.verdict}" in page.render(report, profiles)
        assert json.loads(compare(log, log, Limits(0, 0, 0, 0)).to_json())["regressions"] == []
        assert cli("report", log).code == 0
        for options in ([], ["--request", 1]):
            assert cli("explain", log, *options).code in (0, 2)
            if explanation := cli("explain", log, *options, "--json").out:
                causes = json.loads(explanation)["causes"]
                assert set(causes) == set(CAUSES)
                assert all(seconds is None or seconds >= 0 for seconds in causes.values())

    return read


@fuzz
@given(st.lists(st.binary() | st.sampled_from([b'{"event":"trt.', b"\n", b"\x1f\x8b", b"[" * 99])))
def test_noise(survives, parts):
    survives(b"".join(parts))


@fuzz
@given(st.booleans(), st.randoms(use_true_random=False), st.lists(st.binary(), max_size=5))
def test_a_real_log_with_bytes_changed(survives, real, zipped, random, patches):
    data = bytearray(gzip.compress(real) if zipped else real)
    for patch in patches:
        at = random.getrandbits(16) % len(data)
        data[at : at + random.choice([0, len(patch), 200])] = patch
    survives(data)


@fuzz
@given(st.integers(0, 2**32))
@pytest.mark.parametrize("sequences", [False, True])
def test_a_real_log_with_values_changed_and_lines_moved(survives, real, sequences, seed):
    random = Random(seed)
    data = encode(play(healthy_sequences).events) if sequences else real
    lines = [json.loads(line) for line in data.splitlines()]
    for _ in range(random.randrange(8)):
        lines.insert(random.randrange(len(lines)), dict(random.choice(lines)))
        lines.pop(random.randrange(len(lines)))
    for seq, line in enumerate(lines, 1):  # With no holes, the gates take it all as true.
        line["seq"] = seq
    for line in random.choices(lines, k=random.randrange(30)):
        line[random.choice(list(line))] = random.choice(ODD)
    survives("\n".join(map(json.dumps, lines)).encode())


def invent(kind, random):
    """A value of the right type, with ids small enough to meet each other."""
    match kind:
        case inspect.StructType():
            return kind.cls(**{field.name: invent(field.type, random) for field in kind.fields})
        case inspect.UnionType():
            return invent(random.choice(kind.types), random)
        case inspect.VarTupleType():
            length = random.choice([0, 1, 1, 1, 2])  # Often equal, as an execution's should be.
            length = max(length, kind.min_length or 0) * (3 if kind.max_length else 1)
            return tuple(invent(kind.item_type, random) for _ in range(length))
        case inspect.IntType():
            return random.choice(
                [0, 1, 1, 1, 1, 2, 2, 3, kind.le or 10**400, -1 if kind.ge is None else kind.ge]
            )
        case inspect.FloatType():
            return random.choice([0, 0.5, kind.le or 1e308])
        case inspect.LiteralType():
            return random.choice(kind.values)
        case inspect.EnumType():
            return random.choice(list(kind.cls)[: random.choice([1, None])])
        case inspect.StrType():
            return random.choice(["", "x", "[/]<\x1b"])
        case inspect.BoolType():
            return random.random() < 0.5
        case inspect.DictType():
            keys = random.sample(["x", "[/]<\x1b"], random.randrange(3))
            return {key: invent(kind.value_type, random) for key in keys}
    return None


KINDS = inspect.multi_type_info(get_args(AnyEvent))


@fuzz
@given(st.integers(0, 2**32))
def test_well_formed_events_in_no_sensible_order(survives, seed):
    random = Random(seed)
    events = [invent(kind, random) for kind in random.choices(KINDS, k=150)]
    run = made(
        *(msgspec.structs.replace(e, format=1) if hasattr(e, "format") else e for e in events)
    )
    if seed % 2:
        run = [Checkpoint(tuple(run[:40]), run="a", seq=40), *run[40:]]
    survives(encode(run))
