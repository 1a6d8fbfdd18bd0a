"""A lean load generator: blocking loopback sockets, requests made in advance, answers checked."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

IMAGE = (1, 3, 224, 224)
PATH = "/v2/models/resnet/infer"
JSON_SIZE = "inference-header-content-length"
IMAGES = 8
TOLERANCE = 0.03  # Of the largest logit. In fp16, a batch and a single image round differently.


@cache
def request(index):
    """Each image is brighter than the last, so that even an untrained model tells them apart."""
    image = np.random.default_rng(index).random(IMAGE) * (index + 1) / IMAGES
    data = image.astype(np.float16).tobytes()
    x = {"name": "x", "datatype": "FP16", "shape": IMAGE}
    x["parameters"] = {"binary_data_size": len(data)}
    head = json.dumps({"inputs": [x], "parameters": {"binary_data_output": True}}).encode()
    lines = [f"POST {PATH} HTTP/1.1", "host: localhost", f"{JSON_SIZE}: {len(head)}"]
    lines += [f"content-length: {len(head) + len(data)}", "", ""]
    return "\r\n".join(lines).encode() + head + data


class Connection:
    def __init__(self, port, timeout):
        self._socket = socket.create_connection(("127.0.0.1", port), timeout)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = self._socket.makefile("rb")

    def ask(self, index):
        self._socket.sendall(request(index))
        status, headers = self._reader.readline(), {}
        while line := self._reader.readline().strip():
            name, _, value = line.decode().partition(":")
            headers[name.lower()] = value
        body = self._reader.read(int(headers.get("content-length", 0)))
        if not status.startswith(b"HTTP/1.1 200"):
            raise ConnectionError(f"the server answered {status + body[:300]!r}")
        return np.frombuffer(body, np.float16, offset=int(headers[JSON_SIZE])).astype(np.float32)

    def close(self):
        self._reader.close()
        self._socket.close()


def error(answer, expected):
    return float(np.abs(answer - expected).max() / np.abs(expected).max())


def drive(port, connections, start, stop, expected):
    """For each answer that came between two readings of ``time.monotonic``: latency and error."""

    def converse(turn):
        connection, results = Connection(port, 10), []
        while (sent := time.monotonic()) < stop:
            turn = (turn + 1) % IMAGES
            answer = connection.ask(turn)
            if start <= (now := time.monotonic()) < stop:
                results.append((now - sent, error(answer, expected[turn])))
        connection.close()
        return results

    with ThreadPoolExecutor(connections) as threads:
        return [row for rows in threads.map(converse, range(connections)) for row in rows]
