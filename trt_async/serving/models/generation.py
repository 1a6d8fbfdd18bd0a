"""An engine that answers one request with every step of a sequence, as a decoupled model does."""

from collections.abc import Mapping
from typing import Any

from trt_async._arguments import check_count
from trt_async.errors import InvalidInput, InvalidModel
from trt_async.models.signature import Signature
from trt_async.runtime.feedback import Rules
from trt_async.runtime.servable import EngineSequence
from trt_async.sequences.state import step_signature
from trt_async.serving import parameters
from trt_async.serving.interface import Answer, Inference
from trt_async.serving.models.adapter import Arrays
from trt_async.serving.models.servable import Described, Servable
from trt_async.serving.models.spec import Generation

_NO_SEQUENCES = "it has neither state nor constants, so it cannot generate"


def check_step(generation: Generation, step: Signature) -> None:
    check_count("steps", generation.steps, 1)
    Rules(step, generation.feedback, generation.positions, generation.stop, None)


def check_engine(generation: Generation, engine: Described) -> None:
    if engine.state is None:
        raise InvalidModel(_NO_SEQUENCES)
    check_step(generation, step_signature(engine.signature, {}, *engine.constants))


class Generator:
    """An ``OpenSequence`` for one request, whose ``infer`` takes all of its steps."""

    def __init__(
        self, generation: Generation, engine: Servable, request: Inference, constants: Arrays
    ) -> None:
        steps = parameters.get(request.parameters, "steps", int)
        if steps is not None and not 1 <= steps <= generation.steps:
            raise InvalidInput(
                f"the parameter 'steps' must be from 1 to {generation.steps}, got {steps}"
            )
        self._arguments: dict[str, Any] = vars(generation) | {"steps": steps or generation.steps}
        if not isinstance(sequence := engine.sequence(constants), EngineSequence):
            raise InvalidModel(_NO_SEQUENCES)  # An application may put any engine in its place.
        self._generate, self.close = sequence.generate, sequence.close

    async def infer(self, inputs: Mapping[str, Any], request: Inference, **options: Any) -> Arrays:
        """Each step is sent as soon as it is there, so none can be known to be the last."""
        assert request.respond is not None  # The version has checked that.
        async for outputs in self._generate(inputs, **self._arguments, **options):
            await request.respond(Answer(0, {**outputs}))
        return {}
