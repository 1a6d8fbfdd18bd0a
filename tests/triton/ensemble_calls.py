"""The calls to ensembles, whose members are Python models and twins."""

import numpy as np

from tests.triton.calls import config, index, statistics, steps, without
from tests.triton.clients import X, over
from tests.triton.pipelines import BROKEN_ENSEMBLES, ENSEMBLES
from tests.triton.python_calls import PARAMETERS, ask, call, failure, loads, makes, said, texts

A, B = np.array([1, 2], np.int16), np.array([0.5])


def infer(client, *arguments, **options):
    """Less the parameters that Triton adds to every answer, which have a call of their own."""
    return without(client.infer(*arguments, **options), "parameters")


def configuration(client):
    """Less a field that is newer than the Triton of the record."""
    found = config(client, "branches")
    found["ensemble_scheduling"].pop("max_inflight_requests", None)
    return found


def counted(client):
    """The rows that one request adds to the ensemble's count, and to its member's."""

    def counts():
        found = (statistics(client, name)[0] for name in ("twice", "words"))
        return np.array([each.get("inference_count", 0) for each in found], int)

    before = counts()
    client.infer("twice", texts("a", "b"))
    client.server.wait_until(lambda: ((counts() - before) >= [2, 4]).all())
    return (counts() - before).tolist()


def without_a_member(client):
    client.triton.unload_model("echo")
    client.server.wait_until(lambda: index(client, "echo")[0]["state"] == "UNAVAILABLE")
    return infer(client, "optional", {"a": A})


def with_its_member_again(client):
    client.triton.load_model("optional")
    return [client.triton.is_model_ready("echo"), infer(client, "optional", {"a": A})]


CALLS = loads("ensemble", ENSEMBLES, BROKEN_ENSEMBLES)
CALLS |= over(
    "ensemble",
    {
        "index": lambda c: index(c, "branches"),
        "metadata": lambda c: c.get("model_metadata", "branches"),
        "configuration": configuration,
        "branches": lambda c: infer(c, "branches", texts("café", "a\0b"), request_id="a"),
        "an answer's parameters": lambda c: sorted(c.infer("chained").get("parameters", ())),
        "one output": lambda c: infer(c, "branches", texts("a"), outputs=c.outputs("negative")),
        "classes": lambda c: infer(
            c, "branches", texts("a"), outputs=c.outputs("y", class_count=1)
        ),
        "at once": lambda c: (
            c.at_once(6, "branches", texts("a")) == [c.infer("branches", texts("a"))] * 6
        ),
        "an output that a step reads": lambda c: infer(c, "chained"),
        "within an ensemble": lambda c: infer(c, "nested", texts("abc")),
        "a batch axis for one member": lambda c: infer(c, "unbatched", {"x": X[0]}),
        "an optional input": lambda c: infer(c, "optional", {"a": A, "b": B}),
        "an optional input left out": lambda c: infer(c, "optional", {"a": A}),
        "a missing input": lambda c: infer(c, "optional", {"b": B}),
        "an unknown input": lambda c: infer(c, "branches"),
        "a tensor between steps as an output": lambda c: infer(
            c, "twice", texts("a"), outputs=c.outputs("between")
        ),
        "too many rows": lambda c: infer(c, "branches", texts(*"abcde")),
        "an error in the first step": lambda c: failure(infer, c, "twice", texts("REFUSE")),
        "an error in the last step": lambda c: failure(infer, c, "twice", texts("refuse")),
        "a step that is not needed": lambda c: infer(
            c, "twice", texts("refuse"), outputs=c.outputs("length")
        ),
        "an exception in a step": lambda c: failure(ask, c, "throw", False, model="probed"),
        "a step with no outputs": lambda c: ask(c, "nothing", model="probed"),
        "what a step inherits": lambda c: said(
            c, "fields", model="probed", request_id="a", parameters=PARAMETERS, timeout=10**8
        ),
        "a sequence": lambda c: steps(c, (21, "start"), (21,), (21, "end"), model="stepped"),
        "a step with no start": lambda c: steps(c, (22,), model="stepped"),
        "called by a model": makes(call("nested", {"text": ([["ab"]], "O")})),
        "statistics": counted,
        "a member that was unloaded": without_a_member,
        "a load brings back its member": with_its_member_again,
    },
)
