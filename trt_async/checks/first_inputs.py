"""The requests that an engine prepares for before its load returns."""

from trt_async.checks.audit import further_lengths
from trt_async.checks.samples import Arrays, Samples
from trt_async.events import Shape
from trt_async.execution.options import Options
from trt_async.models.signature import Signature
from trt_async.sequences.state import State
from trt_async.tensors.padding import resized
from trt_async.tensors.settings import row_inputs


def first_inputs(
    signature: Signature, options: Options, example: Arrays | None
) -> list[list[Arrays]]:
    """For each shape, inputs to try in turn until the model takes one.

    With neither batching nor an example, nothing says which shapes of a dynamic model will come. An
    engine that is being debugged or profiled should report on the caller's inputs alone.
    """
    if options.why_no_graphs:
        return []
    if example is not None and not options.lengths:
        return [[example]]
    if any(spec.is_shape_tensor for spec in signature.inputs.values()):
        return []
    if example is not None:
        known = [{name: x.shape for name, x in example.items()}]
    else:
        joined = row_inputs(signature.inputs, signature.profiles) if options.max_batch else ()
        known = [
            {
                name: (max(low[0], 1), *best[1:]) if name in joined else best
                for name, (low, best, _) in ranges.items()
            }
            for ranges in signature.profiles
            if options.max_batch or options.lengths or all(r[0] == r[2] for r in ranges.values())
        ]
    samples = Samples(signature.inputs, example)
    return [list(samples.typical(shapes)) for shapes in _at_each_length(known, signature, options)]


def first_steps(
    step: Signature, state: State, options: Options, example: Arrays | None
) -> list[list[Arrays]]:
    """The same for an engine with state. Nearly all steps add as few positions as they can."""
    if options.why_no_graphs or any(spec.is_shape_tensor for spec in step.inputs.values()):
        return []
    axis = None if isinstance(state.added, int) else state.added[1]
    ranges = min(step.profiles, key=lambda r: state.added_by({n: r[n][0] for n in r}))
    joined = row_inputs(step.inputs, step.profiles)
    shapes = {n: example[n].shape if example else best for n, (_, best, _) in ranges.items()}
    added = state.added_by(shapes)
    for name, (low, _, high) in ranges.items():
        if name in joined and (options.max_batch or example is None):
            shapes[name] = resized(shapes[name], 0, 1 if options.max_batch else max(low[0], 1))
        if axis is not None and axis < len(low) and low[axis] < high[axis]:
            size = max(low[axis], 1) if shapes[name][axis] == added else shapes[name][axis]
            shapes[name] = resized(shapes[name], axis, size)
    samples = Samples(step.inputs, example)
    return [list(samples.typical(shapes))]


def _at_each_length(
    known: list[dict[str, Shape]], signature: Signature, options: Options
) -> list[dict[str, Shape]]:
    """The longest comes first, so that buffers grow only once."""
    lengths = options.lengths
    if lengths is None:
        return known
    further = further_lengths(signature, lengths, batched=bool(options.max_batch))
    return [
        {
            name: resized(shape, lengths.axis, size) if name in lengths.fill else shape
            for name, shape in known[0].items()
        }
        for size in (*reversed(lengths.sizes), *(further if options.is_audited else ()))
    ]
