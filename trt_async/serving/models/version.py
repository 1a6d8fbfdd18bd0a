"""One version of a model, on all its engines. Requests come by ``infer``, or in ``Bundles``."""

from collections.abc import Awaitable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from time import perf_counter
from typing import Any

import anyio
from structlog.contextvars import bind_contextvars, reset_contextvars

from trt_async.errors import Error, Expired, InvalidInput, Overloaded
from trt_async.events import Shape
from trt_async.models.signature import Profile
from trt_async.runtime.engine import EngineStatistics
from trt_async.serving.answers import learn
from trt_async.serving.interface import Answer, CustomParameters, Inference
from trt_async.serving.models.adapter import Adapter, Arrays, split
from trt_async.serving.models.completion import with_tensors
from trt_async.serving.models.description import batch_size_of, describe, sequence_batching_of
from trt_async.serving.models.errors import named
from trt_async.serving.models.generation import Generator
from trt_async.serving.models.policies import Terms, terms_of
from trt_async.serving.models.replicas import Replica, least_busy
from trt_async.serving.models.sequences import Sequences
from trt_async.serving.models.servable import OpenSequence, Servable
from trt_async.serving.models.spec import ModelSpec
from trt_async.serving.models.stages import OpenStage, Recorder
from trt_async.serving.models.statistics import Counts, as_triton
from trt_async.serving.models.unbuilt import Unbuilt

_REMEMBERED_SHAPES = 1024
_DRAIN_INTERVAL = 0.02  # Seconds between polls. A notification would slow every request.


class Version:
    """Its engines are ``shared`` if the application may also call them itself.

    A version with open axes has no engines until it has seen shapes to build them for.
    """

    def __init__(
        self, spec: ModelSpec, engines: Sequence[Servable], backend: str, *, shared: bool = False
    ) -> None:
        first = engines[0] if engines else Unbuilt(spec)
        batched = bool(batch_size_of(spec, first))
        completed = with_tensors(spec, first.signature, batched)
        self.spec = spec
        self.engines = engines
        self.info = describe(completed, first, backend)
        self.adapter = Adapter(completed, self.info, len(first.signature.outputs))
        self.tally = Counts()
        self.recorder: Recorder | None = None  # It gets one once it is warm, and can be served.
        self._is_pipeline = spec.kind != "engine"
        # An engine's own counts are of runs of steps, so they cannot stand for whole generations.
        self._shared = shared and not spec.generation
        # An engine that does not join requests takes each for one row, whatever its shape.
        self._by_size = bool(first.max_batch) == batched
        self.is_retired = False
        self.holders = 0  # The requests to ensembles that may yet have a step for it.
        #: The ``_Leg`` of ``pipelines.py`` that later requests may join, for as long as it lasts.
        self.latest_leg: Any = None
        self.replicas = [Replica(engine) for engine in engines]
        self.sequences: Sequences | None = None
        if batching := sequence_batching_of(spec, first):
            reshape = self.adapter.reshape_outputs
            self.sequences = Sequences(batching, self.replicas, batched, reshape)
        self.only = self.replicas[0] if len(engines) == 1 else None
        self.takes_bundles = bool(engines) and self.sequences is None and not spec.decoupled
        self._usual = terms_of(spec, 0, 0)
        self._fitting: set[object] = set()  # Sets of shapes that need no wider ranges.

    @property
    def ready(self) -> bool:
        return all(engine.ready for engine in self.engines)

    @property
    def in_use(self) -> bool:
        busy = any(replica.requests for replica in self.replicas)
        return busy or bool(self.sequences or self.holders)

    def wider_ranges(self, shapes: Mapping[str, Shape]) -> Profile | None:
        """The ranges that its open axes need for a client's shapes, unless they have them."""
        if self.spec.open_axes is None or (key := tuple(shapes.items())) in self._fitting:
            return None
        ranges = self.spec.open_ranges
        wider = self.spec.open_axes.widened(ranges, self.adapter.input_shapes(shapes)[1])
        if wider != ranges:
            return wider
        if len(self._fitting) >= _REMEMBERED_SHAPES:
            self._fitting.clear()
        self._fitting.add(key)
        return None

    async def output_shapes(self, shapes: dict[str, Shape]) -> dict[str, Shape]:
        """As clients see them, for inputs of these shapes. What cannot be told is left out."""
        try:
            if self.wider_ranges(shapes):
                return {}
            _, shapes = self.adapter.input_shapes(shapes)
        except InvalidInput:  # The request will be told so.
            return {}
        return self.adapter.output_shapes(
            await least_busy(self.replicas).engine.output_shapes(shapes)
        )

    async def infer(self, request: Inference, waited: float = 0) -> Answer:
        """The version is ``in_use`` before this first waits, so a drain cannot miss a request.

        The seconds for which the request has ``waited`` for this version count towards its timeout.
        """
        started, adapter, counts = perf_counter() - waited, self.adapter, self.tally
        tokens = bind_contextvars(request_id=request.id) if request.id else None
        stage = None
        if (request.callers or self._is_pipeline) and self.recorder:
            stage = request.stage = OpenStage(self.recorder, request, started)
        try:
            if request.callers:
                adapter.check_types(request.inputs)
            if self.spec.decoupled:
                self._adapt_responses(request)
            rows, inputs, wanted = self.adapted(request.inputs, request.outputs)
            terms = self.terms(request.priority, request.timeout_us)
            if waited:
                terms = terms.after(waited)
            if generation := self.spec.generation:
                replica = self.replica_for(request)
                constants, inputs = split(inputs, replica.engine.constants)
                with closing(Generator(generation, replica.engine, request, constants)) as steps:
                    outputs = await self._run(request, wanted, terms, replica, steps, inputs)
            elif self.sequences is None:
                replica = self.replica_for(request)
                outputs = await self._run(request, wanted, terms, replica, None, inputs)
                if adapter.reshaped_outputs:
                    adapter.reshape_outputs(outputs)
            elif rows == 1:
                step = partial(self._step, request, wanted, terms)
                outputs = await self.sequences.take_step(request, inputs, step)
            else:
                raise InvalidInput(f"a step of a sequence must specify batch-size 1, got {rows}")
        except BaseException as error:
            if stage:
                stage.failed(error)
            by_engine = self._shared and request.submitted
            seconds, by_python = perf_counter() - started, bool(request.started)
            counts.count_failure(error, seconds, by_engine=by_engine, by_python=by_python)
            if isinstance(error, Error):
                raise self.named(error) from error
            if isinstance(error, GeneratorExit):  # The collector is not in the caller's context.
                tokens = None
            elif not (request.submitted or isinstance(error, Exception)):  # It awaited its turn.
                self.engines[0].record_cancelled()
            raise
        finally:
            if stage:
                stage.end()
            request.respond = None  # It may refer to the request, and no collector sees that cycle.
            if tokens:
                reset_contextvars(**tokens)
        counts.count_success(rows, started, perf_counter())
        if request.expected and not request.expected.exact:
            learn(request.expected, outputs)
        return self.answer(outputs, request.answer_parameters, request.answer_labels)

    def adapted(
        self, inputs: Arrays, wanted: tuple[str, ...] | None
    ) -> tuple[int, Arrays, tuple[str, ...] | None]:
        """The rows of a request, and its inputs and wanted outputs as the servable sees them."""
        adapter = self.adapter
        rows, inputs = adapter.inputs(inputs)
        return rows, inputs, adapter.default_outputs if wanted is None else adapter.wanted(wanted)

    def named(self, error: Error) -> Error:
        return named(error, f"model {self.spec.name!r}")

    def replica_for(self, request: Inference) -> Replica:
        if self.only:
            return self.only
        device = request.device
        return least_busy(self.replicas) if device is None else self.replicas[device]

    def answer(
        self,
        outputs: Arrays,
        parameters: CustomParameters | None,
        labels: dict[str, tuple[str, ...]] | None,
    ) -> Answer:
        if labels is None and self.is_retired:
            labels = self.info.labels
        return Answer(self.spec.version, outputs, labels, parameters)

    def _adapt_responses(self, request: Inference) -> None:
        if (respond := request.respond) is None:
            raise InvalidInput(
                "it has the decoupled transaction policy, so it must be called on a stream "
                "or, from another model, with decoupled=True"
            )

        async def adapted(response: Answer | Error) -> None:
            if isinstance(response, Error):
                if request.stage:
                    request.stage.failed(response)
                await respond(self.named(response))
            else:
                self.adapter.reshape_outputs(response.outputs)
                await respond(
                    self.answer(response.outputs, response.parameters, request.answer_labels)
                )

        request.respond = adapted

    def _step(self, request: Inference, *how: Any) -> Awaitable[Arrays]:
        if request.stage:
            request.stage.had_turn()
        return self._run(request, *how)

    async def _run(
        self,
        request: Inference,
        wanted: tuple[str, ...] | None,
        terms: Terms,
        replica: Replica,
        sequence: OpenSequence | None,
        inputs: Arrays,
    ) -> Arrays:
        if terms.max_queue_size:
            self._check_queue(terms)
        infer = (sequence or replica.engine).infer
        request.submitted = True
        replica.requests += 1
        try:
            try:
                return await infer(
                    inputs, request, outputs=wanted, priority=terms.priority, timeout=terms.timeout
                )
            except Expired:
                if not terms.delay:
                    raise
            return await infer(inputs, request, outputs=wanted, priority=terms.priority + 1)
        finally:
            replica.requests -= 1

    def terms(self, priority: int, timeout_us: int) -> Terms:
        return terms_of(self.spec, priority, timeout_us) if priority or timeout_us else self._usual

    def has_room(self, terms: Terms, count: int) -> bool:
        """Whether its queue policy would refuse none of so many requests."""
        most = terms.max_queue_size
        return not most or self._waiting(terms, count) + count <= most

    def _waiting(self, terms: Terms, more: int) -> int:
        """The queued requests on these terms, or a higher count that has room for ``more`` too."""
        on_time_or_delayed = (terms.priority, terms.priority + 1)
        few = (terms.max_queue_size - more) // len(self.engines)
        return sum([engine.waiting(on_time_or_delayed, few) for engine in self.engines])

    def _check_queue(self, terms: Terms) -> None:
        if (waiting := self._waiting(terms, 1)) >= terms.max_queue_size:
            raise Overloaded(
                f"{waiting} requests are waiting, which is its max_queue_size. Try again later."
            )

    def engine_statistics(self) -> list[EngineStatistics]:
        return [engine.statistics() for engine in self.engines]

    def counts(self, engines: list[EngineStatistics]) -> Counts:
        """The counts that go with these figures of its engines."""
        if self._shared:
            return self.tally.with_all_of(engines, by_size=self._by_size)
        return self.tally

    def statistics(self) -> dict[str, Any]:
        engines = self.engine_statistics()
        figures = as_triton(self.counts(engines), engines, by_size=self._by_size)
        return {"name": self.spec.name, "version": str(self.spec.version), **figures}

    async def drain(self, *, end_sequences: bool) -> None:
        """Wait for its requests and its open sequences, and then close its engines."""
        while self.in_use:
            await anyio.sleep(_DRAIN_INTERVAL)
            if self.sequences:
                self.sequences.end_idle(at_once=end_sequences)
        for engine in self.engines:
            with suppress(Error):  # The harness has it on record, and nobody here could act on it.
                await engine.aclose()
