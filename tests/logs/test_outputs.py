"""What a command's output may replace."""

import gzip
import os

import pytest

from tests.logs.samples import made, save
from trt_async import InvalidInput
from trt_async.cli.files import PLAN, replacing
from trt_async.events.writer import encode

LOG = encode(made())
FILES = {
    "log": LOG,
    "gzipped log": gzip.compress(LOG),
    "shared log": b"starting\n" + LOG,
    "onnx": b"\x08\x09\x12\x07pytorch",
    "weights": bytes(4096),
    "plan": b"ftrt\0\0\0\0",
    "report": b'<!doctype html>\n<html lang="en">\n<title>trt-async report: passed</title>',
    "another page": b"<!doctype html>\n<title>Home</title>",
    "trace": b'{"traceEvents":[\n]}\n',
}
# The inputs are missing, so only a refusal that comes before the work can name the output.
COMMANDS = {
    "report": ["report", "missing.jsonl", "-o"],
    "trace": ["report", "missing.jsonl", "--trace"],
    "plan": ["build", "missing.onnx", "-o"],
}


@pytest.mark.parametrize(
    ("output", "existing"), [(a, b) for a in COMMANDS for b in FILES if a != b]
)
def test_an_output_replaces_no_other_kind_of_file_by_any_name(cli, tmp_path, output, existing):
    file, soft, hard = names = [tmp_path / name for name in ("file", "soft", "hard")]
    file.write_bytes(FILES[existing])
    soft.symlink_to(file)
    os.link(file, hard)
    for name in names:
        result = cli(*COMMANDS[output], name)
        assert (result.code, f"is not an earlier {output}" in result.err) == (2, True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == dict.fromkeys(
        names, FILES[existing]
    )


@pytest.mark.parametrize("option", ["-o", "--trace"])
def test_an_empty_file_or_an_earlier_output_is_replaced(cli, log, option):
    (output := log.with_name("output")).touch()
    for run in ("first-run", "second-run"):
        assert cli("report", save(log, made(run=run)), option, output).code == 0
        assert run in output.read_text()


def test_a_log_that_appears_during_the_work_is_not_replaced(log):
    with pytest.raises(InvalidInput, match="is not an earlier plan"), replacing(log, PLAN):
        log.write_bytes(LOG)
    assert (log.read_bytes(), list(log.parent.iterdir())) == (LOG, [log])
