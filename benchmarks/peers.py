"""What trt_async is measured against. Each takes and returns NumPy arrays."""

import time

import numpy as np
from cuda.bindings import driver as cu

from trt_async.backends.nvidia.driver import Device, check
from trt_async.backends.nvidia.library import find_library
from trt_async.owners.memory import borrow


def polygraphy(plan):
    from polygraphy.backend.trt import EngineFromBytes, TrtRunner
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.ERROR
    runner = TrtRunner(EngineFromBytes(plan.read_bytes()))
    runner.activate()
    return runner.infer


class BareLoop:
    """Copy into pinned memory; enqueue copy, inference and copy; synchronise; copy out.

    On TensorRT-RTX it gets kernels tuned for its shape before it is timed, as ours does.
    """

    def __init__(self, plan, x):
        trt = find_library().trt
        Device(0).adopt_thread()
        self._runtime = trt.Runtime(trt.Logger(trt.Logger.ERROR))
        self._engine = self._runtime.deserialize_cuda_engine(plan.read_bytes())
        self._config = ()
        if hasattr(trt, "DynamicShapesKernelSpecializationStrategy"):
            config = self._engine.create_runtime_config()
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            config.dynamic_shapes_kernel_specialization_strategy = eager
            self._cache = config.create_runtime_cache()
            config.set_runtime_cache(self._cache)
            self._config = (config,)
        self._x = x
        self._kept = []
        self._enqueue, self._stream, self._host_x, self._host_y = self._lane()

    def _lane(self):
        context = self._engine.create_execution_context(*self._config)
        context.set_input_shape("x", self._x.shape)
        stream = check(cu.cuStreamCreate(1))
        shape = tuple(context.get_tensor_shape("y"))
        sizes = [self._x.nbytes, int(np.prod(shape)) * self._x.itemsize]
        host = [int(check(cu.cuMemAllocHost(size))) for size in sizes]
        device = [check(cu.cuMemAlloc(size)) for size in sizes]
        context.set_tensor_address("x", int(device[0]))
        context.set_tensor_address("y", int(device[1]))
        handle = int(stream)

        def enqueue():
            cu.cuMemcpyHtoDAsync(device[0], host[0], sizes[0], stream)
            assert context.execute_async_v3(handle)
            cu.cuMemcpyDtoHAsync(host[1], device[1], sizes[1], stream)

        x, y = (borrow(*place).view(self._x.dtype) for place in zip(host, sizes, strict=True))
        x[:] = self._x.reshape(-1)
        enqueue()
        check(cu.cuStreamSynchronize(stream))
        self._kept.append(context)
        return enqueue, stream, x.reshape(self._x.shape), y.reshape(shape)

    def infer(self, inputs):
        self._host_x[...] = inputs["x"]
        self._enqueue()
        cu.cuStreamSynchronize(self._stream)
        return {"y": self._host_y.copy()}

    def ceiling(self, streams=4):
        """A function that gives the rows per second of graphs with no Python between them."""
        graphs = []
        for enqueue, stream, _, _ in (self._lane() for _ in range(streams)):
            mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            check(cu.cuStreamBeginCapture(stream, mode))
            enqueue()
            graph = check(cu.cuGraphInstantiate(check(cu.cuStreamEndCapture(stream)), 0))
            graphs.append((graph, stream))

        def measure(rounds=100):
            started = time.perf_counter()
            for graph, stream in graphs * rounds:
                check(cu.cuGraphLaunch(graph, stream))
            for _, stream in graphs:
                check(cu.cuStreamSynchronize(stream))
            return rounds * streams * len(self._x) / (time.perf_counter() - started)

        return measure
