"""The calls to Python models, and those that they make to other models."""

import json
from functools import partial

import numpy as np
from tritonclient.utils import InferenceServerException

from tests.triton.calls import ROWS, config, index, statistics, steps, without
from tests.triton.clients import X, over
from tests.triton.pipelines import ALL_TYPES, BROKEN_PYTHON, PYTHON

CODES = "UNKNOWN INTERNAL NOT_FOUND INVALID_ARG UNAVAILABLE UNSUPPORTED ALREADY_EXISTS CANCELLED"
FIELDS = "name backend input output instance_group parameters max_batch_size version_policy"


def texts(*values):
    return {"text": np.array([[value] for value in values], object)}


def extremes(kind):
    if kind in ("bool", "object"):
        return np.array([True, False] if kind == "bool" else [b"a", b""], kind)
    limits = (np.finfo if "float" in kind else np.iinfo)(kind)
    return np.array([limits.min, limits.max], kind)


EXTREMES = {f"i{name}": extremes(kind) for name, kind in ALL_TYPES.items()}


def ask(client, *what, model="probe", **options):
    return client.infer(model, {"what": np.array([json.dumps(what)], object)}, **options)


def said(client, *what, **options):
    return json.loads(ask(client, *what, **options)["outputs"]["said"]["values"][0])


def failure(call, *arguments, **options):
    """Its status, and whether the client is told the model's own words."""
    try:
        return call(*arguments, **options)
    except InferenceServerException as error:
        status = error.status().removeprefix("StatusCode.")
        return {"refused": status} | ({} if "no luck" in error.message() else {"told": False})


def fails(*what):
    return lambda client: failure(ask, client, *what)


def all_in_json(client):
    arrays = without(EXTREMES, "iFP16")
    outputs = client.outputs(*(f"o{name[1:]}" for name in arrays), binary_data=False)
    return client.infer("echo", client.inputs(arrays, binary_data=False), outputs=outputs)


def counted(client):
    """How much one answer adds to the statistics."""

    def counts():
        (found,) = statistics(client, "words")
        outcomes = (found["inference_stats"][key].get("count", 0) for key in ("success", "fail"))
        return np.array([found.get("inference_count", 0), *outcomes], int)

    before = counts()
    client.infer("words", texts("a", "b"))
    client.server.wait_until(lambda: (counts() - before)[1:].any())
    return (counts() - before).tolist()


def loads(topic, *groups):
    """Over HTTP alone, for Triton would load each a second time."""
    names = [name for group in groups for name in group]
    calls = {f"load {name}": lambda c, name=name: c.triton.load_model(name) for name in names}
    return over(topic, calls, ["http"])


PARAMETERS = {"tenant": "café", "count": 3, "urgent": True}

CALLS = loads("Python", PYTHON, BROKEN_PYTHON)
CALLS |= over(
    "Python",
    {
        "index": lambda c: index(c, "probe"),
        "index of a model that failed": lambda c: index(c, "failing"),
        "metadata": lambda c: c.get("model_metadata", "echo"),
        "metadata with a batch axis": lambda c: c.get("model_metadata", "words"),
        "configuration": lambda c: without(config(c, "probe"), "instance_group"),
        "configuration of instances": lambda c: config(c, "probe")["instance_group"],
        "completed metadata": lambda c: c.get("model_metadata", "completed"),
        "completed configuration": lambda c: without(config(c, "completed"), "instance_group"),
        "completed instances": lambda c: config(c, "completed")["instance_group"],
        "a completed model": lambda c: c.infer("completed", {"x": ROWS}),
        "the arguments of initialize": lambda c: said(c, "arguments"),
        "the fields that initialize gets": lambda c: said(c, "fields_of_the_configuration"),
        **{
            f"the {field} that initialize gets": lambda c, f=field: said(c, "configuration", f)
            for field in FIELDS.split()
        },
        "helpers": lambda c: said(c, "helpers"),
        "tensors": lambda c: said(c, "tensors"),
        "a plain request": lambda c: said(c, "fields"),
        "a request's id and outputs": lambda c: said(
            c, "fields", request_id="café", outputs=c.outputs("said")
        ),
        "a request's parameters": lambda c: said(c, "fields", parameters=PARAMETERS),
        "a request's timeout and priority": lambda c: said(c, "fields", timeout=10**8, priority=1),
        "a request's sequence": lambda c: said(c, "fields", sequence_id="a", sequence_end=True),
        "every type": lambda c: c.infer("echo", EXTREMES),
        "some optional inputs": lambda c: c.infer("echo", {"iFP32": X[0]}),
        "no optional inputs": lambda c: c.infer("echo", {}),
        "no elements": lambda c: c.infer("echo", {"iFP32": X[0, :0]}),
        "one output": lambda c: c.infer("echo", EXTREMES, outputs=c.outputs("oUINT64")),
        "an output that is left out": lambda c: c.infer(
            "echo", {"iFP32": X[0]}, outputs=c.outputs("oFP32", "oINT8")
        ),
        "classes": lambda c: c.infer("echo", EXTREMES, outputs=c.outputs("oINT16", class_count=1)),
        "an unknown input": lambda c: c.infer("echo", {"z": X[0]}),
        "an unknown output": lambda c: c.infer("echo", EXTREMES, outputs=c.outputs("z")),
        "a wrong type": lambda c: c.infer("echo", {"iFP64": X[0]}),
        "a wrong rank": lambda c: c.infer("echo", {"iFP32": X}),
        "only an optional input": lambda c: c.infer("completed", {"z": X}),
        "rows that disagree": lambda c: c.infer("completed", {"x": ROWS, "z": X}),
        "too many rows": lambda c: c.infer("words", texts(*"abcde")),
        "at once": lambda c: (
            c.at_once(6, "words", texts("a")) == [c.infer("words", texts("a"))] * 6
        ),
        "statistics": counted,
        "an error": fails("fail"),
        **{f"an error of {code}": fails("fail", code) for code in CODES.split()},
        "an exception": fails("throw", False),
        "a TritonModelException": fails("throw", True),
        "no responses": lambda c: ask(c, "give", []),
        "two responses": lambda c: ask(c, "twice"),
        "a response that is none": lambda c: ask(c, "give", [7]),
        "a list that is none": lambda c: ask(c, "give", "text"),
        "a response with no outputs": lambda c: ask(c, "nothing"),
        "a response by the sender": lambda c: ask(c, "send"),
        "an output with reshape": lambda c: ask(c, "output", "folded", [[1, 2], [3, 4]], "i4"),
        "an undeclared output": lambda c: ask(c, "output", "z", [1, 2], "i4"),
        "an output of another type": lambda c: ask(c, "output", "number", [1, 2], "f8"),
        "an output of another shape": lambda c: ask(c, "output", "number", [[1, 2, 3]], "i4"),
        "an output of str": lambda c: ask(c, "output", "said", ["café"], "O"),
        "an output of other objects": lambda c: ask(c, "output", "said", [1.5], "O"),
        "an output of fixed width": lambda c: ask(c, "output", "said", ["abc"], "S5"),
        "a sequence": lambda c: steps(c, (1, "start"), (1,), (1, "end"), model="steps"),
        "two sequences": lambda c: steps(
            c, (2, "start"), (3, "start"), (2, "end"), (3, "end"), model="steps"
        ),
        "a sequence named by text": lambda c: steps(
            c, ("é", "start"), ("é", "end"), model="named_steps"
        ),
        "a step with no start": lambda c: steps(c, (4,), model="steps"),
        "a step with no sequence": lambda c: c.infer("steps"),
    },
) | over("Python", {"every type in JSON": all_in_json}, ["http"])


def call(model="scale", inputs=None, outputs=("y",), **options):
    """One call for the model "caller" to make. Each input is its values and its type."""
    inputs = {"x": (X.tolist(), "f4")} if inputs is None else inputs
    return {"model": model, "inputs": inputs, "outputs": outputs, **options}


def makes(*calls):
    return lambda client: said(client, *calls, model="caller")


def to_words(*values, **options):
    return call("words", {"text": ([[value] for value in values], "O")}, ["upper"], **options)


def to_split(text, **options):
    return call("split", {"text": ([text], "O")}, ["word"], **options)


to_probe = partial(call, "probe", {"what": (['["fields"]'], "O")}, ["said"])

CALLS |= over(
    "between models",
    {
        "an engine": makes(call()),
        "a version": makes(call(model_version=2)),
        "no outputs named": makes(call(outputs=[])),
        "text": makes(to_words("café", "")),
        "an awaited call": makes(to_words("a", how="async")),
        "a plain request": makes(to_probe()),
        "a request's fields": makes(
            to_probe(request_id="a", correlation_id=7, flags=1, timeout=10**8)
        ),
        "a request's parameters": makes(to_probe(parameters=PARAMETERS)),
        "a sequence": makes(*(call("steps", correlation_id=9, flags=n) for n in (1, 0, 2))),
        "a sequence of an engine": makes(*(call("sum", correlation_id=9, flags=n) for n in (1, 2))),
        "an error": makes(to_words("REFUSE")),
        "an unknown model": makes(call("nobody")),
        "an unknown version": makes(call(model_version=7)),
        "an unknown output": makes(call(outputs=["z"])),
        "a missing input": makes(call(inputs={})),
        "a wrong type": makes(call(inputs={"x": (X.tolist(), "f8")})),
        "a wrong shape": makes(call(inputs={"x": ([[1]], "f4")})),
        "a stream": makes(to_split("a b c", how="stream")),
        "an awaited stream": makes(to_split("a b.", how="async stream")),
        "an empty stream": makes(to_split("", how="stream")),
        "a stream from a plain model": makes(call(how="stream")),
        "a decoupled model with no stream": makes(to_split("a")),
    },
)
