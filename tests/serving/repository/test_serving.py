"""Repositories that say little, served on the dry-run."""

from unittest import mock

import numpy as np
import pytest

from tests.serving.models.support import SUM, X, ask, serving, step
from tests.serving.repository.support import parameters, write
from tests.support import until


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_a_model_with_no_configuration_is_completed_from_its_file(dry, tmp_path):
    async with serving(dry, source=write(tmp_path)) as served:
        np.testing.assert_array_equal(await ask(served, X - 0.5), np.maximum(X - 0.5, 0))
        config = served.find("m").config
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (4, [4])


async def test_the_state_parameter_is_enough_for_sequences(dry, tmp_path):
    config = "sequence_batching { max_sequence_idle_microseconds: 60000000 }"
    repository = write(tmp_path, config + parameters({"state": "before:after"}), SUM)
    async with serving(dry, source=repository) as served:
        assert [await step(served, 1, flags) for flags in ("start", "", "end")] == [1, 2, 3]


async def test_a_poll_reads_only_the_models_that_have_changed(dry, tmp_path):
    source = mock.Mock(wraps=write(tmp_path / "repository"))
    async with serving(dry, source=source, mode="poll", poll_seconds=0.005) as served:
        await until(lambda: source.fingerprint.call_count > 5)
        assert source.read.call_count == 2  # At the start, and in the first poll.
        (write(tmp_path / "new").path / "m/1").rename(tmp_path / "repository/m/2")
        await until(lambda: served.versions("m") == [2])
