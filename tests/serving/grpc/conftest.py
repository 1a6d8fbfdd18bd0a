from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("grpc_health") and find_spec("tritonclient") else ["*"]


@pytest.fixture
def anyio_backend():
    return "asyncio"
