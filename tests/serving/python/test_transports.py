"""What Python models need of HTTP and gRPC, in a real server with and without a front end."""

import json
import queue
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.serving.grpc.test_fuzzing import FIELDS
from tests.serving.processes import started
from tests.serving.python.support import Folder
from tests.serving.support import (
    JSON_SIZE,
    NUMBERS,
    connect,
    event_in,
    fetch,
    in_binary,
    tensor,
    wait_for,
)
from trt_async.serving.strings import Strings

MIB = 1 << 20
BUDGET = 64 * MIB
WIDE = ("INT16", "UINT16", "UINT32", "UINT64", "FP64")
TEXTS = [b"", b"a\0", b'"data":[', 'é😀\\"]}'.encode(), b"x" * 100_000]

ECHO = """
def execute(self, requests):
    return [self.one(request, json.loads(request.parameters())) for request in requests]
def one(self, request, given):
    if "code" in given:
        code = getattr(pb.TritonError, given["code"])
        return pb.InferenceResponse(error=pb.TritonError("no", code))
    if "wait" in given: wait(given["wait"])
    outputs = [pb.Tensor(x.name().lower(), x.as_numpy()) for x in request.inputs()]
    if "stray" in given: outputs = [pb.Tensor("bytes", np.int8([[1, 2]]))]
    parameters = {"got": request.parameters(), "n": -1, "b": True}
    return pb.InferenceResponse(outputs, parameters=parameters)
"""
TALK = """
def execute(self, requests):
    for request in requests: threading.Thread(target=self.talk, args=[request]).start()
def talk(self, request):
    sender, words = request.get_response_sender(), request.request_id().split()
    for number, word in enumerate(words):
        if word == "say": sender.send(answer([number]))
        if word == "fail": sender.send(pb.InferenceResponse(error=pb.TritonError("no")))
        if word == "last": return sender.send(answer([number]), FINAL)
        if word == "blank": return sender.send(pb.InferenceResponse([]), FINAL)
        if word.startswith("wait"): wait(word)
        while word.startswith("flood") and not request.is_cancelled():
            sender.send(answer(np.zeros(1 << 14)))
            with (SIGNALS / word).open("a") as file: file.write(".")
    tell(f"ended {words[-1]}")
    sender.send(flags=FINAL)
"""


def declared(datatype):
    about = f"data_type: TYPE_{datatype.replace('BYTES', 'STRING')} dims: -1"
    given = f'input {{ name: "{datatype}" {about} optional: true }}'
    return f'{given} output {{ name: "{datatype.lower()}" {about} }}'


@pytest.fixture(scope="module", params=[0, 1], ids="{} workers".format)
def server(request, tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("server") / "models")
    folder.add("echo", ECHO, tensors=" ".join(map(declared, ("BYTES", *WIDE))))
    folder.add("raw", ECHO, tensors=declared("BYTES"))
    folder.add("talk", TALK, "model_transaction_policy { decoupled: true }")
    options = (f"--model-repository={folder.path}", "--allow-python-models", "--grpc-port=0")
    unprobed = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
    with (
        started(*options, f"--workers={request.param}", f"--budget={BUDGET}") as server,
        grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", unprobed) as channel,
    ):
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        yield SimpleNamespace(port=server.port, stub=stub, folder=folder)
        if request.param:
            wait_for(lambda: server.held(1) < MIB)


def post(server, *inputs, model="echo", **fields):
    body = json.dumps({"inputs": inputs, **fields})
    return fetch(server.port, f"/v2/models/{model}/infer", body)


def message(**fields):
    return service_pb2.ModelInferRequest(**{"model_name": "echo", **fields})


def talk(script, **fields):
    x = {"name": "x", "datatype": "FP32", "shape": [1], "contents": {"fp32_contents": [1]}}
    return message(model_name="talk", id=script, inputs=[x], **fields)


def summary(response):
    inner = response.infer_response
    said = [int(np.frombuffer(raw, np.float32)[0]) for raw in inner.raw_output_contents]
    final = inner.parameters["triton_final_response"].bool_param
    return "error" if response.error_message else next(iter(said), None), final


@pytest.mark.parametrize("binary_in", [False, True])
@pytest.mark.parametrize("binary_out", [False, True])
def test_strings_and_wide_numbers_cross_http(server, binary_in, binary_out):
    given = {name: NUMBERS[name] for name in WIDE} | {"BYTES": np.array(TEXTS, object)}
    inputs = [
        triton.InferInput(name, x.shape, name).set_data_from_numpy(x, binary_in)
        for name, x in given.items()
    ]
    outputs = [triton.InferRequestedOutput(name.lower(), binary_out) for name in given]
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        result = client.infer("echo", inputs, outputs=outputs)
    for name, x in given.items():
        y = result.as_numpy(name.lower()).tolist()
        assert [each.encode() if type(each) is str else each for each in y] == x.tolist()


@pytest.mark.parametrize("raw", [False, True])
def test_strings_and_wide_numbers_cross_grpc(server, raw):
    texts = [*TEXTS, b"\xff"]
    values = {name: NUMBERS[name].tolist() for name in WIDE} | {"BYTES": texts}
    binary = [NUMBERS[name].tobytes() for name in WIDE] + [Strings.of(texts, (6,)).data.tobytes()]
    request = message(raw_input_contents=binary * raw)
    for name, each in values.items():
        field = next(field for field, (takers, _) in FIELDS.items() if name in takers)
        contents = None if raw else {field: each}
        request.inputs.add(name=name, datatype=name, shape=[len(each)], contents=contents)
    response = server.stub.ModelInfer(request)
    assert [output.datatype for output in response.outputs] == list(values)
    assert response.raw_output_contents == binary


def test_a_raw_body_is_one_element(server):
    answer = fetch(server.port, "/v2/models/raw/infer", b"\xff\0", {JSON_SIZE: 0})
    assert answer.json["outputs"][0]["shape"] == [1]
    assert answer.body.endswith(b"}\2\0\0\0\xff\0")


def test_bytes_that_json_cannot_hold_are_refused_and_not_altered(server):
    body, size = in_binary(b"\1\0\0\0\xff", [1], "BYTES")
    body = body.replace(b'"x"', b'"BYTES"')
    answer = fetch(server.port, "/v2/models/echo/infer", body, {JSON_SIZE: size + 4})
    assert answer.status == 400
    assert "output 'bytes' has bytes that are not UTF-8" in answer.json["error"]


def test_an_output_may_be_absent_or_unlike_its_declaration(server):
    wanted = [{"name": "fp64"}, {"name": "bytes"}]
    assert post(server, outputs=wanted).json["outputs"] == []
    assert not server.stub.ModelInfer(message(outputs=wanted)).outputs
    stray = post(server, outputs=wanted, parameters={"stray": 1}).json["outputs"]
    assert stray == [tensor([1, 2], [1, 2], "INT8", "bytes")]


def test_only_numbers_are_classified(server):
    wanted = [{"name": "bytes", "parameters": {"classification": 1}}]
    answer = post(server, tensor(["a"], [1], "BYTES", "BYTES"), outputs=wanted)
    assert (answer.status, "only numbers" in answer.json["error"]) == (400, True)


def test_custom_parameters_go_both_ways(server):
    custom = {"a": 1, "b": 1.5, "c": "é", "d": False}
    got = post(server, parameters=custom | {"priority": 0, "binary_data_output": True}).json
    assert json.loads(got["parameters"].pop("got")) == custom
    assert got["parameters"] == {"n": -1, "b": True}
    given = {"a": {"double_param": 1.5}, "timeout": {"int64_param": 0}}
    got = server.stub.ModelInfer(message(parameters=given)).parameters
    assert json.loads(got["got"].string_param) == {"a": 1.5}
    assert (got["n"].int64_param, got["b"].bool_param) == (-1, True)


@pytest.mark.parametrize("parameters", [{"triton_a": 1}, {"a": [1]}, {"a": None}, {"a": 2**64}])
def test_a_reserved_or_ill_typed_parameter_is_refused(server, parameters):
    answer = post(server, parameters=parameters)
    assert (answer.status, repr(*parameters) in answer.json["error"]) == (400, True)


@pytest.mark.parametrize(
    ("code", "status", "name"),
    [
        ("UNKNOWN", 400, "UNKNOWN"),
        ("UNSUPPORTED", 501, "UNIMPLEMENTED"),
        ("ALREADY_EXISTS", 400, "ALREADY_EXISTS"),
        ("CANCELLED", 400, "CANCELLED"),
        ("INTERNAL", 500, "INTERNAL"),
    ],
)
def test_a_models_code_gives_tritons_status(server, code, status, name):
    assert post(server, parameters={"code": code}).status == status
    call = server.stub.ModelInfer.future(message(parameters={"code": {"string_param": code}}))
    assert (call.code().name, "no" in call.details()) == (name, True)


def test_a_decoupled_model_needs_a_stream(server):
    assert post(server, tensor([1], [1]), model="talk").status == 501
    assert server.stub.ModelInfer.future(talk("say")).code().name == "UNIMPLEMENTED"


@pytest.mark.parametrize(
    ("script", "opted_in", "responses"),
    [
        ("say say", False, [(0, False), (1, False)]),
        ("say blank", False, [(0, False), (None, True)]),
        ("say", True, [(0, False), (None, True)]),
        ("say last", True, [(0, False), (1, True)]),
        ("say fail last", False, [(0, False), ("error", False), (2, True)]),
        pytest.param("say " * 1000, False, [(n, False) for n in range(1000)], id="many windows"),
    ],
)
def test_decoupled_responses(server, script, opted_in, responses):
    parameters = {"triton_enable_empty_final_response": {"bool_param": opted_in}}
    got = list(server.stub.ModelStreamInfer(iter([talk(script, parameters=parameters)])))
    assert list(map(summary, got)) == responses
    assert {each.infer_response.id for each in got} == {script}


def generate(server, route, model="talk", **fields):
    return fetch(server.port, f"/v2/models/{model}/{route}", json.dumps(fields))


@pytest.mark.parametrize(
    ("script", "status", "said"),
    [
        ("quiet", 200, []),
        ("say say", 200, [0, 1]),
        ("say blank", 200, [0, None]),
        ("say fail last", 200, [0, "model 'talk': no", 2]),
        ("fail say", 500, ["model 'talk': no", 1]),
        pytest.param("say " * 1000, 200, [*range(1000)], id="many windows"),
    ],
)
def test_decoupled_responses_as_events(server, script, status, said):
    answer = generate(server, "generate_stream", id=script, x=1)
    assert answer.status == status
    assert [event.get("error", event.get("y")) for event in answer.events] == said


def test_generate_takes_a_decoupled_model_only_for_one_response(server):
    assert generate(server, "generate", id="quiet say", x=1).json["y"] == 1
    answer = generate(server, "generate", id="flood2", x=1)
    assert (answer.status, "several responses" in answer.json["error"]) == (400, True)
    wait_for((server.folder.path.parent / "ended flood2").exists)


def test_text_and_parameters_cross_the_generate_routes(server):
    text = 'a\n\ndata: {"error":"é"}\r\u2028\x85😀'
    fields = {"model": "raw", "BYTES": text, "top": 1, "parameters": {"inner": "x"}}
    (event,) = generate(server, "generate_stream", **fields).events
    assert event == generate(server, "generate", **fields).json
    assert json.loads(event.pop("got")) == {"top": 1, "inner": "x"}
    assert event == {"model_name": "raw", "model_version": "1", "bytes": text, "n": -1, "b": True}


def test_a_client_that_leaves_its_events_cancels_the_model(server):
    with connect(server.port) as connection:
        connection.request("POST", "/v2/models/talk/generate_stream", '{"id":"flood3","x":1}')
        with connection.getresponse() as response:
            assert event_in(response.readline())["y"] == [0] * (1 << 14)
    wait_for((server.folder.path.parent / "ended flood3").exists)


def test_a_client_may_ask_that_an_error_end_the_stream(server):
    strict = [("triton_grpc_error", "true")]
    call = server.stub.ModelStreamInfer(iter([talk("say fail say")]), metadata=strict)
    assert summary(next(call)) == (0, False)
    with pytest.raises(grpc.RpcError):
        next(call)
    assert call.code().name == "INTERNAL"


def test_decoupled_responses_neither_wait_for_other_requests_nor_hold_them_up(server):
    held = message(id="held", parameters={"wait": {"string_param": "go"}})
    quick = message(model_name="raw", id="quick")
    call = server.stub.ModelStreamInfer(iter([talk("wait1 last"), held, quick, talk("last")]))
    assert next(call).infer_response.id == "last"
    server.folder.tell("go")
    assert [next(call).infer_response.id for _ in range(2)] == ["held", "quick"]
    server.folder.tell("wait1")
    assert [each.infer_response.id for each in call] == ["wait1 last"]


def test_a_flood_waits_for_its_reader_and_ends_when_that_leaves(server):
    requests, signals = queue.Queue(), server.folder.path.parent
    call = server.stub.ModelStreamInfer(iter(requests.get, None))
    requests.put(talk("flood"))
    wait_for((signals / "flood").exists)
    for _ in range(200):  # Unchecked, the model would send hundreds of MiB meanwhile.
        assert post(server).status == 200
    assert (signals / "flood").stat().st_size * (1 << 16) < 4 * MIB
    for _ in range(200):
        next(call)
    call.cancel()
    requests.put(None)
    wait_for((signals / "ended flood").exists)
