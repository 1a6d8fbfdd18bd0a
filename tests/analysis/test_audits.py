import pytest

import trt_async
from tests.logs.samples import made, save, split
from trt_async import events as ev
from trt_async.analysis.explainer import explain
from trt_async.analysis.profile import profile_logs

AUDIT = ev.Audited(1, {"x": (4, 8)}, 3, 9, 0, 6, 0.25, 40_000, 12_000)
MISMATCH = ev.Mismatched(1, 2, "<b>logits", "padding", 0.5, 0.01)


def logged(log, *audit):
    waited = split(1, 2, 3, gpu=100, before=[ev.Parts(queue=50_000)] * 3)
    return save(log, made(*audit, *waited))


def test_explain_and_the_report_say_what_was_audited_and_what_waited_for_it(log, cli):
    found = explain(logged(log, AUDIT))
    assert found.audits == [
        "The audit of net compared 3 requests in 1 batch, which took 40.00 ms, with 12.00 ms on "
        "the GPU. The largest difference was 0.25 of its tolerance."
    ]
    assert found.evidence[0] == "Its engine audited a batch for 40.00 ms (event 6)."
    assert "audit=False" in found.remedy
    assert found.requests.total == 3
    for command in ("explain", "report"):
        assert found.audits[0] in cli(command, log).words


@pytest.mark.parametrize("command", ["check", "explain", "report"])
def test_a_mismatch_names_its_output(log, cli, command):
    words = "output '<b>logits' of net changed with its padding, by 0.5 where 0.01 is allowed"
    assert words in cli(command, logged(log, AUDIT, MISMATCH)).words


def test_the_page_has_a_section_for_the_audit_only_if_there_was_one(log, tmp_path):
    render = pytest.importorskip("trt_async.analysis.page").render
    page = render(*profile_logs([logged(log, AUDIT, MISMATCH)]))
    assert "It found that output &#39;&lt;b&gt;logits&#39; of net" in page.split("<h2>Audit")[1]
    assert "0.25 of the tolerance" in render(*profile_logs([logged(log, AUDIT)]))
    assert "<h2>Audit" not in render(*profile_logs([logged(log)]))


def test_an_audit_that_compared_nothing_is_no_evidence(log):
    logged(log, ev.Audited(1, {}, 0, 0, 0, 1, 0.0, 10, 5))
    assert trt_async.check(log).runs[0].gates["answers"].verdict == "not-applicable"
