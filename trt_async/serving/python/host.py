"""All of a server's Python models."""

from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, Self

from prometheus_client.core import Metric

from trt_async.errors import InvalidModel
from trt_async.runtime.harness import Harness
from trt_async.serving.interface import Models
from trt_async.serving.models.spec import ModelSpec
from trt_async.serving.python.cycles import Waits
from trt_async.serving.python.instance import Instance
from trt_async.serving.python.metrics import Registry
from trt_async.serving.python.model import PythonModel
from trt_async.serving.python.services import Services
from trt_async.serving.python.supervisor import close_all


class PythonModels:
    """A ``PythonHost``, for asyncio. Leaving it stops every process that is left.

    ``gpus`` are those that an instance may be told to use. ``harness`` records and pins for them.
    """

    def __init__(self, harness: Harness, gpus: Sequence[int], *, verbose: bool = False) -> None:
        self._harness = harness
        self._gpus = gpus
        self._verbose = verbose
        self._waits = Waits()
        self._registry = Registry()
        self._loaded: list[PythonModel] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await close_all([model for model in self._loaded if not model.closed])

    async def load(self, spec: ModelSpec, models: Models) -> tuple[ModelSpec, PythonModel]:
        assert spec.python is not None
        device, complete = self._harness._device, spec.python.completed
        shared = (self._waits, self._registry, device.pool, device.journal.emit, self._verbose)
        services = Services(models, *shared)
        async with AsyncExitStack() as undo:
            undo.callback(self._registry.forget, services)
            first = Instance(self._placed(spec), services)
            undo.push_async_callback(first.aclose)
            if (config := await first.import_model(complete=bool(complete))) and complete:
                spec = complete(config)
            spec = self._placed(spec)
            for tensor in (*spec.inputs, *spec.outputs):
                if tensor.dtype is None or not tensor.dims:
                    raise InvalidModel(f"{tensor.name!r} needs dims and a data_type")
            model = PythonModel(spec, services)
            undo.push_async_callback(model.aclose)
            await model.supervisor.start(first)
            undo.pop_all()
        self._loaded = [*(each for each in self._loaded if not each.closed), model]
        return spec, model

    def collect(self) -> Iterable[Metric]:
        return self._registry.collect()

    def _placed(self, spec: ModelSpec) -> ModelSpec:
        """As in Triton, a group is of the GPU's kind if it can be, and has its count on each."""
        assert spec.python is not None
        groups: list[dict[str, Any]] = []
        instances = []
        for group in spec.config["instance_group"]:
            kind, gpus = group["kind"], group["gpus"] or [*self._gpus]
            if kind == "KIND_AUTO":
                kind = "KIND_GPU" if gpus else "KIND_CPU"
            groups.append(group | {"kind": kind, "gpus": gpus if kind == "KIND_GPU" else []})
            instances += [
                (f"{group['name']}_{index}", kind.removeprefix("KIND_"), gpu)
                for index in range(0 if group["passive"] else group["count"])
                for gpu in groups[-1]["gpus"] or [0]
            ]
        python = replace(spec.python, instances=tuple(instances))
        return replace(spec, python=python, config={**spec.config, "instance_group": groups})
