"""Runs the samples of ``model_warmup``. They do not count in a model's statistics."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from trt_async._tasks import unwrapping_task_group
from trt_async.errors import Error, InvalidInput
from trt_async.runtime.engine import Engine
from trt_async.serving.interface import Answer, Inference
from trt_async.serving.models.adapter import Arrays, split
from trt_async.serving.models.errors import named
from trt_async.serving.models.host_state import first_state
from trt_async.serving.models.servable import Runner
from trt_async.serving.models.spec import WarmupSample
from trt_async.serving.models.version import Version


async def warm_engine(version: Version, engine: Engine) -> None:
    spec, batched = version.spec, bool(version.info.max_batch_size)
    for sample in spec.warmup:
        with _about(sample):
            _, inputs = split(_inputs(version, sample, 1, end=False), version.engines[0].constants)
            inputs |= first_state(spec.host_states, inputs, batched)
            await engine.warmup(inputs, outputs=version.adapter.default_outputs)


async def warm_python_model(version: Version) -> None:
    for sample in version.spec.warmup:
        with _about(sample):
            await _on_each_instance(version, sample)


async def _on_each_instance(version: Version, sample: WarmupSample) -> None:
    """Requests that come together are shared out among the idle instances. With sequences, each is
    the whole of one, and a new sequence goes to the instance that has the fewest."""
    spec, sequences, (replica,) = version.spec, version.sequences, version.replicas
    assert spec.python is not None
    errors = []

    async def respond(response: Answer | Error) -> None:
        if isinstance(response, Error):
            errors.append(response)

    async def run(runner: Runner, request: Inference) -> None:
        try:
            await runner.infer(request.inputs, request)
        except Error as error:
            errors.append(error)

    version.adapter.check_types(dict(sample.inputs))
    with ExitStack() as open_sequences:
        async with unwrapping_task_group() as tasks:
            for number in range(1, len(spec.python.instances) + 1):
                inputs = _inputs(version, sample, number, end=True)
                request = Inference(spec.name, spec.version, inputs, respond=respond, warm_up=True)
                runner: Runner = replica.engine
                if sequences is not None and (state := sequences.new_state(replica, {})):
                    open_sequences.callback(state.close)
                    request.sequence_id, runner = number, state
                    request.sequence_start = request.sequence_end = True
                tasks.start_soon(run, runner, request)
    if errors:
        raise errors[0]


def _inputs(version: Version, sample: WarmupSample, sequence_id: int, *, end: bool) -> Arrays:
    """Triton wants a sample to have the state and the control inputs, which are ours to supply."""
    if strangers := [name for name in sample.inputs if name not in version.engines[0].all_inputs]:
        raise InvalidInput(f"it has the unknown inputs {strangers}")
    given: Arrays = {name: x for name, x in sample.inputs.items() if name in version.info.inputs}
    takes_steps = version.sequences is not None or version.spec.generation
    if takes_steps and version.info.max_batch_size:  # A step has one row.
        given = {name: x if x.shape[:1] == (1,) else x[:1] for name, x in given.items()}
    if version.sequences is None:
        return version.adapter.inputs(given)[1]
    controls = version.sequences.controls(sequence_id, start=True, end=end)
    return version.adapter.inputs(given)[1] | controls


@contextmanager
def _about(sample: WarmupSample) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise named(error, f"warm-up sample {sample.name!r}") from error
