"""Triton's two clients behind one face, with their answers as plain data."""

import json
import queue
from contextlib import contextmanager

import httpx
import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

X = np.array([[1, -2, 3.5, 0.25]], np.float32)


def over(topic, calls, transports=("http", "grpc")):
    """Each of the calls on each transport, by its full name."""
    return {f"{t}: {topic}: {name}": call for t in transports for name, call in calls.items()}


def _text(value):
    """Bytes that are not UTF-8 stay apart from any text."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def outcome(call, *arguments, **options):
    """Of a refusal only the status is kept, for each server has its own words."""
    try:
        return call(*arguments, **options)
    except InferenceServerException as error:
        return {"refused": (error.status() or "in the stream").removeprefix("StatusCode.")}


class Client:
    def __init__(self, server, transport):
        self.server, self.transport = server, transport
        self.module = getattr(tritonclient, transport)
        options = {"concurrency": 8} if transport == "http" else {}
        self.triton = self.module.InferenceServerClient(getattr(server, transport), **options)

    def close(self):
        self.triton.close()

    def get(self, what, *arguments):
        options = {"as_json": True} if self.transport == "grpc" else {}
        return getattr(self.triton, f"get_{what}")(*arguments, **options)

    def inputs(self, arrays, **options):
        made = []
        for name, array in arrays.items():
            given = self.module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
            given.set_data_from_numpy(array, **options)
            made.append(given)
        return made

    def outputs(self, *names, **options):
        return [self.module.InferRequestedOutput(name, **options) for name in names]

    def infer(self, model="scale", inputs=None, **options):
        inputs = {"x": X} if inputs is None else inputs
        inputs = self.inputs(inputs) if isinstance(inputs, dict) else inputs
        return self.plain(self.triton.infer(model, inputs, **options))

    def at_once(self, count, model, arrays, **options):
        """The outcomes of requests that are all sent before any is waited for."""
        inputs, results = self.inputs(arrays), queue.Queue()
        if self.transport == "http":
            sent = [self.triton.async_infer(model, inputs, **options) for _ in range(count)]
            return [outcome(lambda each: self.plain(each.get_result()), each) for each in sent]
        for _ in range(count):
            self.triton.async_infer(model, inputs, self._into(results), **options)
        return [results.get(timeout=60) for _ in range(count)]

    @contextmanager
    def stream(self):
        """It gives the function that waits for the next outcome."""
        results = queue.Queue()
        self.triton.start_stream(self._into(results))
        try:
            yield lambda: results.get(timeout=60)
        finally:
            self.triton.stop_stream()

    def _into(self, results):
        def unwrap(result, error):
            if error:
                raise error
            return self.plain(result)

        return lambda result, error: results.put(outcome(unwrap, result, error))

    def plain(self, result):
        """Outputs are keyed by name, since the protocol gives them no order."""
        fields = (
            result.get_response(as_json=True) if self.transport == "grpc" else result.get_response()
        )
        outputs = {}
        for output in fields.get("outputs", ()):
            array = result.as_numpy(output["name"])
            values = list(map(_text, array.ravel().tolist()))
            outputs[output["name"]] = output | {"values": values}
        fields.pop("raw_output_contents", None)
        return fields | {"outputs": outputs}

    def request(self, method, path, **options):
        """For what the client cannot be made to send."""
        url = f"http://{self.server.http}{path}"
        answer = httpx.request(method, url, timeout=60, trust_env=False, **options)
        size = int(answer.headers.get("Inference-Header-Content-Length", len(answer.content)))
        body = json.loads(_text(answer.content[:size])) if size else None
        if answer.is_error:
            return {"refused": str(answer.status_code), "fields": list(body or ())}
        if isinstance(body, dict) and "outputs" in body:
            body["outputs"] = {output["name"]: output for output in body["outputs"]}
        return {"body": body, "binary bytes": len(answer.content) - size}
