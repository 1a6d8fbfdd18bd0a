import pytest

from tests.support import python


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_a_short_torture_leaves_nothing_behind(loop):
    options = ["--backend=dry-run", "--requests=6000", "--reloads=3", "--loop", loop]
    result = python("-m", "benchmarks.torture", *options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "'timed out'" in result.stdout
