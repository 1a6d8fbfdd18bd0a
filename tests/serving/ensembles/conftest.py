from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("tritonclient") and find_spec("grpc") else ["*"]


@pytest.fixture
def repository(tmp_path):
    from tests.serving.ensembles.support import Folder

    return Folder(tmp_path / "models")
