from importlib.util import find_spec

import pytest

from tests.serving.clock import Clock

collect_ignore_glob = [] if find_spec("starlette") and find_spec("prometheus_client") else ["*"]


@pytest.fixture
def clock(monkeypatch):
    """The server's deadlines pass only when the test moves this."""
    clock = Clock()
    monkeypatch.setattr("trt_async.serving.clock.now", clock.now)
    monkeypatch.setattr("trt_async.serving.clock.sleep", clock.sleep)
    return clock
