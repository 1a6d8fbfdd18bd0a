import sys
from importlib.util import find_spec

import pytest

from tests.serving.clock import Clock

collect_ignore_glob = [] if find_spec("starlette") and find_spec("prometheus_client") else ["*"]


@pytest.fixture(autouse=True)
def no_tracer(monkeypatch):
    """The sample in docs/tracing.md leaves a provider in its process, which turns bundles off."""
    if trace := sys.modules.get("opentelemetry.trace"):
        monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)


@pytest.fixture
def clock(monkeypatch):
    """The server's deadlines pass only when the test moves this."""
    clock = Clock()
    monkeypatch.setattr("trt_async.serving.clock.now", clock.now)
    monkeypatch.setattr("trt_async.serving.clock.sleep", clock.sleep)
    return clock


@pytest.fixture(params=["asyncio", "uvloop"])
def server_loop(request, caplog):
    """An ``anyio_backend`` for each loop that the command may run on, which must log no error."""
    pytest.importorskip(request.param)
    yield "asyncio", {"use_uvloop": request.param == "uvloop"}
    assert [r.getMessage() for r in caplog.get_records("call") if r.name == "asyncio"] == []
