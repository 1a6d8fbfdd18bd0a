"""A program that infers and logs, for tests that need a process: MODEL LOG COMMAND..."""

import resource
import signal
import sys
import time

import anyio
import numpy as np

import trt_async


async def main(model, log, *commands):
    done = 0

    async def infer():
        nonlocal done
        x = np.full((2, 4), done, np.float32)
        assert ((await engine.infer({"x": x}))["y"] == 2 * x).all()
        done += 1

    async with trt_async.open_harness(log, backend="dry-run") as harness:
        engine = await harness.load(model, shapes={"x": ((2, 4),) * 3})
        for command in commands:
            match command.split("="):
                case ["infer", count]:
                    for _ in range(int(count)):
                        await infer()
                case ["disk", size]:  # How large the log may grow.
                    harness.report()
                    harness._recording._writer.flush()
                    resource.setrlimit(resource.RLIMIT_FSIZE, (int(size), -1))
                case ["wait"]:
                    print(flush=True)
                    input()
                case ["tell"]:
                    print(done, time.time(), flush=True)
                case ["forever"]:
                    while True:
                        await infer()
                        print(done, time.time(), flush=True)
                        await anyio.sleep(0.001)
                case ["block"]:
                    signal.pause()
    print(done, harness.report().verdict)


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])
