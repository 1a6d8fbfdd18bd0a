"""The pytest plugin: a harness whose gates can fail the test."""

import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from trt_async.gates import RunReport, Verdict
from trt_async.gates.results import format_bytes
from trt_async.runtime.harness import Harness, open_harness

_MARKER = "trt_peak_memory"
_CONCLUDE = pytest.StashKey[Callable[[], Awaitable[list[str]]]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("trt-async").addoption(
        "--trt-backend",
        choices=["dry-run", "tensorrt"],
        default="dry-run",
        help="The backend of the trt_harness fixture. The default, dry-run, needs no GPU.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", f"{_MARKER}(bytes): fail if trt_harness ever has more device memory than this"
    )


@pytest.fixture(scope="session")
def trt_backend(pytestconfig: pytest.Config) -> str:
    """The backend that ``--trt-backend`` names."""
    return str(pytestconfig.getoption("--trt-backend"))


@pytest.fixture
async def trt_harness(
    request: pytest.FixtureRequest, anyio_backend: object, trt_backend: str, tmp_path: Path
) -> AsyncIterator[Harness]:
    """An open harness. It closes when the test's body ends, and a failed gate fails the test."""
    log, most = tmp_path / "trt-async.jsonl", _most_bytes(request.node)
    stack = AsyncExitStack()
    harness = await stack.enter_async_context(open_harness(log, backend=trt_backend))

    async def conclude() -> list[str]:
        del request.node.stash[_CONCLUDE]
        await stack.aclose()
        complaints = _complaints(harness.report().runs[0], most)
        return complaints and [*complaints, f"The log is {log}"]

    request.node.stash[_CONCLUDE] = conclude
    yield harness
    if _CONCLUDE in request.node.stash:  # The test never ran, or was no plain coroutine function.
        _fail_for(await conclude())


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    """A leak shows only once the harness has closed. Were that left to the fixture's teardown,
    the test would be reported as passed, with an error beside it."""
    test, conclude = pyfuncitem.obj, pyfuncitem.stash.get(_CONCLUDE, None)
    if conclude is None and pyfuncitem.get_closest_marker(_MARKER):
        pytest.fail(f"{_MARKER} needs the trt_harness fixture", pytrace=False)
    if conclude is None or not inspect.iscoroutinefunction(test):
        return (yield)

    @functools.wraps(test)
    async def judged(**fixtures: object) -> None:
        try:
            await test(**fixtures)
        except Exception as error:
            for complaint in await conclude():
                error.add_note(complaint)
            raise
        _fail_for(await conclude())

    pyfuncitem.obj = judged
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test


def _most_bytes(item: pytest.Item) -> int | None:
    marker = item.get_closest_marker(_MARKER)
    if marker is None:
        return None
    match [*marker.args, *marker.kwargs.values()]:
        case [int(most)] if most >= 0:
            return most
    pytest.fail(f"{_MARKER} takes one number of bytes, such as 64 << 20", pytrace=False)


def _complaints(report: RunReport, most: int | None) -> list[str]:
    complaints = [str(f) for f in report.findings if f.verdict is Verdict.FAILED]
    if most is not None and report.peak_bytes > most:
        complaints.append(
            f"device memory peaked at {format_bytes(report.peak_bytes)} "
            f"({report.peak_bytes:,} bytes), past {_MARKER}({most:_})"
        )
    return complaints


def _fail_for(complaints: list[str]) -> None:
    if complaints:
        pytest.fail("\n".join(complaints), pytrace=False)
