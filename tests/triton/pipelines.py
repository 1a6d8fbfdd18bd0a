"""Python models and ensembles. Both servers get the same files, and load them when asked."""

import shutil
from pathlib import Path

from tests.triton.twins import TYPES, parameter, tensor

SOURCES = Path(__file__).with_name("python_models")

ALL_TYPES = TYPES | {
    "UINT16": "uint16",
    "UINT32": "uint32",
    "UINT64": "uint64",
    "INT16": "int16",
    "FP64": "float64",
    "STRING": "object",
}
OPTIONAL = "optional: true"
WHAT = tensor("input", "what", "STRING", "1") + tensor("output", "said", "STRING", "1")
TEXT = tensor("input", "text", "STRING", "1")
UPPER = tensor("output", "upper", "STRING", "1")
X_TO_Y = tensor("input", "x") + tensor("output", "y")
KEY = "CORRID data_type: TYPE_UINT64"  # Triton 2.51 fails if this is a STRING.
BATCH = "max_batch_size: 4\n"


def _steps(strategy, **more):
    controls = {
        "start": "START fp32_false_true: [0, 1]",
        "end": "END int32_false_true: [5, 7]",
        "ready": "READY bool_false_true: [false, true]",
    }
    inputs = "".join(
        f'control_input {{ name: "{name}" control {{ kind: CONTROL_SEQUENCE_{kind} }} }}'
        for name, kind in (controls | more).items()
    )
    idle = "max_sequence_idle_microseconds: 60000000"
    said = tensor("output", "said", "STRING", "1")
    return f"{BATCH}{X_TO_Y}{said} sequence_batching {{ {idle} {strategy} {inputs} }}"


#: Each has the name of its file in ``SOURCES``, and a configuration.
PYTHON = {
    "echo": (
        "echo",
        "".join(
            tensor("input", f"i{n}", n, "-1", OPTIONAL) + tensor("output", f"o{n}", n, "-1")
            for n in ALL_TYPES
        ),
    ),
    "words": ("words", f"{BATCH}{TEXT}{UPPER}{tensor('output', 'length')} dynamic_batching {{}}"),
    "probe": (
        "probe",
        WHAT
        + tensor("output", "number", "INT32", "2")
        + tensor("output", "folded", "INT32", "4", "reshape { shape: [2, 2] }")
        + parameter("lanes", "café")
        + "instance_group { kind: KIND_CPU }",
    ),
    "caller": ("caller", WHAT),
    "completed": ("completed", ""),
    "steps": ("steps", _steps("oldest { max_candidate_sequences: 4 }", key=KEY)),
    "named_steps": ("steps", _steps("direct {}")),
    "split": (
        "split",
        TEXT
        + tensor("output", "word", "STRING", "1")
        + "model_transaction_policy { decoupled: true }",
    ),
}
BROKEN_PYTHON = {
    "contradicted": ("completed", tensor("input", "x", "INT32")),
    "failing": ("completed", parameter("fail", "yes")),
}


def step(model, inputs, outputs, version=-1):
    """Both maps are spelt "the member's=the ensemble's", with spaces between the pairs."""
    maps = [
        '{}_map {{ key: "{}" value: "{}" }}'.format(side, *pair.split("="))
        for side, pairs in (("input", inputs), ("output", outputs))
        for pair in pairs.split()
    ]
    return f'step {{ model_name: "{model}" model_version: {version} {" ".join(maps)} }}\n'


def ensemble(tensors, *steps):
    return f'platform: "ensemble"\n{tensors}ensemble_scheduling {{ {"".join(steps)} }}'


ENSEMBLES = {
    "branches": ensemble(
        BATCH + TEXT + UPPER + tensor("output", "y") + tensor("output", "negative"),
        step("scale", "x=length", "y=y", version=2),
        step("words", "text=text", "upper=upper length=length"),
        step("scale", "x=length", "negative=negative"),
    ),
    "chained": ensemble(
        BATCH + X_TO_Y + tensor("output", "z"),
        step("scale", "x=x", "y=y"),
        step("scale", "x=y", "y=z"),
    ),
    "twice": ensemble(
        BATCH + TEXT + UPPER + tensor("output", "length"),
        step("words", "text=text", "upper=between length=length"),
        step("words", "text=between", "upper=upper"),
    ),
    "nested": ensemble(
        BATCH + TEXT + tensor("output", "y"),
        step("branches", "text=text", "negative=between"),
        step("completed", "x=between", "y=y"),
    ),
    "unbatched": ensemble(
        X_TO_Y, step("scale", "x=x", "y=between"), step("ragged", "x=between", "y=y")
    ),
    "optional": ensemble(
        tensor("input", "a", "INT16", "-1")
        + tensor("input", "b", "FP64", "-1", OPTIONAL)
        + tensor("output", "c", "INT16", "-1")
        + tensor("output", "d", "FP64", "-1"),
        step("echo", "iINT16=a iFP64=b", "oINT16=c oFP64=d"),
    ),
    "probed": ensemble(WHAT, step("probe", "what=what", "said=said")),
    "stepped": ensemble(
        BATCH + X_TO_Y, step("steps", "x=x", "y=between"), step("sum", "x=between", "y=y")
    ),
    "streaming": ensemble(
        TEXT + UPPER,
        step("split", "text=text", "word=word"),
        step("words", "text=word", "upper=upper"),
    ),
}
_SCALE = step("scale", "x=x", "y=y")
BROKEN_ENSEMBLES = {
    "no_steps": ensemble(X_TO_Y),
    "unknown_member": ensemble(X_TO_Y, step("nobody", "x=x", "y=y")),
    "unknown_tensor": ensemble(X_TO_Y, step("scale", "z=x", "y=y")),
    "unmapped_input": ensemble(BATCH + X_TO_Y, step("reshaped", "x=x", "y=y")),
    "unused_input": ensemble(X_TO_Y + tensor("input", "z"), _SCALE),
    "unreached_output": ensemble(X_TO_Y + tensor("output", "z"), _SCALE),
    "unread_tensor": ensemble(X_TO_Y, step("scale", "x=x", "y=y negative=z")),
    "wrong_type": ensemble(tensor("input", "x", "INT32") + tensor("output", "y"), _SCALE),
    "wrong_shape": ensemble(tensor("input", "x", dims="5") + tensor("output", "y"), _SCALE),
    "larger_batch": ensemble("max_batch_size: 16\n" + X_TO_Y, _SCALE),
    "with_instances": ensemble(X_TO_Y + "instance_group { count: 2 }", _SCALE),
    "circle": ensemble(X_TO_Y, _SCALE, step("scale", "x=a", "y=b"), step("scale", "x=b", "y=a")),
    "own_member": ensemble(X_TO_Y, step("own_member", "x=x", "y=y")),
}


def add_to(repository):
    def add(name, config):
        (version := repository / name / "1").mkdir(parents=True)
        (version.parent / "config.pbtxt").write_text(config)
        return version

    for name, (source, config) in (PYTHON | BROKEN_PYTHON).items():
        shutil.copy(
            SOURCES / f"{source}.py", add(name, f'backend: "python"\n{config}') / "model.py"
        )
    for name, config in (ENSEMBLES | BROKEN_ENSEMBLES).items():
        add(name, config)
