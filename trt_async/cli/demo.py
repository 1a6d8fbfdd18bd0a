import tempfile
from pathlib import Path

import anyio
import numpy as np
import typer

from trt_async import InferenceError, Report, open_harness
from trt_async.backends import why_no_gpu
from trt_async.cli import flags, workload
from trt_async.cli.terminal import EXIT_CODES, console, plain
from trt_async.cli.verdicts import print_report
from trt_async.models.sample import perceptron, save_perceptron

REQUESTS = 512
CALLERS = 16


def demo(log: flags.Log = None) -> None:
    """Send concurrent requests to a built-in model, check the answers, and print the verdicts."""
    if reason := why_no_gpu():
        cause = reason.split(". ")[0]
        console.print("Using the [bold]dry-run[/] backend, on the CPU.")
        console.print(plain(f"{cause[0].upper()}{cause[1:]}.", "dim"), soft_wrap=True)
        console.print(plain("To run on a GPU, see what `trt-async doctor` says.", "dim"))
    else:
        console.print("Using [bold]TensorRT[/], on the GPU.")
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "perceptron.onnx")
        save_perceptron(model, rows=8)
        report = anyio.run(_demo, model, "dry-run" if reason else "tensorrt", log)
    print_report(report)
    raise typer.Exit(EXIT_CODES[report.verdict])


async def _demo(model: Path, backend: str, log: Path | None) -> Report:
    inputs = np.random.default_rng(0).normal(size=(REQUESTS, 8, 256)).astype(np.float32)
    cases = zip(inputs, perceptron(inputs), strict=True)

    async def request() -> None:
        x, expected = next(cases)
        outputs = await engine.infer({"x": x})
        if not np.allclose(outputs["y"], expected, atol=1e-2):
            raise InferenceError("an answer differs from NumPy's")

    async with open_harness(log, backend=backend, cache=False) as harness:
        engine = await workload.load(harness, model)
        await engine.warmup({"x": inputs[0]})
        await workload.drive(harness, request, REQUESTS, CALLERS)
        console.print(f"All {REQUESTS} answers match NumPy's.\n")
    return harness.report()
