"""Whatever the form of an output, a fault in it is found, and its ties and noise are accepted."""

import re

import numpy as np
import pytest

from tests.checks.test_soundness import OTHER_ROWS, PLACE, PLACES
from tests.models import save
from trt_async import InvalidModel
from trt_async.backends.dry_run.model import DryRunModel

RANDOM = np.random.default_rng(0)
CONSTANTS = {
    **{name: np.array(n) for name, n in {"zero": 0, "one": 1, "first": [0], "second": [1]}.items()},
    **{name: np.array(x, "f") for name, x in {"half": 0.5, "never": -1e9, "faint": 1e-3}.items()},
    "eight": np.array([8]),
    "kept": np.arange(8) < 6,
    "spot": np.eye(1, 8, dtype="f"),
    "tail": np.array([0, 0, 0, 292]),
    "scales": np.array([1e4, *[0] * 7], "f"),
    "table": RANDOM.standard_normal((1000, 8), "f"),
}


def model(folder, signature, body):
    used = {name: x for name, x in CONSTANTS.items() if re.search(rf"\b{name}\b", body)}
    return save(folder, f"m {signature} {{ {body} }}", **used)


@pytest.fixture
def coarse(monkeypatch):
    """The checks allow for as much rounding as they do on a GPU."""
    epsilon = property(lambda _: 2.0**-8, lambda *_: None)
    monkeypatch.setattr(DryRunModel, "epsilon", epsilon, raising=False)


#: Each makes ``y`` from ``h``.
HEADS = {
    "ranking": ("int64[n, 8]", "top, y = TopK(h, eight)"),
    "sparse labels": (
        "int64[n, 300]",
        "s = Mul(h, spot)  g = Greater(s, half)  i = Cast <to = 7> (g)  y = Pad(i, tail)",
    ),
    "masked scores": ("float[n, 8]", "y = Where(kept, h, never)"),
}
#: Each makes ``h`` from ``x``.
FAULTS = {
    OTHER_ROWS: "mean = ReduceMean(x, first)  h = Sub(x, mean)",
    PLACE: f"{PLACES}  late = Equal(column, one)  minus = Neg(x)  h = Where(late, minus, x)",
}


@pytest.mark.parametrize("cause", FAULTS)
@pytest.mark.parametrize("head", HEADS)
async def test_no_form_of_output_hides_a_fault(dry, tmp_path, coarse, head, cause):
    output, body = HEADS[head]
    signature = f"(float[n, 8] x) => ({output} y)"
    with pytest.raises(InvalidModel, match=f"depends on {cause}"):
        await dry.load(model(tmp_path, signature, f"{FAULTS[cause]}  {body}"), max_batch=3)
    assert (await dry.load(model(tmp_path, signature, f"h = Neg(x)  {body}"), max_batch=3)).ready


async def test_large_values_do_not_hide_a_faint_leak_into_small_ones(dry, tmp_path, coarse):
    body = """t = Tanh(x)  m = ReduceMean(t, first)  leak = Mul(m, faint)  h = Add(t, leak)
        y = Add(h, scales)"""
    with pytest.raises(InvalidModel, match=f"depends on {OTHER_ROWS}"):
        await dry.load(model(tmp_path, "(float[n, 8] x) => (float[n, 8] y)", body), max_batch=3)


@pytest.mark.parametrize(
    ("declared", "source"),
    [("uint8[n, 8]", "Cast <to = 1> (x)"), ("int64[n]", "Gather(table, x)")],
)
async def test_a_fault_is_found_from_pixels_and_from_ids(dry, tmp_path, declared, source):
    body = f"""{PLACES}  late = Equal(column, one)  f = {source}  minus = Neg(f)
        y = Where(late, minus, f)"""
    with pytest.raises(InvalidModel, match=f"depends on {PLACE}"):
        await dry.load(model(tmp_path, f"({declared} x) => (float[n, 8] y)", body), max_batch=2)


@pytest.mark.parametrize(
    ("source", "head"),
    [
        *(("float", head) for head in ("flags", "labels", "list", "ranking")),
        ("uint8", "list"),
        *(("int64", head) for head in ("labels", "ranking")),
    ],
)
async def test_rounding_that_tips_near_ties_is_accepted(
    dry, tmp_path, monkeypatch, coarse, source, head
):
    """Each size of batch rounds in its own way, and some of the many scores are always close."""
    compute = DryRunModel.compute
    offsets = np.random.default_rng(0).standard_normal(3000, "f")

    def chosen(self, inputs):
        scores = np.sin(compute(self, inputs)["y"].astype("f") / (1 if source == "float" else 99))
        scores += offsets + np.random.default_rng(len(scores)).standard_normal(3000, "f") / 500
        is_ranked = head in ("list", "ranking")
        y = np.argsort(scores, 1) if is_ranked else scores > np.roll(scores, 1, 1)
        return {"y": y.astype("f" if kind == "float" else np.int64)}

    kind = "float" if head in ("flags", "list") else "int64"
    monkeypatch.setattr(DryRunModel, "compute", chosen)
    body = f"y = Cast <to = {1 if kind == 'float' else 7}> (x)"
    path = model(tmp_path, f"({source}[n, 3000] x) => ({kind}[n, 3000] y)", body)
    assert (await dry.load(path, max_batch=4, graphs=0)).ready


async def test_a_small_difference_between_sizes_of_batch_is_rounding(
    dry, tmp_path, monkeypatch, coarse
):
    compute = DryRunModel.compute

    def rounded(self, inputs):
        y = compute(self, inputs)["y"]
        return {"y": y * np.float32(1 + len(y) / 1000)}

    monkeypatch.setattr(DryRunModel, "compute", rounded)
    path = model(tmp_path, "(float[n, 8] x) => (float[n, 8] y)", "y = Where(kept, x, never)")
    assert (await dry.load(path, max_batch=4, graphs=0)).ready


@pytest.mark.parametrize(
    ("width", "body"),
    [
        (1, "r = RandomUniformLike(x)  b = Less(r, half)  c = Cast <to = 1> (b)  y = Add(x, c)"),
        (32, "r = RandomNormalLike(x)  s = Add(x, r)  y = Log(s)"),
    ],
)
async def test_a_random_model_loads_without_measuring_its_noise_again_and_again(
    dry, tmp_path, monkeypatch, width, body
):
    compute, runs = DryRunModel.compute, []
    monkeypatch.setattr(DryRunModel, "compute", lambda *call: runs.append(1) or compute(*call))
    signature = f"(float[n, {width}] x) => (float[n, {width}] y)"
    await dry.load(model(tmp_path, signature, "y = Neg(x)"), max_batch=2, graphs=0)
    usual = len(runs)
    assert (await dry.load(model(tmp_path, signature, body), max_batch=2, graphs=0)).ready
    assert len(runs) < 5 * usual
