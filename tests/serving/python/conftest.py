import sys
from importlib.util import find_spec

import pytest

runs = sys.platform == "linux" and find_spec("tritonclient") and find_spec("grpc")
collect_ignore_glob = [] if runs else ["*"]


@pytest.fixture
def anyio_backend(server_loop):
    """Only the command serves Python models, and it runs on these."""
    return server_loop


@pytest.fixture
def repository(tmp_path):
    from tests.serving.python.support import Folder

    return Folder(tmp_path / "models")
