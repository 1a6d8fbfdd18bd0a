"""Run by test_lines_10_and_11.py: uses a harness through real bindings, and prints what happened.

Under the bindings are ``fake_nvinfer.py`` and the fake driver, which has 1 GiB free and no graphs.
"""

import json
import sys
from pathlib import Path

import numpy as np

import trt_async
from tests.backends import fake_nvinfer
from tests.models import rows, save

folder, facts = Path(sys.argv[1]), {}
SUM = "(float[n, 4] x, float[n, 4] z) => (float[n, 4] y) { y = Add(x, z) }"
model = save(folder, "sum " + SUM)
WIDE = {name: [[1, 4], [8, 4], [8, 4]] for name in "xz"}


def plan(**more):
    content = {"inputs": {"x": [-1, 4], "z": [-1, 4]}, "profiles": [WIDE]} | more
    (path := folder / "model.plan").write_text(json.dumps(content))
    return path


def error_of(function, *arguments):
    try:
        function(*arguments)
    except trt_async.Error as error:
        return f"{type(error).__name__}: {error}"


def profile_for(engine, count):
    x, z = rows(count), rows(count, seed=1)
    np.testing.assert_array_equal(engine.infer({"x": x, "z": z})["y"], x + z)
    return fake_nvinfer.enqueues[-1][0]


def built(path, **options):
    """The engine, with the batch's ranges and the workspace of each build that it took."""
    fake_nvinfer.builds.clear()
    engine = harness.load(path, graphs=0, **options)
    spans = [
        [[bound[0] for bound in profile["x"]] for profile in config.profiles]
        for config in fake_nvinfer.builds
    ]
    return engine, spans, [config.pools.get(0) for config in fake_nvinfer.builds]


with trt_async.open_blocking(backend="tensorrt", logger=False, cache=folder / "cache") as harness:
    for how in ("built", "cached"):
        engine, spans, _ = built(model, max_batch=32)
        chosen = [profile_for(engine, count) for count in (1, 2, 8, 9, 32, 1)]
        facts[how] = {"spans": spans, "shown": engine.profiles, "chosen": chosen}
    facts["unbatched"] = built(model, axes={"n": (1, 32, 32)})[1]
    several = [{"*": ((1, 4), (best, 4), (32, 4))} for best in (32, 4)]
    engine, spans, _ = built(model, shapes=several, max_batch=32)
    facts["several"] = spans, len(engine.profiles), [profile_for(engine, n) for n in (1, 16, 32)]
    engine, spans, _ = built(save(folder, "one_profile " + SUM, "other.onnx"), max_batch=32)
    facts["refused"] = spans, profile_for(engine, 1)
    other = save(folder, "sum " + SUM.replace("z", "unwelcome"), "other.onnx")
    facts["unwelcome"] = error_of(lambda: harness.load(other, max_batch=2))

    facts["workspaces"] = [
        built(model, shapes=WIDE, max_workspace=size)[2] for size in (None, 1 << 20, 1 << 40)
    ]

    engine = harness.load(plan(), graphs=0, algorithms=True)
    facts["mismatch"] = error_of(engine.infer, {"x": rows(2), "z": rows(3)}), profile_for(engine, 2)
    facts["stripped"] = error_of(lambda: harness.load(plan(stripped=64), graphs=0))
    facts["refittable"] = harness.load(plan(stripped=0), graphs=0).ready

    for setter in ("setShapeValues", "setShapeValuesV2"):
        path = plan(
            inputs={"x": [-1, 4], "size": [1]},
            profiles=[{"x": WIDE["x"], "size": [[2], [3], [5]]}],
            shape_tensors=["size"],
            setter=setter,
        )
        try:
            facts[setter] = harness.load(path, graphs=0).profiles[0]["size"]
        except trt_async.InvalidModel as error:
            facts[setter] = str(error)

    if sys.argv[2] != "10.3":  # There it is a crash in the binding, which cannot be helped.
        small = {name: [[1, 4]] * 3 for name in "xz"}
        path = plan(profiles=[WIDE, small], broken_profiles=[1])
        facts["broken"] = error_of(lambda: profile_for(harness.load(path, graphs=0), 1))

facts["verdict"] = harness.report().verdict

# There is room for two of them, and for one pinned copy.
limits = {"memory_limit": 7 << 20, "pinned_limit": 5 << 20}
with trt_async.open_blocking(backend="tensorrt", logger=False, cache=False, **limits) as harness:
    engines = [harness.load(plan(bias=bias), graphs=0) for bias in range(4)]
    zeros = dict.fromkeys("xz", np.zeros((1, 4), np.float32))
    facts["biases"] = [engine.infer(zeros)["y"].item(0) for engine in engines * 2]
facts["paging"] = (
    harness.report().runs[0].gates["ledger"].checks["paging"],
    harness.report().verdict,
)
print(json.dumps(facts))
