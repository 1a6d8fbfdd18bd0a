"""Runs the checks on a lane of their own, which is gone again before any request comes."""

import threading

from trt_async.errors import Closed
from trt_async.execution.checks.fill import check_fill
from trt_async.execution.checks.probing import Probe
from trt_async.execution.checks.rows import check_rows
from trt_async.execution.checks.samples import Arrays
from trt_async.execution.contexts import Loaded
from trt_async.execution.device import Device
from trt_async.execution.lane import Lane
from trt_async.execution.options import Options
from trt_async.owners.scope import Scope
from trt_async.tensors.call import Call
from trt_async.tensors.forms import Forms
from trt_async.tensors.layout import Layout, Placement
from trt_async.tensors.padding import Padding


def run_checks(
    device: Device, bare: Loaded, options: Options, example: Arrays | None, cancel: threading.Event
) -> Padding | None:
    """Raise ``InvalidModel`` unless the options are safe, and return what the padding needs."""
    signature, lane = bare.model.signature, Lane(device, bare)
    forms = Forms(signature, None, None)
    on_host = Placement(frozenset(), tuple(signature.outputs), ())

    def trial(inputs: Arrays) -> tuple[Layout, Call]:
        if cancel.is_set():
            raise Closed("the load was cancelled")
        form = forms.of_arrays(inputs, on_host)
        (layout,) = form.group.buckets
        assert isinstance(layout, Layout)
        tensors = [inputs[name] for name in layout.shapes]
        return layout, Call(0, form.group, 1, 0, 0, 0, 0, tensors=tensors, form=form)

    def run(inputs: Arrays) -> Arrays:
        layout, call = trial(inputs)
        lane.try_out(layout, call, "load")
        return call.outputs

    try:
        lane.open()
        probe = Probe(
            signature, bare.model.epsilon, run, lambda x: lane.output_shapes(*trial(x)), example
        )
        if options.max_batch:
            check_rows(probe, options.max_batch)
        if options.lengths:
            return check_fill(probe, options.lengths, batched=bool(options.max_batch))
        return None
    finally:
        with Scope(bare.engine, "load"):
            lane.close()
