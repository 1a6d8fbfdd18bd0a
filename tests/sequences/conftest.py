import pytest

from tests.runtime.conftest import paused  # noqa: F401
from tests.sequences.kinds import KINDS


@pytest.fixture(params=KINDS, ids=lambda kind: kind.name)
def kind(request):
    return request.param
