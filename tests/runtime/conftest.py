import contextlib

import pytest


@pytest.fixture
def paused(dry):
    """Hold up all work on the dry-run device, for a ``with`` block."""

    @contextlib.contextmanager
    def pause():
        running = dry._device.backend.memory.running
        running.clear()
        try:
            yield
        finally:
            running.set()

    return pause
