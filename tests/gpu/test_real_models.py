"""ResNet-50 and BERT, against PyTorch."""

import threading

import numpy as np
import pytest

import trt_async
from benchmarks import models
from benchmarks.meters import heap_mib
from tests.support import gather, settled
from trt_async.events import Declined, MemorySampled
from trt_async.models.sample import save_perceptron
from trt_async.testing import fault_sweep

pytestmark = pytest.mark.gpu


def error(ours, theirs):
    ours, theirs = np.asarray(ours, "d"), np.asarray(theirs, "d")
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def by_pytorch(model, requests):
    import torch

    model = model.cuda()
    with torch.no_grad():
        tensors = ({k: torch.from_numpy(v).cuda() for k, v in r.items()} for r in requests)
        return [model(*inputs.values()).cpu().numpy() for inputs in tensors]


def assert_proven(log):
    report = trt_async.check(log)
    assert (report.verdict, report.runtime_proof) == ("passed", True), str(report)
    *_, last = (event for event in trt_async.read(log) if isinstance(event, MemorySampled))
    assert (last.live, last.pool_used) == (0, 0)


@pytest.mark.parametrize("max_batch", [None, 32])
async def test_resnet50_matches_pytorch_under_64_callers(log, max_batch):
    requests = [{"x": x} for x in models.images(64)]
    expected = by_pytorch(models.resnet50(), requests)
    async with trt_async.open_harness(log) as harness:
        engine = await harness.load(
            models.onnx_file("resnet50"), models.SHAPES["resnet50"], max_batch
        )
        for warm in (False, True):
            if warm:
                await engine.warmup(requests[0])
            for index, outputs in enumerate(await gather(*map(engine.infer, requests))):
                errors = [error(outputs["y"], answer) for answer in expected]
                assert np.argmin(errors) == index
                assert errors[index] < 5e-3
        statistics = harness.statistics()
        assert statistics.live_bytes == statistics.pool_used_bytes > 50e6
    assert engine.statistics().replays
    assert_proven(log)


async def test_bert_matches_pytorch_under_64_callers(log):
    random = np.random.default_rng(0)
    shapes = [(1, 9), (2, 40), (1, 128), (3, 200)] * 16
    requests = [models.sentence(length, random, rows) for rows, length in shapes]
    expected = by_pytorch(models.bert(), requests)
    async with trt_async.open_harness(log) as harness:
        engine = await harness.load(models.plan("bert"), lanes=4)
        for warm in (False, True):
            if warm:
                await engine.warmup(*requests[:2])
            results = await gather(*map(engine.infer, requests))
            assert max(error(r["y"], e) for r, e in zip(results, expected, strict=True)) < 2e-3
        await settled(engine)
        statistics = harness.statistics()
        assert statistics.live_bytes == statistics.pool_used_bytes
    assert_proven(log)


async def test_ever_changing_shapes_do_not_fill_host_memory(log, tmp_path):
    """Left alone, a context of TensorRT-RTX would keep 23 MiB for these."""
    save_perceptron(path := tmp_path / "model.onnx")
    async with trt_async.open_harness(log) as harness:
        engine = await harness.load(path, {"x": ((1, 256), (8, 256), (48, 256))}, graphs=0)
        sizes = []
        for _ in range(7):
            for turn in range(1000):
                await engine.infer({"x": np.ones((1 + turn % 7, 256), "f")})
            sizes.append(heap_mib())
    assert sizes[-1] - sizes[0] < 12
    assert_proven(log)


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_padded_and_batched_sentences_match_pytorch(log):
    random = np.random.default_rng(0)
    requests = [models.sentence(length, random) for length in random.integers(8, 65, 64)]
    expected = by_pytorch(models.bert(), requests)
    lengths = trt_async.LengthBuckets(1, [64], {"input_ids": 0, "attention_mask": 0}, ["y"])
    async with trt_async.open_harness(log) as harness:
        engine = await harness.load(models.plan("bert"), max_batch=8, lengths=lengths, lanes=2)
        results = await gather(*map(engine.infer, requests))
    assert max(error(r["y"], e) for r, e in zip(results, expected, strict=True)) < 2e-3
    assert engine.statistics().executions < 16
    assert_proven(log)


async def test_the_fault_sweep_over_resnet50_leaves_every_ledger_balanced(patient):
    plan, (x,) = models.plan("resnet50"), models.images(1)

    async def load_and_infer(harness):
        engine = await harness.load(plan)
        for _ in range(4):
            await engine.infer({"x": x})

    sweep = await fault_sweep(load_and_infer, backend="tensorrt", cache=True)
    assert (sweep.passed, sweep.balanced) == (True, True), str(sweep)
    phases = [trial.refused.phase for trial in sweep.trials]
    assert (phases[:4], set(phases[4:])) == (["load", "lane", "infer", "infer"], {"graph"})


async def test_engines_that_warm_together_disturb_neither_each_other_nor_pytorch(log):
    """Unlike the small models, ResNet-50 has TensorRT fork into streams of its own."""
    import torch

    stop, failures = threading.Event(), []

    def neighbour():
        try:
            while not stop.wait(0.0005):
                assert torch.ones(100, device="cuda").sum() == 100
                torch.cuda.synchronize()
        except Exception as error:
            failures.append(error)

    async def warm():
        engine = await harness.load(models.plan("resnet50"), example={"x": models.images(1)[0]})
        await engine.warmup()
        return engine.statistics().graphs

    (thread := threading.Thread(target=neighbour)).start()
    try:
        async with trt_async.open_harness(log) as harness:
            graphs = await gather(warm(), warm(), warm())
    finally:
        stop.set()
        thread.join()
    assert (graphs, failures) == ([8, 8, 8], [])
    assert not any(isinstance(event, Declined) for event in trt_async.read(log))
