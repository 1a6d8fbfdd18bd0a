from tests.runtime.conftest import paused  # noqa: F401
