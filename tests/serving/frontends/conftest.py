from tests.runtime.conftest import paused  # noqa: F401
from tests.runtime.test_tracing import telemetry  # noqa: F401
