"""The calls to a model that gives any number of responses, alone and in an ensemble."""

from google.protobuf.json_format import MessageToDict
from tritonclient.grpc import InferResult, service_pb2, service_pb2_grpc

from tests.triton.calls import config, over_channel, without
from tests.triton.clients import over
from tests.triton.strings_calls import packed, strings


def replies(client, *texts, model="split", version="1", empty_final=True):
    """Everything that a stream gives, until it ends after these requests."""
    requests = [
        service_pb2.ModelInferRequest(
            model_name=model,
            model_version=version,
            id=text,
            inputs=[{"name": "text", "datatype": "BYTES", "shape": [1]}],
            raw_input_contents=[packed(text.encode())],
            parameters={"triton_enable_empty_final_response": {"bool_param": empty_final}},
        )
        for text in texts
    ]

    def plain(reply):
        if reply.error_message:
            fields = MessageToDict(reply.infer_response)
            return fields | {"told": "no luck" in reply.error_message}
        return client.plain(InferResult(reply.infer_response))

    def ask(channel):
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        found = map(plain, stub.ModelStreamInfer(iter(requests), timeout=60))
        return sorted(
            found, key=lambda reply: reply.get("id", "")
        )  # Only one request has an order.

    return over_channel(client, ask)


def through_an_ensemble(client, text):
    """Triton marks its last response as final, or sends an empty one, as a race decides."""
    found = replies(client, text, model="streaming")
    finals = [any(each["parameters"]["triton_final_response"].values()) for each in found]
    kept = [without(each, "parameters") for each in found if each.get("outputs") != {}]
    return {"responses": kept, "only the last is final": finals.index(True) == len(found) - 1}


CALLS = over(
    "decoupled",
    {
        "configuration": lambda c: config(c, "split")["model_transaction_policy"],
        "an ensemble's configuration": lambda c: config(c, "streaming").get(
            "model_transaction_policy"
        ),
        "with no stream": lambda c: c.infer("split", {"text": strings(b"a")}),
        "an ensemble with no stream": lambda c: c.infer("streaming", {"text": strings(b"a")}),
    },
) | over(
    "decoupled",
    {
        "several responses": lambda c: replies(c, "a b c"),
        "no empty final response": lambda c: replies(c, "a b", empty_final=False),
        "a last response that is final": lambda c: replies(c, "a b."),
        "no responses": lambda c: replies(c, " "),
        "no responses and no version": lambda c: replies(c, " ", version=""),
        "no responses and no final one": lambda c: replies(c, " ", empty_final=False),
        "from a thread": lambda c: replies(c, "later b"),
        "several requests": lambda c: replies(c, "a later", "b c.", "d"),
        "a final error": lambda c: replies(c, "a error.", "b"),
        "an error before the end": lambda c: replies(c, "a error b"),
        "an exception": lambda c: replies(c, "a raise"),
        "an ensemble": lambda c: through_an_ensemble(c, "a a a"),
        "an ensemble with no responses": lambda c: through_an_ensemble(c, " "),
        "an ensemble whose later step fails": lambda c: through_an_ensemble(c, "REFUSE"),
    },
    ["grpc"],
)
