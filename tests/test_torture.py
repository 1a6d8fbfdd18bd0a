import ast
import re

import pytest

from tests.support import python, sanitized

EVERYWHERE = {"right", "split", "split on the device", "chained", "chain dropped"}
EVERYWHERE |= {"invalid", "expired", "overloaded"}
CANCELLATIONS = {
    "asyncio": {"timed out", "cancelled natively"},
    "trio": {"timed out"},
    "threads": set(),
}
SEQUENCES = {"right", "expired", "overloaded", "too long", "right after refused memory"}
SEQUENCES |= {"too many sequences", "closed", "dropped", "left in a cycle"}
CANCELLED_STEPS = {"right after a cancellation", "ended by a cancellation"}
MAPS = {"right", "failed in its place", "read to the end", "left early"}
GENERATED = {"read to the end", "stopped", "left early"}
FRAMES = {"pageable", "from empty", "from part of empty", "from an output"}
FRAMES |= {"checked in a full hoard"}
PAGING = {"right", "expired", "closed", "refused memory", "paged between steps"}


def outcomes_of(title, output):
    return set(ast.literal_eval(re.search(rf"^{title}: (.*)$", output, re.MULTILINE)[1]))


@pytest.mark.parametrize("loop", CANCELLATIONS)
def test_a_short_torture_tries_everything_and_leaves_nothing_behind(loop):
    options = ["--backend=dry-run", "--requests=6000", "--reloads=3", "--loop", loop]
    result = python("-m", "benchmarks.torture", *options)
    assert result.returncode == 0, result.stdout + result.stderr
    outcomes = ast.literal_eval(re.search(r"^{.*'right'.*}$", result.stdout, re.MULTILINE)[0])
    assert set(outcomes) >= EVERYWHERE | CANCELLATIONS[loop]
    steps = outcomes_of("Sequences", result.stdout)
    assert steps >= SEQUENCES | (CANCELLED_STEPS if CANCELLATIONS[loop] else set())
    assert outcomes_of("Maps", result.stdout) >= MAPS | CANCELLATIONS[loop]
    assert outcomes_of("Generated", result.stdout) >= GENERATED
    assert outcomes_of("Frames", result.stdout) >= FRAMES | CANCELLATIONS[loop]
    if loop != "threads":  # A thread cannot tell whether it had a place in the queue.
        assert re.search(r"^[1-9][\d,]* were displaced", result.stdout, re.MULTILINE)


@pytest.mark.parametrize("loop", CANCELLATIONS)
def test_so_does_a_short_torture_of_more_engines_than_fit(loop):
    options = ["--backend=dry-run", "--requests=2400", "--loop", loop]
    result = python("-m", "benchmarks.torture_paging", *options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert outcomes_of("Paging", result.stdout) >= PAGING | CANCELLATIONS[loop]


@pytest.mark.gpu
def test_compute_sanitizer_finds_nothing_in_paging():
    assert sanitized("-m", "benchmarks.torture_paging", "--requests=120").startswith("With paging")
