"""One inner pytest runs a user's suite, and each test here reads a part of its report."""

import xml.etree.ElementTree as ET

import pytest

from tests import models
from tests.support import python

SUITE = """
import numpy as np
import pytest
from trt_async.owners import AllocatorOwner

X = {"x": np.ones((2, 4), np.float32)}

@pytest.fixture
async def engine(trt_harness):
    async with await trt_harness.load("model.onnx", {"x": ((2, 4),) * 3}) as engine:
        yield engine

@pytest.fixture
def leaky(monkeypatch):
    monkeypatch.setattr(AllocatorOwner, "give_back", lambda *arguments: None)

async def test_sound(engine):
    assert (await engine.infer(X))["y"].sum() == 16

async def test_backend(trt_harness, trt_backend, pytestconfig):
    assert trt_harness.backend == trt_backend == pytestconfig.getoption("--trt-backend")

async def test_leak(leaky, engine):
    await engine.infer(X)

async def test_leak_and_own_failure(leaky, engine):
    assert 1 == 2, "my own"

def test_not_async(leaky, engine):
    pass

async def test_skipped(engine):
    pytest.skip()

class TestInAClass:
    @pytest.mark.trt_peak_memory(1 << 30)
    async def test_under_peak(self, engine):
        await engine.infer(X)

@pytest.mark.trt_peak_memory(100)
async def test_over_peak(engine):
    await engine.infer(X)

@pytest.mark.trt_peak_memory("1 GB")
async def test_bad_marker(trt_harness):
    pass

@pytest.mark.trt_peak_memory(100)
def test_marker_alone():
    pass
"""


def run_suite(folder, *options):
    """For each test, its bad or skipped phases with their text."""
    models.save(folder, models.DOUBLE)
    (folder / "test_suite.py").write_text(SUITE)
    (folder / "pytest.ini").write_text("[pytest]\naddopts = --strict-markers --junitxml=out.xml")
    arguments = ["-p", "trt_async.testing.plugin", f"--basetemp={folder / 'tmp'}", *options]
    done = python("-m", "pytest", *arguments, cwd=folder)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    results = {}
    for case in ET.parse(folder / "out.xml").iter("testcase"):
        results.setdefault(case.get("name"), {}).update({part.tag: part.text for part in case})
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_suite(tmp_path_factory.mktemp("suite"))


@pytest.fixture(params=["asyncio", "trio"])
def result(request, results):
    return lambda name: results[f"test_{name}[{request.param}]"]


def test_sound_tests_pass_and_skip_as_usual(result):
    assert result("sound") == result("backend") == result("under_peak") == {}
    assert list(result("skipped")) == ["skipped"]


def test_a_leak_is_a_failure_of_the_test_and_names_the_log(result):
    assert list(result("leak")) == ["failure"]
    assert "ledger/leak: allocation" in result("leak")["failure"]
    assert "trt-async.jsonl" in result("leak")["failure"]


def test_the_tests_own_failure_comes_first_with_the_findings_attached(result):
    [(phase, text)] = result("leak_and_own_failure").items()
    assert phase == "failure"
    assert text.index("AssertionError: my own") < text.index("ledger/leak")


def test_a_synchronous_test_is_judged_at_teardown(result):
    assert "ledger/leak" in result("not_async")["error"]


def test_the_marker_fails_a_test_that_peaks_too_high(result):
    assert "past trt_peak_memory(100)" in result("over_peak")["failure"]


def test_a_marker_that_could_never_fail_is_refused(result, results):
    assert "one number of bytes" in result("bad_marker")["error"]
    assert "needs the trt_harness fixture" in results["test_marker_alone"]["failure"]


def test_the_option_picks_the_backend(backend, tmp_path):
    results = run_suite(tmp_path, f"--trt-backend={backend}", "-k", "test_backend or test_sound")
    assert list(results.values()) == [{}] * 4
