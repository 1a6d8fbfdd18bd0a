"""A decoupled model, which sends each word of a text. Some words tell it how to do that."""

import threading

import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def response(word):
    if word == b"error":
        return pb_utils.InferenceResponse(error=pb_utils.TritonError("no luck"))
    return pb_utils.InferenceResponse([pb_utils.Tensor("word", np.array([word], object))])


def send(sender, words):
    for word in words:
        if word == b"raise":
            raise ValueError("no luck")
        if word.endswith(b"."):
            return sender.send(response(word[:-1]), flags=FINAL)
        sender.send(response(word))
    return sender.send(flags=FINAL)


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            words = pb_utils.get_input_tensor_by_name(request, "text").as_numpy().item().split()
            if b"later" in words:
                threading.Thread(target=send, args=(request.get_response_sender(), words)).start()
            else:
                send(request.get_response_sender(), words)
