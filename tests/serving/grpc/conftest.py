from importlib.util import find_spec
from types import SimpleNamespace

import pytest

collect_ignore_glob = [] if find_spec("grpc_health") and find_spec("tritonclient") else ["*"]


@pytest.fixture(scope="package")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="package", autouse=True)
async def one_loop(anyio_backend):
    """gRPC may finish a closed channel's calls late, and raises if their loop has closed."""
    yield  # noqa: PT022 (anyio keeps the loop for as long as the fixture is suspended.)


@pytest.fixture(autouse=True)
def heap(monkeypatch):
    """The clients share this process's heap, so its server sees only what the test adds to this."""
    heap = SimpleNamespace(allocated=1 << 20)
    monkeypatch.setattr("trt_async.serving.heap.allocated", lambda: heap.allocated)
    return heap
