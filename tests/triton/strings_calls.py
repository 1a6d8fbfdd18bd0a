"""The calls with BYTES: in JSON, in binary and in gRPC's fields, and with any content."""

import json

import numpy as np
from tritonclient.grpc import InferResult, service_pb2, service_pb2_grpc

from tests.triton.calls import over_channel, raw, send
from tests.triton.clients import over

TEXT = ["", "café 🐈", 'a "b" \\ \n\t\x01', "a\0b", "\0", " "]
BINARY = [b"\xff\xfe", b"\xed\xa0\x80", bytes(range(256)), b"a\0\0"]
ECHO = "/v2/models/echo/infer"


def strings(*values):
    return np.array(values, object)


def packed(*values):
    return b"".join(len(value).to_bytes(4, "little") + value for value in values)


def echo(client, values, **options):
    return client.infer("echo", {"iSTRING": strings(*values)}, **options)


def declared(count):
    return {"name": "iSTRING", "datatype": "BYTES", "shape": [count]}


def large(client):
    values = [bytes(range(256)) * 4096, *(b"%d" % n for n in range(5000))]
    found = client.triton.infer("echo", client.inputs({"iSTRING": strings(*values)}))
    return found.as_numpy("oSTRING").tolist() == values


def in_json(client, data, count=None):
    given = declared(len(data) if count is None else count) | {"data": data}
    return send(client, json.dumps({"inputs": [given]}).encode(), ECHO)


def in_fields(client, count, values=(), raw=()):
    given = declared(count) | ({"contents": {"bytes_contents": values}} if values else {})
    request = service_pb2.ModelInferRequest(
        model_name="echo", inputs=[given], raw_input_contents=raw
    )

    def call(channel):
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        return client.plain(InferResult(stub.ModelInfer(request)))

    return over_channel(client, call)


def in_binary(client, count, data):
    if client.transport == "grpc":
        return in_fields(client, count, raw=[data])
    given = declared(count) | {"parameters": {"binary_data_size": len(data)}}
    head = json.dumps({"inputs": [given]}).encode()
    return send(client, head + data, ECHO, Inference_Header_Content_Length=str(len(head)))


def nested(client):
    given = {"name": "text", "datatype": "BYTES", "shape": [2, 1], "data": [["a"], ["bc"]]}
    return client.request("POST", "/v2/models/words/infer", json={"inputs": [given]})


CALLS = (
    over(
        "BYTES",
        {
            "text": lambda c: echo(c, TEXT),
            "any content": lambda c: echo(c, BINARY),
            "no elements": lambda c: echo(c, []),
            "large and many": large,
            "numbers in their place": lambda c: c.infer("echo", {"iSTRING": np.ones(4, "u1")}),
            "too few elements": lambda c: in_binary(c, 2, packed(b"abcd")),
            "too many elements": lambda c: in_binary(c, 1, packed(b"a", b"b")),
            "a length past the end": lambda c: in_binary(c, 1, packed(b"abc")[:-1]),
            "part of a length": lambda c: in_binary(c, 1, packed(b"a") + b"\0"),
        },
    )
    | over(
        "BYTES",
        {
            "JSON": lambda c: in_json(c, TEXT),
            "nested JSON": nested,
            "no elements in JSON": lambda c: in_json(c, []),
            "binary in and JSON out": lambda c: in_binary(c, 2, packed(b"a\0b", "é".encode())),
            "too few elements in JSON": lambda c: in_json(c, ["a"], 2),
            "too many elements in JSON": lambda c: in_json(c, ["a", "b"], 1),
            "a number in JSON": lambda c: in_json(c, [1]),
            "null in JSON": lambda c: in_json(c, [None]),
            "half a character in JSON": lambda c: in_json(c, ["\ud83d"]),
            "JSON out that is not UTF-8": lambda c: in_binary(c, 1, packed(b"\xff")),
            "raw binary": lambda c: raw(c, "words", b"any text"),
        },
        ["http"],
    )
    | over(
        "BYTES",
        {
            "typed contents": lambda c: in_fields(c, len(BINARY), BINARY),
            "too few typed contents": lambda c: in_fields(c, 2, [b"abcd"]),
        },
        ["grpc"],
    )
)
