"""A conversion with a large error shows wherever verdicts do, and changes none."""

import json

import numpy as np

import trt_async
from tests import models
from tests.logs.samples import inferred, made, save
from trt_async import events as ev

LARGE = ev.Converted(1, "fp16", "<y>", 1.0, 0.04, level="warning")
MESSAGE = "in fp16, output '<y>' of net has a relative error of 0.04"


def test_it_is_in_every_form_of_a_report(cli, log, tmp_path):
    save(log, made(ev.Converted(1, "fp16", "sound", 0.001, 0.001), LARGE, inferred(100, 10)))
    report = trt_async.check(log)
    assert report.verdict == "passed"
    for each in (report, report.runs[0]):
        assert f"warning: precision/conversion: {MESSAGE} (events 7)" in str(each)
        [finding] = json.loads(each.to_json())["findings"]
        assert (finding["verdict"], finding["message"]) == ("passed", MESSAGE)
    page = tmp_path / "page.html"
    for command in (["check"], ["check", "--follow"], ["report", "-o", page], ["diff", log]):
        result = cli(*command, log)
        assert (result.code, MESSAGE in result.words) == (0, True)
    assert "&lt;y&gt;&#39; of net has a relative error of 0.04" in page.read_text()


def test_it_is_shown_among_many_runs_that_passed(cli, log):
    save(log, made(LARGE), *(made(run=str(n)) for n in range(5)))
    assert MESSAGE in cli("check", log).words


def test_run_shows_it(cli, tmp_path):
    text = "g (float[1, 64] x) => (float[1, 64] y) { a = Add(x, k)  y = Sub(a, k) }"
    model = models.save(tmp_path, text, k=np.array(100, np.float32))
    result = cli("run", model, "--backend=dry-run", "--fp16", "--requests=2")
    assert result.code == 0
    assert "warning precision/conversion: in fp16, output 'y' of model.onnx" in result.words
