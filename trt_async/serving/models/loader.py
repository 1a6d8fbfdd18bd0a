"""From descriptions to versions that are loaded on every harness, checked and warm."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import anyio
import numpy as np

from trt_async.cache.store import Store
from trt_async.errors import InvalidInput, InvalidModel, OutOfMemory
from trt_async.models.signature import Profile
from trt_async.runtime.engine import Engine
from trt_async.runtime.harness import Harness
from trt_async.runtime.servable import EngineServable
from trt_async.serving.interface import Models
from trt_async.serving.models import last_ranges
from trt_async.serving.models.description import inferred_batch
from trt_async.serving.models.ensembles.ensemble import Ensemble
from trt_async.serving.models.ensembles.members import Members
from trt_async.serving.models.errors import about
from trt_async.serving.models.generation import check_engine
from trt_async.serving.models.servable import PythonHost
from trt_async.serving.models.spec import ModelSpec, SequenceBatching
from trt_async.serving.models.stages import Recorder
from trt_async.serving.models.version import Version
from trt_async.serving.models.warmup import warm_engine, warm_python_model

Load = Callable[..., Awaitable[Engine]]
Warm = Callable[[Engine, ModelSpec], Awaitable[None]]


@dataclass(frozen=True)
class Loader:
    harnesses: Sequence[Harness]
    load_engine: Load
    warm_engine: Warm | None
    python: PythonHost | None
    models: Models
    members: Members

    async def load(
        self,
        specs: Sequence[ModelSpec],
        before_warming: Callable[[], Awaitable[object]] | None = None,
    ) -> list[Version]:
        """Load all of the versions or, if one fails or this is cancelled, none."""
        loaded: list[tuple[Version, list[Engine]]] = []
        async with AsyncExitStack() as engines:
            for spec in specs:
                with about(spec):
                    if spec.python:
                        loaded.append((await self._python_version(spec, engines), []))
                    elif spec.steps:
                        loaded.append((self._ensemble_version(spec, engines), []))
                    elif spec.open_axes:
                        loaded.append(await self._with_open_axes(spec, engines))
                    elif _has_open_state(spec):
                        loaded.append(await self._with_open_state(spec, engines))
                    else:
                        loaded.append(await self._version(spec, engines))
            if before_warming:
                await before_warming()
            for version, replicas in loaded:  # Last, as graphs take what memory is left.
                with about(version.spec):
                    await self._warm(version, replicas)
            for version, replicas in loaded:
                if version.spec.open_axes and replicas:
                    await anyio.to_thread.run_sync(last_ranges.write, self._store, version.spec)
            engines.pop_all()
        recording = self.harnesses[0]._recording
        for version, _ in loaded:
            version.recorder = Recorder(version.spec, recording.journal, recording.run)
        return [version for version, _ in loaded]

    @property
    def _store(self) -> Store | None:
        return self.harnesses[0]._device.cache

    async def _python_version(self, spec: ModelSpec, stack: AsyncExitStack) -> Version:
        assert self.python is not None  # The repository has refused it otherwise.
        spec, servable = await self.python.load(spec, self.models)
        stack.push_async_callback(servable.aclose)
        return Version(spec, [servable], self.harnesses[0].backend)

    def _ensemble_version(self, spec: ModelSpec, stack: AsyncExitStack) -> Version:
        ensemble = Ensemble(spec, self.members)
        stack.push_async_callback(ensemble.aclose)
        return Version(ensemble.spec, [ensemble], self.harnesses[0].backend)

    async def _with_open_axes(
        self, spec: ModelSpec, stack: AsyncExitStack
    ) -> tuple[Version, list[Engine]]:
        """With no ranges, no samples and nothing from an earlier run, it is left unbuilt."""
        unbuilt = await anyio.to_thread.run_sync(Version, spec, [], self.harnesses[0].backend)
        if not spec.open_ranges and (
            last := await anyio.to_thread.run_sync(last_ranges.read, self._store, spec)
        ):
            # The file or the GPU may have changed since, and a cache must not stop a start.
            with suppress(InvalidInput, InvalidModel, OutOfMemory):
                async with AsyncExitStack() as attempt:
                    loaded = await self._version(_for_samples(unbuilt, last), attempt)
                    await stack.enter_async_context(attempt.pop_all())
                    return loaded
        spec = _for_samples(unbuilt, spec.open_ranges)
        return await self._version(spec, stack) if spec.open_ranges else (unbuilt, [])

    async def _with_open_state(
        self, spec: ModelSpec, stack: AsyncExitStack
    ) -> tuple[Version, list[Engine]]:
        """Only a load shows whether the state grows. If it changes otherwise, the host keeps it."""
        refusal = None
        try:
            async with AsyncExitStack() as attempt:
                version, engines = await self._version(spec, attempt)
                state = version.engines[0].state
                if (state and state.longest) or not _state_can_vary(version, engines[0]):
                    await stack.enter_async_context(attempt.pop_all())
                    return version, engines
        except (InvalidInput, InvalidModel) as error:
            refusal = error
        assert spec.sequence_batching is not None
        spec = replace(spec, sequence_batching=replace(spec.sequence_batching, on_host=True))
        version, engines = await self._version(spec, stack)
        if refusal and not _state_can_vary(version, engines[0]):
            raise refusal
        return version, engines

    async def _version(
        self, spec: ModelSpec, stack: AsyncExitStack
    ) -> tuple[Version, list[Engine]]:
        options, engines = options_of(spec), list[Engine]()
        for harness in self.harnesses:
            load = partial(self.load_engine, harness, spec.file, name=spec.name)
            if engines or options.get("max_batch"):
                engine = await load(**options)
            else:
                engine = await _first_engine(spec, partial(load, **options))
                options["max_batch"] = EngineServable(engine).max_batch
            engines.append(await stack.enter_async_context(engine))
        servables = [EngineServable(engine) for engine in engines]
        if spec.sequence_batching:
            _check_strategy(spec.sequence_batching, servables[0])
        if spec.generation:
            check_engine(spec.generation, servables[0])
        version = Version(spec, servables, self.harnesses[0].backend)
        if (sequences := version.sequences) is not None:
            # A wrong initial state is found now, and not by a client.
            constants = _zero_constants(servables[0])
            if trial := sequences.new_state(version.replicas[0], constants):
                trial.close()
        return version, engines

    async def _warm(self, version: Version, engines: list[Engine]) -> None:
        spec, outputs = version.spec, version.adapter.default_outputs
        if spec.python:
            await warm_python_model(version)
        for engine in engines:
            await warm_engine(version, engine)
            if spec.warm_lanes and not spec.warmup:
                if self.warm_engine:
                    await self.warm_engine(engine, spec)
                else:
                    await engine.warmup(outputs=outputs)


def _zero_constants(engine: EngineServable) -> dict[str, Any]:
    if engine.state is None:
        return {}
    constants, specs = engine.state.constants, engine.all_inputs
    return {
        each.input: np.zeros(each.shape_for(1, constants.shortest), specs[each.input].dtype)
        for each in constants.tensors
    }


def _for_samples(version: Version, ranges: Profile) -> ModelSpec:
    """Its spec, with these ranges widened for its warm-up samples and its example."""
    spec = version.spec
    assert spec.open_axes is not None
    samples = [version.adapter.inputs(dict(sample.inputs))[1] for sample in spec.warmup]
    for inputs in filter(None, [*samples, spec.options.get("example")]):
        ranges = spec.open_axes.widened(ranges, {name: x.shape for name, x in inputs.items()})
    return spec.with_ranges(ranges)


async def _first_engine(spec: ModelSpec, load: Load) -> Engine:
    """Load a model's first replica, with batching if Triton would batch its requests.

    Triton batches a model whose configuration does not say either way. So do we, unless the checks
    at load refuse that. If only the engine knows its largest batch, the model is loaded twice.
    """
    rows = spec.max_batch_size
    if rows is None and spec.config:
        engine = await load()
        if (rows := inferred_batch(EngineServable(engine).signature, None)) < 2:
            return engine
        await engine.aclose()
    elif spec.joined is not None:
        return await load()
    try:
        return await load(max_batch=rows)
    except (InvalidModel, InvalidInput):
        return await load()


def options_of(spec: ModelSpec) -> dict[str, Any]:
    options = dict(spec.options)
    if spec.joined and spec.max_batch_size and not options.get("max_batch"):
        options["max_batch"] = spec.max_batch_size
    if (
        (batching := spec.sequence_batching)
        and (states := batching.states)
        and not batching.on_host
    ):
        options["state"] = {s.input: s.output for s in states} | dict(options.get("state") or {})
    return options


def _has_open_state(spec: ModelSpec) -> bool:
    """Whether it has implicit state with an axis of -1, which either side could carry."""
    batching = spec.sequence_batching
    if not batching or batching.on_host or spec.options.keys() & {"state", "mask", "constants"}:
        return False
    return any(-1 in state.dims for state in batching.states)


def _state_can_vary(version: Version, engine: Engine) -> bool:
    """Whether an open axis of its state has a range that holds its first size and others."""
    assert version.spec.sequence_batching is not None
    batched = bool(version.info.max_batch_size)
    return any(
        size == -1 and low <= first <= high and low < high
        for state in version.spec.sequence_batching.states
        for ranges in engine.profiles
        for size, first, low, _, high in zip(
            state.dims,
            state.first_dims,
            *(bound[batched:] for bound in ranges[state.input]),
            strict=True,
        )
    )


def _check_strategy(batching: SequenceBatching, engine: EngineServable) -> None:
    """Refuse a model whose plugins may count on Triton to keep each sequence in one place.

    Here a step may run in any row of any context. TensorRT's own layers and plugins remember
    nothing between executions. Another plugin may, by the row or by the sequence's id, and a plan
    does not have to say which plugins it uses.
    """
    if batching.direct:
        promise = "the direct strategy, which is the default, keeps a sequence in one batch row"
    elif any(control.kind == "corrid" for control in batching.controls):
        promise = "CONTROL_SEQUENCE_CORRID lets a model instance keep a sequence's state by its id"
    else:
        return
    if sources := engine.foreign_code:
        raise InvalidModel(
            f"in Triton {promise}. Here a step may run in any row of any execution context, so a "
            f"plugin from {' or '.join(sources)} that remembers earlier steps would answer "
            "wrongly. If this model has none that does, use sequence_batching { oldest {} }, with "
            "no CORRID control. Otherwise make what it remembers an input and an output, and "
            "declare them as state too."
        )
