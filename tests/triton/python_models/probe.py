"""Does what its input names: a method below, and its arguments. It says what it saw, in JSON."""

import json
import os

import numpy as np
import triton_python_backend_utils as pb_utils


def say(value, **options):
    said = pb_utils.Tensor("said", np.array([json.dumps(value)], object))
    return pb_utils.InferenceResponse([said], **options)


def raises(call):
    try:
        call()
    except Exception as error:
        return type(error).__name__
    return None


class TritonPythonModel:
    def initialize(self, args):
        self.args = args

    def execute(self, requests):
        (self.request,) = requests
        what = pb_utils.get_input_tensor_by_name(self.request, "what").as_numpy().item()
        name, *arguments = json.loads(what)
        found = getattr(self, name)(*arguments)
        return [found] if isinstance(found, pb_utils.InferenceResponse) else found

    def arguments(self):
        paths = self.args["model_repository"], pb_utils.get_model_dir()
        folders = [path.rpartition(f"{os.sep}models{os.sep}")[2] for path in paths]
        return say(self.args | {"model_config": None, "model_repository": folders})

    def configuration(self, field):
        return say(json.loads(self.args["model_config"]).get(field, "absent"))

    def fields_of_the_configuration(self):
        return say(sorted(json.loads(self.args["model_config"])))

    def fields(self):
        request = self.request
        return say(
            {
                "id": request.request_id(),
                "correlation id": request.correlation_id(),
                "flags": request.flags(),
                "timeout": request.timeout(),
                "parameters": json.loads(request.parameters()),
                "outputs": sorted(request.requested_output_names()),
                "cancelled": request.is_cancelled(),
            }
        )

    def helpers(self):
        config = json.loads(self.args["model_config"])
        output = pb_utils.get_output_config_by_name(config, "number")
        packed = pb_utils.serialize_byte_tensor(np.array([b"a\0", "é", 7], object))
        return say(
            [
                pb_utils.get_input_tensor_by_name(self.request, "nothing"),
                pb_utils.get_input_config_by_name(config, "nothing"),
                np.dtype(pb_utils.triton_string_to_numpy(output["data_type"])).name,
                [np.dtype(pb_utils.triton_to_numpy_type(n)).name for n in range(1, 14)],
                [pb_utils.numpy_to_triton_type(kind) for kind in (np.uint8, np.object_)],
                pb_utils.using_decoupled_model_transaction_policy(config),
                packed.hex(),
                [each.hex() for each in pb_utils.deserialize_bytes_tensor(packed)],
            ]
        )

    def tensors(self):
        turned = pb_utils.Tensor("a", np.arange(6, dtype=np.int16).reshape(2, 3).T)
        shared = pb_utils.Tensor.from_dlpack("b", turned.to_dlpack())
        text = pb_utils.Tensor("c", np.array([b"x"], object))
        return say(
            [
                [turned.name(), list(turned.shape()), turned.is_cpu()],
                [shared.as_numpy().tolist(), np.from_dlpack(turned).tolist()],
                raises(lambda: pb_utils.Tensor("", np.ones(1))),
                raises(lambda: pb_utils.Tensor.from_dlpack("d", np.ones((2, 3)).T)),
                raises(text.to_dlpack),
            ]
        )

    def fail(self, code=None):
        codes = [getattr(pb_utils.TritonError, code)] if code else []
        return say("ignored", error=pb_utils.TritonError("no luck", *codes))

    def throw(self, ours):
        raise (pb_utils.TritonModelException if ours else ValueError)("no luck")

    def give(self, value):
        return value

    def twice(self):
        return [say(1), say(2)]

    def output(self, name, values, dtype):
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, np.array(values, dtype))])

    def nothing(self):
        return pb_utils.InferenceResponse([])

    def send(self):
        final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
        self.request.get_response_sender().send(say("sent"), flags=final)
