"""Where we answer otherwise than Triton does. The manual repeats this list.

Under each reason are the calls that it concerns, with what we answer. A call that is named without
a transport differs on every one that has it.
"""

from typing import NamedTuple


class Refused(NamedTuple):
    http: int
    grpc: str


INVALID = Refused(400, "INVALID_ARGUMENT")
NOT_FOUND = Refused(404, "NOT_FOUND")
NO_ROUTE = Refused(404, "UNIMPLEMENTED")
UNAVAILABLE = Refused(503, "UNAVAILABLE")
ANSWERED = object()  # In whatever way: our own tests check how.

DIFFERENCES = {
    "There is no shared memory, tracing or log setting route.": {
        "extensions": [
            "binary_tensor_data",
            "classification",
            "model_configuration",
            "model_repository",
            "schedule_policy",
            "sequence",
            "statistics",
        ],
        "trace settings": NO_ROUTE,
        "log settings": NO_ROUTE,
        "http: shared memory status": NO_ROUTE,
        "an unknown region of shared memory": INVALID,
    },
    "A load request cannot choose the Python backend.": {"load with a configuration": INVALID},
    "TensorRT takes only the shapes within a model's ranges.": {"infer beyond the range": INVALID},
    "Text is refused as the id of a sequence whose model is given that id as a number.": {
        "text for an id that is a number": INVALID,
    },
    "A fault of the request or of the model's files gets a 4xx status, and not a 5xx.": {
        "http: a negative size": INVALID,
        "an id that is a number": INVALID,
        "a priority that is text": INVALID,
        "a negative priority": INVALID,
        "too few values": INVALID,
        "too many values": INVALID,
        "values that are text": INVALID,
        "malformed JSON": INVALID,
        "damaged gzip": INVALID,
        "an unknown encoding": Refused(415, ""),
        "load a broken model": INVALID,
        "Python: only an optional input": INVALID,
        "BYTES: a number in JSON": INVALID,
        "BYTES: null in JSON": INVALID,
        "BYTES: half a character in JSON": INVALID,
        "ensemble: load no_steps": INVALID,
        "ensemble: load unused_input": INVALID,
        "ensemble: load unreached_output": INVALID,
        "ensemble: load unread_tensor": INVALID,
        "ensemble: load with_instances": INVALID,
        "ensemble: load circle": INVALID,
    },
    "A model or version that is not served is not found, where Triton has other statuses too.": {
        "infer the replaced version": NOT_FOUND,
        "load an unknown model": NOT_FOUND,
        "readiness of an unknown model": NOT_FOUND,
    },
    "An ensemble that lacks a member is unavailable.": {
        "ensemble: load unknown_member": UNAVAILABLE,
        "ensemble: a member that was unloaded": UNAVAILABLE,
    },
    "An ensemble adds no sequence parameters to its answers.": {
        "ensemble: an answer's parameters": [],
    },
    "Bytes that are not UTF-8 are refused in an answer that is JSON.": {
        "BYTES: JSON out that is not UTF-8": INVALID,
    },
    "An empty final response names the version that ran.": {
        "decoupled: no responses and no version": [
            {
                "id": " ",
                "model_name": "split",
                "model_version": "1",
                "outputs": {},
                "parameters": {"triton_final_response": {"bool_param": True}},
            }
        ],
    },
    "Some requests that Triton refuses are answered.": {
        "classes of halves": ANSWERED,
        "JSON of halves": ANSWERED,
        "a reserved parameter": ANSWERED,
    },
    "A refusal in a stream names its model and is marked as final.": {
        "a refusal in a stream": {
            "id": "a",
            "modelName": "nobody",
            "modelVersion": "1",
            "parameters": {"triton_final_response": {"boolParam": True}},
        },
    },
    "The index says why a model's configuration cannot be read.": {
        "index of a broken model": [{"name": "broken", "state": "UNAVAILABLE", "reason": True}],
    },
    "No instance group is added to an engine's configuration.": {
        "configuration of instances": False
    },
    "The time of the copies is part of compute_infer.": {
        "statistics that have times": [True, "compute_infer", "success"],
    },
    "A request of a wrong shape counts as a failure.": {"statistics of a wrong request": 1},
    "Only batches that we join are counted by their size.": {
        "statistics by batch, with no batcher": False,
    },
}
OURS = {call: ours for calls in DIFFERENCES.values() for call, ours in calls.items()}


def listed_as(call):
    """Its key in ``OURS``, or None if we answer it as Triton does."""
    return next((key for key in (call, call.partition(": ")[2]) if key in OURS), None)


def is_as_listed(call, answer):
    ours = OURS[listed_as(call)]
    if isinstance(ours, Refused):
        status = str(ours.http) if call.startswith("http") else ours.grpc
        return answer in ({"refused": status}, {"refused": status, "fields": ["error"]})
    return "refused" not in answer if ours is ANSWERED else answer == ours
