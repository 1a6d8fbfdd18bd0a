"""The calls to the server itself and to the twins, which are the first part of the script."""

import gzip
import json
import zlib

import grpc
import numpy as np
from google.protobuf.json_format import MessageToDict
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import InferResult, service_pb2, service_pb2_grpc

from tests.triton.clients import X, outcome
from tests.triton.twins import TYPES

CALLS = {}  # By transport and name.
ROWS = np.arange(12, dtype=np.float32).reshape(3, 4)
TYPED = {f"i{name}": np.array([0, 100], kind) for name, kind in TYPES.items()}


def add(calls, transports=("http", "grpc")):
    CALLS.update({f"{t}: {name}": call for t in transports for name, call in calls.items()})


def without(fields, *names):
    return {name: value for name, value in fields.items() if name not in names}


def metadata(client, *arguments):
    """The twins' platforms differ."""
    return without(client.get("model_metadata", *arguments), "platform")


def config(client, *arguments):
    found = client.get("model_config", *arguments)
    return without(found.get("config", found), "platform", "backend", "default_model_filename")


def batcher(client):
    """Over HTTP, Triton spells the dims of an initial state as text, unlike any other number."""
    found = config(client, "total")["sequence_batching"]
    (initial,) = found["state"][0]["initial_state"]
    initial["dims"] = [int(size) for size in initial["dims"]]
    return found


add(
    {
        "live": lambda c: c.triton.is_server_live(),
        "ready": lambda c: c.triton.is_server_ready(),
        "server metadata": lambda c: sorted(c.get("server_metadata")),
        "extensions": lambda c: sorted(c.get("server_metadata")["extensions"]),
        "model ready": lambda c: c.triton.is_model_ready("scale"),
        "version ready": lambda c: [c.triton.is_model_ready("scale", v) for v in "1234"],
        "unknown model ready": lambda c: c.triton.is_model_ready("nobody"),
        "metadata": lambda c: metadata(c, "scale"),
        "metadata of a version": lambda c: metadata(c, "scale", "2"),
        "metadata of every type": lambda c: metadata(c, "types"),
        "metadata with a dynamic axis": lambda c: metadata(c, "ragged"),
        "metadata with reshape": lambda c: metadata(c, "reshaped"),
        "metadata with state": lambda c: metadata(c, "total"),
        "metadata of an unknown model": lambda c: metadata(c, "nobody"),
        "metadata of an unknown version": lambda c: metadata(c, "scale", "1"),
        "configuration": lambda c: without(config(c, "scale"), "instance_group"),
        "configuration of instances": lambda c: bool(config(c, "scale").get("instance_group")),
        "configuration with reshape": lambda c: config(c, "reshaped", "1")["input"],
        "configuration with state": batcher,
        "configuration of an unknown model": lambda c: config(c, "nobody"),
        "trace settings": lambda c: bool(c.get("trace_settings")),
        "log settings": lambda c: bool(c.get("log_settings")),
        "shared memory status": lambda c: bool(c.get("system_shared_memory_status")),
    }
)


def classes(client, count, model="scale", x=X, output="y"):
    return client.infer(model, {"x": x}, outputs=client.outputs(output, class_count=count))


def in_shared_memory(client):
    (x,) = client.inputs({"x": X})
    x.set_shared_memory("region", X.nbytes)
    return client.infer(inputs=[x])


def with_shape(client, shape):
    (x,) = client.inputs({"x": X})
    x.set_shape(shape)
    return client.infer(inputs=[x])


def one_value(client, shape):
    (x,) = client.inputs({"x": X[0, :1]})
    x.set_shape(shape)
    return client.infer("single", [x])


def refusals(outcomes):
    return sorted({each["refused"] for each in outcomes if "refused" in each})


add(
    {
        "infer": lambda c: c.infer(),
        "infer with an id": lambda c: c.infer(request_id="café 1"),
        "infer several rows": lambda c: c.infer(inputs={"x": ROWS}),
        "infer a version": lambda c: c.infer(model_version="2"),
        "infer one output": lambda c: c.infer(outputs=c.outputs("negative")),
        "infer every type": lambda c: c.infer("types", TYPED),
        "infer a dynamic axis": lambda c: c.infer("ragged", {"x": ROWS.ravel()}),
        "infer no elements": lambda c: c.infer("ragged", {"x": X[0, :0]}),
        "infer beyond the range": lambda c: c.infer("ragged", {"x": np.ones(17, "f4")})["outputs"][
            "y"
        ]["shape"],
        "infer with reshape": lambda c: c.infer("reshaped", {"x": ROWS, "gain": ROWS[:, 1:2]}),
        "infer with a parameter of the client's": lambda c: c.infer(parameters={"tenant": "a"}),
        "infer at once": lambda c: c.at_once(6, "scale", {"x": X}) == [c.infer()] * 6,
        "top classes": lambda c: classes(c, 2),
        "top classes of several rows": lambda c: classes(c, 2, x=ROWS),
        "more classes than there are": lambda c: classes(c, 9),
        "classes with no labels": lambda c: classes(c, 1, output="negative"),
        "classes with no batch axis": lambda c: classes(c, 2, "ragged", X[0]),
        "classes of integers": lambda c: c.infer(
            "types", TYPED, outputs=c.outputs("oINT32", class_count=1)
        ),
        "classes of halves": lambda c: c.infer(
            "types", TYPED, outputs=c.outputs("oFP16", class_count=1)
        ),
        "a priority": lambda c: c.infer(priority=1),
        "a priority beyond the levels": lambda c: c.infer(priority=9),
        "a priority with no levels": lambda c: c.infer("ragged", {"x": X[0]}, priority=1),
        "a timeout that is met": lambda c: c.infer(timeout=60_000_000),
        "a timeout that passes": lambda c: refusals(
            c.at_once(6, "hurried", {"x": X[0]}, timeout=1000)
        ),
        "a full queue": lambda c: refusals(c.at_once(6, "crowded", {"x": X[0]})),
        "an unknown model": lambda c: c.infer("nobody"),
        "a version that is not served": lambda c: c.infer(model_version="1"),
        "version 0": lambda c: c.infer(model_version="0"),
        "a version that is no number": lambda c: c.infer(model_version="newest"),
        "an unknown input": lambda c: c.infer(inputs={"z": X}),
        "an input too many": lambda c: c.infer(inputs={"x": X, "z": X}),
        "an input twice": lambda c: c.infer(inputs=c.inputs({"x": X}) * 2),
        "a missing input": lambda c: c.infer("reshaped"),
        "no inputs": lambda c: c.infer(inputs=[]),
        "an unknown output": lambda c: c.infer(outputs=c.outputs("z")),
        "an output twice": lambda c: c.infer(outputs=c.outputs("y", "y")),
        "a wrong type": lambda c: c.infer(inputs={"x": X.astype("f8")}),
        "strings": lambda c: c.infer(inputs={"x": np.array([[b"a"] * 4], object)}),
        "a wrong size": lambda c: c.infer(inputs={"x": X[:, :3]}),
        "no batch axis": lambda c: c.infer(inputs={"x": X[0]}),
        "the shape after reshape": lambda c: c.infer(
            "reshaped", {"x": X.reshape(1, 2, 2), "gain": X[:, 0]}
        ),
        "too many rows": lambda c: c.infer(inputs={"x": np.ones((9, 4), "f4")}),
        "no rows": lambda c: c.infer(inputs={"x": X[:0]}),
        "rows that disagree": lambda c: c.infer("reshaped", {"x": ROWS, "gain": X[:, :1]}),
        "too little data": lambda c: with_shape(c, [2, 4]),
        "a negative size": lambda c: with_shape(c, [-1, 4]),
        "one value": lambda c: one_value(c, [1]),
        "one value with no axis": lambda c: one_value(c, []),
        "an unknown region of shared memory": in_shared_memory,
    }
)


def steps(client, *script, model="total"):
    """Each step is a sequence's id, with "start" or "end" where it has them."""

    def step(key, *flags):
        flags = {f"sequence_{flag}": True for flag in flags}
        found = client.infer(model, sequence_id=key, **flags)
        return {name: output["values"] for name, output in found["outputs"].items()}

    return [outcome(step, *each) for each in script]


ALONE = {"sequence_id": 9, "sequence_start": True, "sequence_end": True}

add(
    {
        "a sequence": lambda c: steps(c, (1, "start"), (1,), (1, "end")),
        "a sequence of one step": lambda c: c.infer("total", **ALONE),
        "two sequences": lambda c: steps(
            c, (2, "start"), (3, "start"), (2,), (3, "end"), (2, "end")
        ),
        "a sequence named by text": lambda c: steps(c, ("a", "start"), ("a", "end"), model="sum"),
        "text for an id that is a number": lambda c: steps(c, ("a", "start", "end"))[0],
        "a sequence that starts again": lambda c: steps(c, (4, "start"), (4, "start"), (4, "end")),
        "a step after the end": lambda c: steps(c, (5, "start", "end"), (5,)),
        "a step with no start": lambda c: steps(c, (6,)),
        "a step with no sequence": lambda c: c.infer("total"),
        "a step of several rows": lambda c: c.infer("total", {"x": ROWS}, **ALONE),
        "a step that gives its state": lambda c: c.infer("sum", {"x": X, "before": X}, **ALONE),
        "a step that asks for its state": lambda c: c.infer(
            "sum", outputs=c.outputs("after"), **ALONE
        ),
        "a sequence on a model with none": lambda c: c.infer(**ALONE),
    }
)


def index(client, name):
    found = client.get("model_repository_index")
    entries = found["models"] if client.transport == "grpc" else found
    return [
        entry | {"reason": True} if entry.get("reason") else entry
        for entry in entries
        if entry["name"] == name
    ]


def statistics(client, *arguments):
    return client.get("inference_statistics", *arguments)["model_stats"]


def timeless(value):
    if isinstance(value, list):
        return [timeless(item) for item in value]
    if isinstance(value, dict):
        return {k: timeless(v) for k, v in without(value, "ns", "last_inference").items()}
    return value


def counted(client):
    for x in (X, ROWS):
        client.infer(client.transport, {"x": x})
    return timeless(statistics(client, client.transport))


def timed(client):
    """The time in the queue is left out, for it may well be none."""
    (found,) = statistics(client, client.transport)
    phases = without(found["inference_stats"], "queue")
    return [bool(found["last_inference"]), *sorted(k for k in phases if phases[k].get("ns"))]


def failures(client):
    outcome(client.infer, client.transport, {"x": X[:, :3]})
    (found,) = statistics(client, client.transport)
    return int(found["inference_stats"]["fail"].get("count", 0))


def newer(client):
    client.server.twins.add(client.transport, 2)
    client.triton.load_model(client.transport)
    return client.infer(client.transport)


def unloaded(client):
    """Triton answers before it has finished."""
    client.triton.unload_model(client.transport)
    states = lambda: {entry["state"] for entry in index(client, client.transport)}  # noqa: E731
    client.server.wait_until(lambda: states() == {"UNAVAILABLE"})
    return index(client, client.transport)


def versions_counted(client, *arguments):
    return sorted([each["name"], each["version"]] for each in statistics(client, *arguments))


add(
    {
        "index of versions": lambda c: index(c, "scale"),
        "index before a load": lambda c: index(c, c.transport),
        "infer before a load": lambda c: c.infer(c.transport),
        "load": lambda c: c.triton.load_model(c.transport),
        "index after a load": lambda c: index(c, c.transport),
        "statistics": counted,
        "statistics that have times": timed,
        "statistics of a wrong request": failures,
        "statistics by batch, with no batcher": lambda c: bool(
            statistics(c, "reshaped")[0].get("batch_stats")
        ),
        "statistics of each version": lambda c: versions_counted(c, "scale"),
        "statistics of one version": lambda c: versions_counted(c, "scale", "2"),
        "statistics of every model": lambda c: versions_counted(c),
        "statistics of an unknown model": lambda c: statistics(c, "nobody"),
        "statistics of an unknown version": lambda c: statistics(c, "scale", "7"),
        "load again": lambda c: c.triton.load_model(c.transport),
        "load a newer version": newer,
        "infer the replaced version": lambda c: c.infer(c.transport, model_version="1"),
        "unload": unloaded,
        "ready after an unload": lambda c: [
            c.triton.is_model_ready(c.transport),
            c.triton.is_server_ready(),
        ],
        "infer after an unload": lambda c: c.infer(c.transport),
        "metadata after an unload": lambda c: metadata(c, c.transport),
        "unload again": lambda c: c.triton.unload_model(c.transport, unload_dependents=True),
        "unload an unknown model": lambda c: c.triton.unload_model("nobody"),
        "load an unknown model": lambda c: c.triton.load_model("nobody"),
        "load a broken model": lambda c: c.triton.load_model("broken"),
        "index of a broken model": lambda c: index(c, "broken"),
        "load with a configuration": lambda c: c.triton.load_model(
            "ragged", config=json.dumps(RAGGED)
        ),
    }
)
RAGGED = {
    "backend": "python",
    "input": [{"name": "x", "data_type": "TYPE_FP32", "dims": [-1]}],
    "output": [{"name": "y", "data_type": "TYPE_FP32", "dims": [-1]}],
}

INFER = "/v2/models/scale/infer"
JSON_X = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": X[0].tolist()}
BODY = json.dumps({"inputs": [JSON_X]}).encode()


def post(client, x=None, **fields):
    return client.request("POST", INFER, json={"inputs": [JSON_X | (x or {})], **fields})


def send(client, body, path=INFER, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return client.request("POST", path, content=body, headers=headers)


def raw(client, model, data):
    return send(client, data, f"/v2/models/{model}/infer", Inference_Header_Content_Length="0")


def all_in_json(client):
    names = [name for name in TYPES if name != "FP16"]  # The client sends that only as binary.
    inputs = client.inputs({f"i{name}": TYPED[f"i{name}"] for name in names}, binary_data=False)
    outputs = client.outputs(*(f"o{name}" for name in names), binary_data=False)
    return client.infer("types", inputs + client.inputs({"iFP16": TYPED["iFP16"]}), outputs=outputs)


def compressed(client, how):
    return client.infer(request_compression_algorithm=how, response_compression_algorithm=how)


add(
    {
        "JSON": post,
        "JSON of every type": all_in_json,
        "JSON of halves": lambda c: c.infer(
            "types", TYPED, outputs=c.outputs("oFP16", binary_data=False)
        ),
        "nested JSON": lambda c: post(c, {"data": X.tolist()}),
        "JSON nested in another way": lambda c: post(c, {"data": X.reshape(2, 2).tolist()}),
        "classes in JSON": lambda c: c.infer(
            outputs=c.outputs("y", binary_data=False, class_count=2)
        ),
        "JSON in and binary out": lambda c: post(c, parameters={"binary_data_output": True}),
        "an empty list of outputs": lambda c: post(c, outputs=[]),
        "an unknown field": lambda c: post(c, model_name="scale"),
        "an unknown field of an input": lambda c: post(c, {"note": 1}),
        "a misspelt field": lambda c: post(c, output=[{"name": "y"}]),
        "an id that is a number": lambda c: post(c, id=7),
        "a priority that is text": lambda c: post(c, parameters={"priority": "high"}),
        "a negative priority": lambda c: post(c, parameters={"priority": -1}),
        "a reserved parameter": lambda c: post(c, parameters={"triton_secret": 1}),
        "no classes": lambda c: post(
            c, outputs=[{"name": "y", "parameters": {"classification": 0}}]
        ),
        "too few values": lambda c: post(c, {"data": [1, 2, 3]}),
        "too many values": lambda c: post(c, {"data": [1, 2, 3, 4, 5]}),
        "values that are text": lambda c: post(c, {"data": list("abcd")}),
        "an unknown datatype": lambda c: post(c, {"datatype": "float"}),
        "malformed JSON": lambda c: send(c, BODY[:-1]),
        "an empty body": lambda c: send(c, b""),
        "gzip": lambda c: compressed(c, "gzip"),
        "deflate": lambda c: compressed(c, "deflate"),
        "damaged gzip": lambda c: send(c, gzip.compress(BODY)[:20], Content_Encoding="gzip"),
        "an unknown encoding": lambda c: send(c, zlib.compress(BODY), Content_Encoding="br"),
        "raw binary": lambda c: raw(c, "scale", X.tobytes()),
        "raw binary with a dynamic axis": lambda c: raw(c, "ragged", ROWS.tobytes()),
        "raw binary of a wrong size": lambda c: raw(c, "scale", bytes(15)),
        "raw binary for two inputs": lambda c: raw(c, "reshaped", X.tobytes()),
        "a header length past the body": lambda c: send(
            c, BODY, Inference_Header_Content_Length="999"
        ),
        "a header length that is no number": lambda c: send(
            c, BODY, Inference_Header_Content_Length="x"
        ),
        "index of ready models": lambda c: sorted(
            {e["name"] for e in send(c, b'{"ready": true}', "/v2/repository/index")["body"]}
        ),
        "readiness of an unknown model": lambda c: c.request("GET", "/v2/models/nobody/ready"),
        "an unknown route": lambda c: c.request("GET", "/v2/nothing"),
        "an unknown route of a model": lambda c: c.request("GET", "/v2/models/scale/nothing"),
        "a route outside the protocol": lambda c: c.request("GET", "/"),
        "GET for POST": lambda c: c.request("GET", INFER),
        "POST for GET": lambda c: send(c, b"", "/v2/models/scale/config"),
        "generate": lambda c: send(c, json.dumps({"x": [1, 2]}), "/v2/models/ragged/generate"),
    },
    ["http"],
)


def over_channel(client, call):
    with grpc.insecure_channel(client.server.grpc) as channel:
        try:
            return call(channel)
        except grpc.RpcError as error:
            return {"refused": error.code().name}


def contents(client, model, arrays, raw=()):
    """With typed fields in place of bytes, as the clients for other languages often send."""
    fields = {"BOOL": "bool", "UINT8": "uint", "INT64": "int64", "FP32": "fp32"}
    request = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=raw)
    for given, array in zip(client.inputs(arrays), arrays.values(), strict=True):
        tensor = request.inputs.add(name=given.name(), datatype=given.datatype(), shape=array.shape)
        values = getattr(tensor.contents, fields.get(tensor.datatype, "int") + "_contents")
        values.extend(array.ravel().tolist())

    def call(channel):
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        return client.plain(InferResult(stub.ModelInfer(request)))

    return over_channel(client, call)


def health(client):
    request = health_pb2.HealthCheckRequest()
    return over_channel(client, lambda to: health_pb2_grpc.HealthStub(to).Check(request).status)


def streamed(client, *requests):
    """All are sent before any is read."""
    with client.stream() as receive:
        for model, options in requests:
            client.triton.async_stream_infer(model, client.inputs({"x": X}), **options)
        return [receive() for _ in requests]


def after_an_error(client):
    with client.stream() as receive:
        outcomes = []
        for model in ("nobody", "scale"):
            client.triton.async_stream_infer(model, client.inputs({"x": X}))
            outcomes.append(receive())
        return outcomes


def error_in_a_stream(client, model, count=1):
    """The first failure of so many requests. Triton's client would show only its text."""
    x = {"name": "x", "datatype": "FP32", "shape": [4]}
    request = service_pb2.ModelInferRequest(
        model_name=model, model_version="1", id="a", inputs=[x], raw_input_contents=[X.tobytes()]
    )
    request.parameters["timeout"].int64_param = 1000

    def ask(channel):
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        replies = list(stub.ModelStreamInfer(iter([request] * count)))
        return MessageToDict(next(each for each in replies if each.error_message).infer_response)

    return over_channel(client, ask)


STEPS = [{"sequence_start": True}, {}, {}, {"sequence_end": True}]

add(
    {
        "health": health,
        "typed contents": lambda c: contents(c, "scale", {"x": X}),
        "typed contents of a wrong type": lambda c: contents(c, "scale", {"x": X.astype("i4")}),
        "typed contents and bytes": lambda c: contents(c, "scale", {"x": X}, [X.tobytes()]),
        "gzip": lambda c: c.infer(compression_algorithm="gzip"),
        "deflate": lambda c: c.infer(compression_algorithm="deflate"),
        "a stream": lambda c: streamed(c, ("scale", {"request_id": "1"})),
        "a stream of steps": lambda c: streamed(
            c, *(("sum", {"sequence_id": 8, **s}) for s in STEPS)
        ),
        "a stream with final responses": lambda c: streamed(
            c, ("scale", {"enable_empty_final_response": True})
        ),
        "a stream after an error": after_an_error,
        "a model's error in a stream": lambda c: error_in_a_stream(c, "hurried", 6),
        "a refusal in a stream": lambda c: error_in_a_stream(c, "nobody"),
        "an unknown method": lambda c: over_channel(
            c, lambda to: to.unary_unary("/inference.GRPCInferenceService/Nothing")(b"")
        ),
    },
    ["grpc"],
)
