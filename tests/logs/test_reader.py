import codecs
import gzip
import json
import re
from pathlib import Path
from typing import get_args

import pytest

import trt_async
from tests.logs.samples import allocated, inferred, made, save
from trt_async import InvalidLog, events
from trt_async.events.reader import MAX_DEPTH, MAX_LINE, LogParser
from trt_async.events.writer import encode

STRANGERS = [
    b"INFO starting up",
    b'{"event": "request served", "level": "info", "seq": 3}',
    b'{"event": "trt.finding", "gate": "ledger"}',
    b'{"event": "trt.run.gap", "lost": 1, "reason": "a copy", "event_seq": 9}',
    b'{"logger": "trt.app", "message": "hello"}',
    b'{"unfinished": ',
    b"[1, 2, 3]",
    b"null",
    b"\xff\xfe\x00 not text",
    b"[" * 5000,
]


def each(change):
    return lambda data: b"".join(change(line) + b"\n" for line in data.splitlines())


def as_json(change):
    return each(lambda line: json.dumps(change(json.loads(line))).encode())


HARMLESS = {
    "byte-order mark": lambda data: codecs.BOM_UTF8 + data,
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n\n \t\n"),
    "no last newline": bytes.rstrip,
    "indented": each(lambda line: b"  " + line),
    "reordered keys": as_json(lambda fields: dict(reversed(fields.items()))),
    "extra keys": as_json(lambda fields: {"host": {"name": ["gpu-1"]}, **fields}),
    "other programs' lines": each(lambda line: b"\n".join([*STRANGERS, line, b"bye"])),
    "another program's unfinished line": lambda data: data + b"Traceback (most",
    "written twice": lambda data: data + data,
    "gzip": gzip.compress,
    "two gzip members": lambda data: gzip.compress(data[:999]) + gzip.compress(data[999:]),
}


@pytest.mark.parametrize("form", HARMLESS)
@pytest.mark.parametrize("verdict", ["passed", "failed"])
def test_a_harmless_change_of_form_gives_the_same_report(real, log, form, verdict):
    data = real if verdict == "passed" else encode(made(allocated(2, 64)))
    log.write_bytes(data)
    expected = trt_async.check(log)
    log.write_bytes(HARMLESS[form](data))
    assert expected.verdict == verdict
    assert trt_async.check(log) == expected


def test_reading_gives_back_what_was_written(log):
    written = made(inferred(5, 1, context=({"user": "Zoë\u2028"},)))
    assert list(trt_async.read(save(log, written))) == written


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_it_does_not_matter_where_the_bytes_are_split(size):
    written, parser = made(), LogParser("log")
    data = encode(written)
    read = [e for at in range(0, len(data), size) for e in parser.feed(data[at : at + size])]
    assert read + parser.finish() == written


DAMAGE = {
    "cut short": lambda line: line[:40],
    "start lost": lambda line: line[20:],
    "overwritten": lambda line: b"\0" * len(line),
    "wrong type": lambda line: line.replace(b'"seq":', b'"seq":"x","was":'),
    "negative": lambda line: line.replace(b'"timestamp":', b'"timestamp":-'),
    "unknown event": lambda line: line.replace(b'"trt.', b'"trt.x'),
    "not UTF-8": lambda line: line.replace(b'"run":"', b'"run":"\xff'),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_line_is_named_and_costs_only_its_own_run(log, kind):
    lines = encode(made(*[inferred(5, 1)] * 900) + made(run="b")).splitlines()
    lines[799] = DAMAGE[kind](lines[799])
    log.write_bytes(b"\n".join(lines))
    report = trt_async.check(log)
    assert [run.verdict for run in report.runs] == ["inconclusive", "passed"]
    [damage] = report.damage
    assert damage.startswith(f"{log}, line 800 is damaged")


def test_a_damaged_line_that_cost_nothing_is_named_and_changes_no_verdict(log):
    lines = encode(made()).splitlines(keepends=True)
    log.write_bytes(b"".join([*lines[:3], lines[3][:30] + b"\n", *lines[3:]]))
    report = trt_async.check(log)
    assert report.verdict == "passed"
    assert "line 4 is damaged" in report.damage[0]


def test_a_lost_release_is_no_proof_of_a_leak(log):
    run = made()
    report = trt_async.check(save(log, [e for e in run if not isinstance(e, events.Released)]))
    assert report.verdict == "inconclusive"
    assert [(f.check, f.verdict) for f in report.findings] == [("leak", "inconclusive")]


def test_only_so_many_damaged_lines_are_named(log):
    log.write_bytes(encode(made()) + b'{"event":"trt.x\n' * 1000)
    damage = trt_async.check(log).damage
    assert len(damage) == 21
    assert damage[-1].endswith("has 980 more damaged lines")


def test_a_log_cut_at_any_byte_is_an_unfinished_run(log):
    first, second = encode(made()), encode(made(run="b"))
    for before in (b"", first):
        for length in [*range(1, 200), *range(200, len(second) - 1, 13), len(second) - 2]:
            log.write_bytes(before + second[:length])
            assert trt_async.check(log).verdict == "inconclusive", length


def test_a_gzip_file_that_is_cut_short_never_passes(log):
    log.write_bytes(gzip.compress(encode(made())) + gzip.compress(encode(made(run="b")))[:12])
    report = trt_async.check(log)
    assert report.verdict == "inconclusive"
    assert "is damaged" in report.damage[0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (gzip.compress(b""), "is empty"),
        (b"\x1f\x8bnot gzip at all", "is damaged"),
        (b"\n\n", "is not a trt_async log"),
        (b"\n".join(STRANGERS), "is not a trt_async log"),
        (bytes(range(256)), "is not a trt_async log"),
        (encode(made()).decode().encode("utf-16"), "UTF-8"),
        (encode(made(format=4)), "line 1 is in log format 4.*Upgrade"),
        (b'{"event":"trt.run.started","format":7,"seq":1}\n', "log format 7"),
        (encode([events.Checkpoint((), format=4, seq=9)]), "log format 4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_usable_log_is_refused_with_the_reason(log, data, message):
    log.write_bytes(data)
    with pytest.raises(InvalidLog, match=message):
        trt_async.check(log)


def test_a_path_that_cannot_be_read_is_refused_with_the_reason(tmp_path):
    with pytest.raises(InvalidLog, match="No such file"):
        trt_async.check(tmp_path / "missing")
    with pytest.raises(InvalidLog, match="Is a directory"):
        trt_async.check(tmp_path)
    with pytest.raises(trt_async.InvalidType, match="a log is a path, got list"):
        trt_async.check([tmp_path])


def test_a_line_at_the_limit_is_read_and_a_longer_one_is_refused(log):
    head, *rest = encode(made()).splitlines(keepends=True)
    log.write_bytes(b"".join([head, rest[0].rjust(MAX_LINE + 1), *rest[1:]]))
    assert trt_async.check(log).verdict == "passed"
    log.write_bytes(b"".join([head, rest[0].rjust(MAX_LINE + 2), *rest[1:]]))
    with pytest.raises(InvalidLog, match="line 2 is longer than the limit of 16,777,216 bytes"):
        trt_async.check(log)


def nested(depth):
    extra = b'"extra":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b',"run_us"'
    return encode(made(inferred(5, 1))).replace(b'"run_us"', extra)


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 100_000])
def test_a_line_at_the_depth_limit_is_read_and_a_deeper_one_is_refused(log, depth):
    log.write_bytes(nested(MAX_DEPTH))
    assert trt_async.check(log).verdict == "passed"
    log.write_bytes(nested(depth))
    with pytest.raises(InvalidLog, match="line 6 nests deeper than the limit of 64"):
        trt_async.check(log)


def test_brackets_in_a_name_are_not_nesting(log):
    assert trt_async.check(save(log, made(name='\\"' + "[{" * 500))).verdict == "passed"


def test_the_manual_lists_every_event_with_exactly_its_fields():
    manual = (Path(__file__).parents[2] / "docs/log-format.md").read_text()
    rows = re.findall(r"^\| `(trt\.[\w.]+)` \| `(\w+)` \| (\w+) \|([^|]*)\|", manual, re.MULTILINE)
    listed = {tag: (name, level, re.findall(r"`(\w+)`", own)) for tag, name, level, own in rows}
    actual = {}
    for kind in get_args(events.AnyEvent):
        fields = kind.__struct_fields__
        level = dict(zip(fields[::-1], kind.__struct_defaults__[::-1], strict=False))["level"]
        own = [name for name in fields if name not in events.Event.__struct_fields__]
        actual[kind.__struct_config__.tag] = (kind.__name__, level, own)
    assert listed == actual
