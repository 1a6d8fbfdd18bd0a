"""A log from an H100: ResNet-50 on TensorRT-RTX 1.5, five requests on one lane.

It is in log format 1, and must open, whole, in every later release.
"""

from pathlib import Path

import numpy as np

import trt_async
from trt_async import events
from trt_async.models.sample import save_perceptron

RECORDED = Path(__file__).parents[1] / "data" / "resnet50-h100.jsonl"


def test_it_opens_whole_and_passes_with_runtime_proof():
    assert len(list(trt_async.read(RECORDED))) == len(RECORDED.read_bytes().splitlines())
    report = trt_async.check(RECORDED)
    assert (report.verdict, report.runtime_proof, report.damage) == ("passed", True, ())


def test_its_ledger_agreed_with_the_cuda_pool():
    samples = [e for e in trt_async.read(RECORDED) if isinstance(e, events.MemorySampled)]
    assert [sample.live for sample in samples] == [sample.pool_used for sample in samples]
    assert samples[0].live > samples[-1].live == 0


def test_without_any_one_line_it_does_not_pass(tmp_path):
    lines = RECORDED.read_bytes().splitlines(keepends=True)
    for index in range(len(lines)):
        (tmp_path / "cut.jsonl").write_bytes(b"".join(lines[:index] + lines[index + 1 :]))
        assert trt_async.check(tmp_path / "cut.jsonl").verdict == "inconclusive"


def skeleton(log):
    """The calls that touch device memory and streams, with no sizes or times."""
    fields = {
        events.Allocated: ("allocation", "stream", "alignment", "callback", "phase", "origin"),
        events.Released: ("allocation",),
        events.Submitted: ("stream", "kind", "uses"),
        events.Synchronized: ("stream",),
        events.OutputRequested: ("kind", "tensor", "has_memory", "has_stream"),
    }
    streams, allocations = {0: 0}, {}
    pinned = {b for e in trt_async.read(log) if type(e) is events.Pinned for b in e.blocks}

    def value(event, name):
        """Streams and allocations are numbered by their first use. Pinned blocks are left out."""
        found = getattr(event, name)
        if name == "allocation":
            return allocations.setdefault(found, len(allocations))
        if name == "uses":
            return [allocations[each] for each in found if each not in pinned]
        return streams.setdefault(found, len(streams)) if name == "stream" else found

    return [
        (event.event, *(value(event, name) for name in fields[type(event)]))
        for event in trt_async.read(log)
        if type(event) in fields
    ]


async def test_the_dry_run_makes_the_same_calls_in_the_same_order(tmp_path, log):
    """For the load and three plain requests. What followed was the harness's own doing."""
    save_perceptron(tmp_path / "model.onnx")
    async with trt_async.open_harness(log, backend="dry-run") as harness:
        engine = await harness.load(tmp_path / "model.onnx", axes={"rows": (1, 1, 2)}, graphs=0)
        for _ in range(3):
            await engine.infer({"x": np.ones((1, 256), np.float32)})
    ours, theirs = skeleton(log), skeleton(RECORDED)
    graph = next(index for index, call in enumerate(theirs) if "graph" in call)
    assert graph > 20
    assert ours[:graph] == theirs[:graph]
