"""Prints the lines of text in an image, each after its box: left, top, right and bottom."""

import argparse
from pathlib import Path

import numpy as np
from tritonclient.grpc import InferenceServerClient, InferInput


def read(client, file):
    """The box and the text of each line, from the top down. ``file`` is a PNG's or JPEG's bytes."""
    given = InferInput("file", [1], "BYTES")
    given.set_data_from_numpy(np.array([file], object))
    result = client.infer("ocr", [given])
    lines = [line.decode() for line in result.as_numpy("lines")]
    return list(zip(result.as_numpy("boxes").tolist(), lines, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("--server", default="127.0.0.1:8001", help="its address for gRPC")
    options = parser.parse_args()
    with InferenceServerClient(options.server) as client:
        for box, line in read(client, options.image.read_bytes()):
            print(box, line)
