"""Repositories that say little, served on the dry-run."""

from unittest import mock

import numpy as np
import pytest

from tests.serving.models.support import SUM, X, ask, serving, step
from tests.serving.repository.support import parameters, write
from tests.serving.repository.test_config import accelerator
from trt_async import InvalidModel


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


async def test_a_poll_reads_only_the_models_that_have_changed(dry, tmp_path, clock):
    source = mock.Mock(wraps=write(tmp_path / "repository"))
    async with serving(dry, source=source, mode="poll", poll_seconds=1) as served:
        await clock.advance_until(lambda: source.fingerprint.call_count > 5)
        assert source.read.call_count == 1
        (write(tmp_path / "new").path / "m/1").rename(tmp_path / "repository/m/2")
        await clock.advance_until(lambda: served.versions("m") == [2])


@pytest.mark.parametrize("fp16", [parameters({"fp16": "1"}), accelerator("precision_mode", "FP16")])
async def test_max_error_limits_a_conversion(dry, tmp_path, fp16):
    strict = write(tmp_path, fp16 + parameters({"max_error": "1e-6"}))
    with pytest.raises(InvalidModel, match="max_error is 1e-06"):
        async with serving(dry, source=strict):
            pass
    lenient = write(tmp_path, fp16 + parameters({"max_error": "0.001"}))
    async with serving(dry, source=lenient) as served:
        np.testing.assert_array_equal(await ask(served, X), X.astype("e"))


async def test_permission_for_fp16_suits_a_file_that_has_it(dry, tmp_path):
    half = "g (float16[n, 2] x) => (float16[n, 2] y) { y = Add(x, x) }"
    repository = write(tmp_path, accelerator("precision_mode", "FP16"), half)
    async with serving(dry, source=repository) as served:
        assert (await ask(served, np.float16([[1, 2]]))).tolist() == [[2, 4]]


@pytest.mark.parametrize(("text", "verdict"), [("true", "passed"), ("false", "not-applicable")])
async def test_a_parameter_turns_the_audit_off(dry, tmp_path, text, verdict):
    config = "max_batch_size: 4 dynamic_batching {}" + parameters({"audit": text})
    async with serving(dry, source=write(tmp_path, config)) as served:
        await ask(served, np.ones((3, 4), "f"))
    assert dry.report().runs[0].gates["answers"].verdict == verdict


async def test_a_parameter_for_audio_is_not_taken_for_a_misspelt_audit(dry, tmp_path):
    async with serving(dry, source=write(tmp_path, parameters({"audio": "wav"}))) as served:
        await ask(served)
