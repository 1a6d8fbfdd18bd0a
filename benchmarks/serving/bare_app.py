"""What uvicorn costs by itself: an app that reads each body, and answers with ones.

The arguments are PORT NAME…
"""

import json
import sys

import numpy as np

from benchmarks.serving.app import serve
from benchmarks.serving.models import MODELS
from trt_async.serving.heap import keep_heap_warm


def answer_of(y):
    """The two messages, which have the headers and the body that ``InferenceApp`` would send."""
    output = {"name": "y", "datatype": y.datatype, "shape": (1, *y.shape)}
    text = json.dumps({"outputs": [output | {"parameters": {"binary_data_size": y.nbytes}}]})
    body = text.encode() + np.ones(y.shape, y.dtype).tobytes()
    headers = [
        (b"content-type", b"application/octet-stream"),
        (b"inference-header-content-length", b"%d" % len(text)),
        (b"content-length", b"%d" % len(body)),
    ]
    start = {"type": "http.response.start", "status": 200, "headers": headers}
    return start, {"type": "http.response.body", "body": body}


def main(port, *names):
    answers = {name: answer_of(MODELS[name].y) for name in names}

    async def app(scope, receive, send):
        if scope["type"] == "http":
            while (await receive()).get("more_body"):
                pass
            for message in answers[scope["path"].split("/")[3]]:  # It is /v2/models/NAME/…
                await send(message)

    keep_heap_warm()  # As ``InferenceApp`` does. Otherwise page faults are most of the cost.
    serve(app, port)


if __name__ == "__main__":
    main(*sys.argv[1:])
