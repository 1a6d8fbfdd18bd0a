"""Rows reach the model, and results reach their callers, wherever in memory they are."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import trt_async
from tests.models import ROWS, rows, save
from tests.support import gather
from trt_async import LengthBuckets
from trt_async.execution.table import BY_COPY, Table
from trt_async.execution.transfers import HANDED_OVER

with_and_without_graphs = pytest.mark.parametrize("graphs", [None, 0], ids=["graph", "plain"])


def pinned(harness, array, offset=0):
    """A copy in pinned memory, so many bytes past an aligned address."""
    copy = harness.empty(offset + array.nbytes, np.uint8)[offset:].view(array.dtype)
    copy[:] = array.reshape(-1)
    return copy.reshape(array.shape)


def on_host(tensor):
    return tensor if isinstance(tensor, np.ndarray) else tensor.numpy()


def assert_outputs(outputs, expected):
    if isinstance(outputs, Exception):
        raise outputs
    assert outputs.keys() == expected.keys()
    for name, array in expected.items():
        assert_array_equal(on_host(outputs[name]), array, strict=True, err_msg=name)


def assert_batched(engine, graphs):
    statistics = engine.statistics()
    assert statistics.executions < statistics.requests
    assert bool(statistics.replays) == (graphs != 0)


def ranges(width, most=8):
    return (1, width), (most, width), (most, width)


EVERY_SIZE = """sizes
    (bool[n, 7] a, float16[n, 3] b, float[n, 5] c, int64[n, 1] d, int32[n, 1028] e)
    => (bool[n, 7] A, float16[n, 3] B, float[n, 5] C, int64[n, 1] D, int32[n, 1028] E)
    { A = Not(a)  B = Add(b, b)  C = Add(c, c)  D = Add(d, d)  E = Add(e, e) }"""
COLUMNS = {"a": ("?", 7), "b": ("e", 3), "c": ("f", 5), "d": ("l", 1), "e": ("i", 1028)}


def of_every_size(count, seed):
    random = np.random.default_rng(seed)
    return {
        name: random.integers(2 if kind == "?" else 500, size=(count, width)).astype(kind)
        for name, (kind, width) in COLUMNS.items()
    }


def answer(inputs):
    return {name.upper(): ~x if x.dtype == bool else x + x for name, x in inputs.items()}


@with_and_without_graphs
async def test_a_batch_mixes_pageable_pinned_and_device_rows(harness, tmp_path, graphs):
    shapes = {name: ranges(width) for name, (_, width) in COLUMNS.items()}
    engine = await harness.load(save(tmp_path, EVERY_SIZE), shapes, 8, lanes=1, graphs=graphs)
    requests, expected = [], []
    for seed in range(18):
        on_device = await engine.infer(of_every_size(1 + seed % 3, seed), device_outputs=True)
        values = {name: on_device[name.upper()].numpy() for name in COLUMNS}
        requests.append(inputs := {})
        for index, (name, x) in enumerate(values.items()):
            places = (x, np.asfortranarray(x), pinned(harness, x, seed), on_device[name.upper()])
            inputs[name] = places[(seed + index) % 4]
        expected.append(answer(values))
    wanted = (False, True, ["A", "D"], False)
    results = await gather(
        *(engine.infer(each, device_outputs=wanted[i % 4]) for i, each in enumerate(requests))
    )
    for outputs, arrays in zip(results, expected, strict=True):
        assert_outputs(outputs, arrays)
    assert_batched(engine, graphs)


PADDED = """padded (float[n, s, 3] x, int64[n, s] k)
    => (float[n, s, 3] y, int64[n, s] j, float[n, s, s] z)
    { y = Add(x, x)  j = Add(k, k)  t = Transpose<perm = [0, 2, 1]>(x)  z = MatMul(x, t) }"""
PADDED_SHAPES = {"x": ((1, 1, 3), (4, 8, 3), (4, 8, 3)), "k": ((1, 1), (4, 8), (4, 8))}


@with_and_without_graphs
async def test_padded_rows_are_cut_back_on_one_axis_or_two(harness, tmp_path, graphs):
    lengths = LengthBuckets(1, [8], {"x": 0, "k": 0}, cut=["y", "j", "z"])
    model = save(tmp_path, PADDED)
    engine = await harness.load(model, PADDED_SHAPES, 4, lengths=lengths, lanes=1, graphs=graphs)
    calls, expected = [], []
    for seed in range(16):
        random, shape = np.random.default_rng(seed), (1 + seed % 5, 1 + seed % 8)
        x, k = random.integers(9, size=(*shape, 3)).astype("f"), random.integers(99, size=shape)
        if seed % 3 == 1:
            inputs = {"x": pinned(harness, x, seed), "k": pinned(harness, k, seed + 1)}
        elif seed % 3 == 2:
            doubled = await engine.infer({"x": x, "k": k}, device_outputs=True)
            inputs, x, k = {"x": doubled["y"], "k": doubled["j"]}, x + x, k + k
        else:
            inputs = {"x": x, "k": k}
        calls.append(engine.infer(inputs, device_outputs=seed % 2 == 1))
        expected.append({"y": x + x, "j": k + k, "z": x @ x.transpose(0, 2, 1)})
    for outputs, arrays in zip(await gather(*calls), expected, strict=True):
        assert_outputs(outputs, arrays)


LARGEST = """largest (float[n, s] x, int64[n, s] k) => (float[n] y, int64[n] j) {
    axes = Constant<value = int64[1] {1}>()
    y = ReduceMax<keepdims = 0>(x, axes)  j = ReduceMax<keepdims = 0>(k, axes) }"""


async def test_padding_has_its_fill_at_any_alignment(harness, tmp_path):
    """Were any part of the fill misplaced or left as it was, it would be the largest value."""
    shapes = dict.fromkeys("xk", ((1, 1), (4, 9), (4, 9)))
    lengths = LengthBuckets(1, [9], {"x": -65536.25, "k": -70000})
    engine = await harness.load(save(tmp_path, LARGEST), shapes, 4, lengths=lengths, lanes=1)
    for offset in range(9):
        await engine.infer({"x": np.ones((1, 9), "f"), "k": np.ones((1, 9), "l")})
        k = -60000 - np.arange(1 + offset)[None]
        inputs = {"x": pinned(harness, k.astype("f"), offset), "k": pinned(harness, k, offset)}
        assert_outputs(await engine.infer(inputs), {"y": k[:, 0].astype("f"), "j": k[:, 0]})


@with_and_without_graphs
async def test_long_rows_go_by_the_copy_engines_beside_short_ones(harness, tmp_path, graphs):
    width = BY_COPY // 4 + 3
    text = f"""long (float[n, {width}] x, float[n, 3] s) => (float[n, {width}] X, float[n, 3] S)
        {{ X = Add(x, x)  S = Add(s, s) }}"""
    shapes = {"x": ranges(width, 4), "s": ranges(3, 4)}
    engine = await harness.load(save(tmp_path, text), shapes, 4, lanes=1, graphs=graphs)
    calls, expected = [], []
    for seed, count in enumerate([1, 1, 1, 1, 2, 1, 3, 5, 5]):  # Some are padded, and some split.
        random = np.random.default_rng(seed)
        values = {"x": random.random((count, width), "f"), "s": random.random((count, 3), "f")}
        x = values["x"]
        if seed % 3 == 1:
            x = pinned(harness, x, seed)
        elif seed % 3 == 2:
            x = (await engine.infer(values, device_outputs=True))["X"]
            values["x"] = values["x"] * 2
        calls.append(engine.infer(values | {"x": x}, device_outputs=seed % 2 == 1))
        expected.append(answer(values))
    for outputs, arrays in zip(await gather(*calls), expected, strict=True):
        assert_outputs(outputs, arrays)


async def test_more_tensors_than_one_launch_can_move(harness, tmp_path):
    widths = {f"x{i}": 1 + i for i in range(31)}
    text = "many ({}) => ({}) {{ {} }}".format(
        ", ".join(f"float[n, {width}] {name}" for name, width in widths.items()),
        ", ".join(f"float[n, {width}] {name.upper()}" for name, width in widths.items()),
        " ".join(f"{name.upper()} = Add({name}, {name})" for name in widths),
    )
    shapes = {name: ranges(width, 4) for name, width in widths.items()}
    engine = await harness.load(save(tmp_path, text), shapes, 4, lanes=1)
    random = np.random.default_rng(0)
    requests = [{n: random.random((1, w), "f") for n, w in widths.items()} for _ in range(8)]
    for outputs, inputs in zip(await gather(*map(engine.infer, requests)), requests, strict=True):
        assert_outputs(outputs, answer(inputs))
    assert_batched(engine, None)


WIDTH = HANDED_OVER // 4
WIDE = f"wide (float[n, {WIDTH}] x) => (float[n, {WIDTH}] X) {{ X = Add(x, x) }}"


@contextlib.asynccontextmanager
async def after_a_larger_batch(harness, tmp_path):
    """An engine whose last batch had four rows, in blocks that have since been unpinned."""
    engine = await harness.load(save(tmp_path, WIDE), {"x": ranges(WIDTH)}, 8, lanes=1)
    await engine.warmup()
    await engine.infer({"x": pinned(harness, np.ones((4, WIDTH), "f"))})
    pages = harness._device.backend.memory.pinned.copy()  # So that no new block has their address.
    await harness.trim()
    yield engine
    pages.clear()


async def test_a_spare_row_has_no_entry_from_an_earlier_batch(dry, tmp_path):
    async with after_a_larger_batch(dry, tmp_path) as engine:
        inputs = {"x": np.full((3, WIDTH), 3, "f")}
        assert_outputs(await engine.infer(inputs), answer(inputs))


@pytest.mark.parametrize("entries", ["write_inputs", "write_outputs"])
async def test_a_stale_entry_fails_the_ledger(tmp_path, monkeypatch, entries):
    async with (
        trt_async.open_harness(backend="dry-run") as harness,
        after_a_larger_batch(harness, tmp_path) as engine,
    ):
        monkeypatch.setattr(Table, entries, lambda table, entries: None)
        with pytest.raises(trt_async.DeviceFault, match="illegal address"):
            await engine.infer({"x": np.ones((3, WIDTH), "f")})
    assert harness.report().runs[0].gates["ledger"].verdict == "failed"


async def test_an_output_that_was_not_asked_for_is_written_nowhere(harness, tmp_path):
    text = "two (float[n, 4] x) => (float[n, 4] y, float[n, 4] z) { y = Add(x, x)  z = Neg(x) }"
    engine = await harness.load(save(tmp_path, text), ROWS, 4, lanes=1)
    kept = await engine.infer({"x": rows(4)}, device_outputs=True)
    assert_outputs(await engine.infer({"x": rows(4, 1)}, outputs=["y"]), {"y": 2 * rows(4, 1)})
    assert_outputs(kept, {"y": 2 * rows(4), "z": -rows(4)})
