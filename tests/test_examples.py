import re
from pathlib import Path

import pytest

from tests.support import python

EXAMPLES = Path(__file__).parent.parent / "examples"
PASSED, FAILED = (rf"^{verdict} \(no runtime proof\)$" for verdict in ("passed", "failed"))

#: What each script prints, in order.
PRINTS = {
    "clean_run": ["20 of 20 callers got their own answer", PASSED],
    "leak": [FAILED, r"ledger/leak: .*4,096 bytes, resnet50.plan, phase infer, request 2"],
    "double_release": [
        FAILED,
        r"ledger/double-release: allocation 1 \(4,096 bytes\) was released twice",
    ],
    "cross_stream_release": [FAILED, "ledger/release-order", "With the wait", PASSED],
    "out_of_memory": ["8 rows: answered", "4096 rows: .*memory_limit", "8 rows: answered", PASSED],
    "detector_nms": [r"boxes \[0, 2\]", r"boxes \[1\]", r"boxes \[\]", "output: passed", PASSED],
    "release_before_detach": ["attach-entry: passed", "detach-before-release: failed", FAILED],
    "nan_hunt": ["shifted: .* 0 NaN", "rooted: .* 1 NaN", "starts in the layer 'root'", PASSED],
    "algorithm_snapshots": ["conv1: tactic 12", "dense: tactic 21", "rtx has no IAlgo", PASSED],
    "cancellation": [r"[1-9]\d of 100 requests were cancelled", "is right: True", PASSED],
}
NEED_FILES = {"voice_activity"}  # It is run in tests/sequences.


def test_every_example_is_checked():
    assert {script.stem for script in EXAMPLES.glob("*.py")} == set(PRINTS) | NEED_FILES


@pytest.mark.parametrize("name", PRINTS)
def test_an_example_tells_its_story_and_leaves_no_file(name, tmp_path):
    done = python(EXAMPLES / f"{name}.py", cwd=tmp_path)
    assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (0, "", [])
    rest = done.stdout
    for pattern in PRINTS[name]:
        found = re.search(pattern, rest, re.MULTILINE)
        assert found, f"{pattern!r} is not in:\n{done.stdout}"
        rest = rest[found.end() :]
