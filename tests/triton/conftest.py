from importlib.util import find_spec

import pytest

_NEEDED = ("geventhttpclient", "grpc", "grpc_health", "starlette", "tritonclient")
collect_ignore_glob = [] if all(map(find_spec, _NEEDED)) else ["*"]


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    from tests.triton import servers

    with servers.ours(tmp_path_factory.mktemp("ours")) as server:
        yield server
