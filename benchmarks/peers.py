"""What trt_async is measured against."""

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


class _BareEngine:
    """On TensorRT-RTX it gets kernels tuned for each shape before it is timed, as ours does."""

    def __init__(self, plan):
        trt = find_library().trt
        Device(0).adopt_thread()
        self._runtime = trt.Runtime(trt.Logger(trt.Logger.ERROR))
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        self._config = ()
        if hasattr(trt, "DynamicShapesKernelSpecializationStrategy"):
            config = self._engine.create_runtime_config()
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            config.dynamic_shapes_kernel_specialization_strategy = eager
            self._cache = config.create_runtime_cache()
            config.set_runtime_cache(self._cache)
            self._config = (config,)
        self._kept = []


def _capture(enqueue, stream):
    mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    check(cu.cuStreamBeginCapture(stream, mode))
    enqueue()
    return check(cu.cuGraphInstantiate(check(cu.cuStreamEndCapture(stream)), 0))


class BareLoop(_BareEngine):
    """Copy into pinned memory; enqueue copy, inference and copy; synchronise; copy out."""

    def __init__(self, plan, x):
        super().__init__(plan.read_bytes())
        self._x = x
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

    def event_timer(self):
        """A function that gives the microseconds between CUDA events round a graph of the model."""
        context, stream = self._kept[0], self._stream
        graph = _capture(lambda: context.execute_async_v3(int(stream)), stream)
        start, end = (check(cu.cuEventCreate(0)) for _ in range(2))

        def measure():
            stream = self._stream  # This also keeps the engine alive.
            check(cu.cuGraphLaunch(graph, stream))  # So that the GPU does not wait for the host.
            check(cu.cuEventRecord(start, stream))
            check(cu.cuGraphLaunch(graph, stream))
            check(cu.cuEventRecord(end, stream))
            check(cu.cuEventSynchronize(end))
            return 1000 * check(cu.cuEventElapsedTime(start, end))

        return measure

    def ceiling(self, streams=4):
        """A function that gives the rows per second of graphs with no Python between them."""
        lanes = (self._lane() for _ in range(streams))
        graphs = [(_capture(enqueue, stream), stream) for enqueue, stream, _, _ in lanes]

        def measure(rounds=100):
            started = time.perf_counter()
            for graph, stream in graphs * rounds:
                check(cu.cuGraphLaunch(graph, stream))
            for _, stream in graphs:
                check(cu.cuStreamSynchronize(stream))
            return rounds * streams * len(self._x) / (time.perf_counter() - started)

        return measure


class BareGraphs(BareLoop):
    """For each batch size, a CUDA graph of copy, inference and copy. A batch is padded to one."""

    def __init__(self, plan, row, sizes):
        _BareEngine.__init__(self, plan.read_bytes())
        self._graphs = []
        for size in sorted(sizes):
            self._x = np.concatenate([row] * size)
            enqueue, stream, x, y = self._lane()
            self._graphs.append((_capture(enqueue, stream), stream, x, y))

    def run(self, batches):
        """The answers to all their rows, in memory that the next call may overwrite."""
        rows = sum(map(len, batches))
        graph, stream, x, y = next(each for each in self._graphs if len(each[2]) >= rows)
        np.concatenate(batches, out=x[:rows])
        check(cu.cuGraphLaunch(graph, stream))
        check(cu.cuStreamSynchronize(stream))
        return y[:rows]


class BareDecoder(_BareEngine):
    """For each batch size, a CUDA graph of one step of the in-place decoder, with no copies."""

    def __init__(self, plan, sizes):
        super().__init__(plan)
        self._stream = check(cu.cuStreamCreate(1))
        self._graphs = {rows: self._graph(rows) for rows in sizes}

    def _graph(self, rows):
        engine, addresses = self._engine, {}
        context = engine.create_execution_context(*self._config)
        self._kept.append(context)
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        for name in names:
            if engine.get_tensor_mode(name).name == "INPUT":  # The only other open axis is length.
                _, *rest = engine.get_tensor_shape(name)
                assert context.set_input_shape(name, (rows, *(max(size, 1) for size in rest)))
        for name in names:
            buffer = name.replace("present", "past_key_values")  # A cache is updated in place.
            if buffer not in addresses:
                count = int(np.prod(tuple(context.get_tensor_shape(name))))
                size = count * engine.get_tensor_dtype(name).itemsize
                addresses[buffer] = check(cu.cuMemAlloc(size))
                check(cu.cuMemsetD8Async(addresses[buffer], 0, size, self._stream))
            assert context.set_tensor_address(name, int(addresses[buffer]))

        def enqueue():
            assert context.execute_async_v3(int(self._stream))

        enqueue()
        check(cu.cuStreamSynchronize(self._stream))
        return _capture(enqueue, self._stream)

    def step_seconds(self, rows, steps=60):
        started = time.perf_counter()
        for _ in range(steps):
            check(cu.cuGraphLaunch(self._graphs[rows], self._stream))
        check(cu.cuStreamSynchronize(self._stream))
        return (time.perf_counter() - started) / steps


def eager_decoder(model, prompts, steps):
    """Tokens a second from a transformers model with its cache, not counting the prompts."""
    import torch

    with torch.inference_mode():
        ids, cache = torch.from_numpy(prompts).to(model.device), None
        for step in range(steps + 1):
            if step == 1:
                started = time.perf_counter()
            outputs = model(input_ids=ids, past_key_values=cache, use_cache=True)
            ids, cache = outputs.logits[:, -1:].argmax(-1), outputs.past_key_values
            ids.tolist()  # The caller reads every token, as ours does.
        return len(prompts) * steps / (time.perf_counter() - started)
