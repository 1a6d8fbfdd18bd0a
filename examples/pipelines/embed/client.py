"""Embeds some texts, and prints how like the first each one is."""

import argparse

import numpy as np
from tritonclient.grpc import InferenceServerClient, InferInput


def embed(client, texts):
    """A vector of length 1 for each of up to 16 texts."""
    given = InferInput("text", [len(texts), 1], "BYTES")
    given.set_data_from_numpy(np.array([[text] for text in texts], object))
    return client.infer("embed", [given]).as_numpy("embedding")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+")
    parser.add_argument("--server", default="127.0.0.1:8001", help="its address for gRPC")
    options = parser.parse_args()
    with InferenceServerClient(options.server) as client:
        embeddings = embed(client, options.texts)
    for text, likeness in zip(options.texts, embeddings @ embeddings[0], strict=True):
        print(f"{likeness:5.2f}  {text}")
