"""Calls another model as its input says, in JSON, and says what came back."""

import json

import numpy as np
import triton_python_backend_utils as pb_utils


def plain(response):
    if response.has_error():
        return {"told": "no luck" in response.error().message()}
    tensors = {tensor.name(): tensor.as_numpy() for tensor in response.output_tensors()}
    return {name: [list(x.shape), list(map(str, x.flat))] for name, x in tensors.items()}


async def call(model, inputs, outputs, how="exec", **options):
    request = pb_utils.InferenceRequest(
        model_name=model,
        inputs=[pb_utils.Tensor(name, np.array(*array)) for name, array in inputs.items()],
        requested_output_names=outputs,
        preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU),
        **options,
    )
    if how == "async":  # One at a time, for two at once can crash Triton 2.51.
        return plain(await request.async_exec())
    if how == "stream":  # Its last response may be empty.
        return list(filter(None, map(plain, request.exec(decoupled=True))))
    if how == "async stream":
        return list(filter(None, map(plain, await request.async_exec(decoupled=True))))
    return plain(request.exec())


class TritonPythonModel:
    async def execute(self, requests):
        return [await self.answer(request) for request in requests]

    async def answer(self, request):
        calls = json.loads(pb_utils.get_input_tensor_by_name(request, "what").as_numpy().item())
        said = json.dumps([await call(**each) for each in calls])
        return pb_utils.InferenceResponse([pb_utils.Tensor("said", np.array([said], object))])
