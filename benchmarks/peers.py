"""What trt_async is measured against. These drive CUDA and TensorRT themselves."""

import ctypes
import math
import time

import numpy as np
from cuda.bindings import driver as cu

from trt_async.backends.nvidia.library import find_library
from trt_async.models.signature import DTYPES

#: Destroying an engine holds the GIL, so the collector must not do that during a measurement.
_KEPT = []


def check(result):
    """The value of a driver call, which returns a status and then, perhaps, a value."""
    if result[0]:
        raise RuntimeError(f"CUDA answered {result[0].name}")
    return result[-1]


def _use_primary_context():
    check(cu.cuInit(0))
    check(cu.cuCtxSetCurrent(check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(0))))))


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
        _use_primary_context()
        _KEPT.append(self)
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

    def new_context(self):
        return self._engine.create_execution_context(*self._config)

    def tensors(self, mode):
        """The type of each "INPUT" or "OUTPUT", by its name."""
        engine = self._engine
        return {
            name: DTYPES[engine.get_tensor_dtype(name).name]
            for name in map(engine.get_tensor_name, range(engine.num_io_tensors))
            if engine.get_tensor_mode(name).name == mode
        }


def _capture(enqueue, stream):
    mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    check(cu.cuStreamBeginCapture(stream, mode))
    enqueue()
    return check(cu.cuGraphInstantiate(check(cu.cuStreamEndCapture(stream)), 0))


class _Lane:
    """A stream and a context for one shape, with pinned and device memory for each tensor."""

    def __init__(self, engine, inputs):
        self.context, self.stream = engine.new_context(), check(cu.cuStreamCreate(1))
        self._handle, self._uploads, self._downloads = int(self.stream), [], []
        self.inputs, self.outputs = {}, {}
        for name, x in inputs.items():
            self.context.set_input_shape(name, x.shape)
            assert tuple(self.context.get_tensor_shape(name)) == x.shape, f"{name} is out of range"
            self.inputs[name], host, device = self._bind(name, x.shape, x.dtype)
            self.inputs[name][...] = x
            self._uploads.append((device, host, x.nbytes, self.stream))
        for name, dtype in engine.tensors("OUTPUT").items():
            shape = tuple(self.context.get_tensor_shape(name))
            self.outputs[name], host, device = self._bind(name, shape, dtype)
            self._downloads.append((host, device, self.outputs[name].nbytes, self.stream))
        self.enqueue()
        check(cu.cuStreamSynchronize(self.stream))

    def _bind(self, name, shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        host, device = int(check(cu.cuMemAllocHost(size))), check(cu.cuMemAlloc(size))
        assert self.context.set_tensor_address(name, int(device))
        array = np.frombuffer((ctypes.c_uint8 * size).from_address(host), dtype)
        return array.reshape(shape), host, device

    def enqueue(self):
        for upload in self._uploads:
            cu.cuMemcpyHtoDAsync(*upload)
        assert self.context.execute_async_v3(self._handle)
        for download in self._downloads:
            cu.cuMemcpyDtoHAsync(*download)

    def capture(self):
        return _capture(self.enqueue, self.stream)


class BareLoop(_BareEngine):
    """Copy into pinned memory; enqueue copy, inference and copy; synchronise; copy out.

    It runs one shape, that of ``inputs``. With ``graph``, it launches a graph in place of the three
    enqueues. The model has one output, ``y``.
    """

    def __init__(self, plan, inputs, *, graph=False):
        super().__init__(plan.read_bytes())
        self._inputs, self._lane = inputs, _Lane(self, inputs)
        self._rows = len(next(iter(inputs.values())))
        self._host, self._y, self._stream = (
            self._lane.inputs,
            self._lane.outputs["y"],
            self._lane.stream,
        )
        self._enqueue = self._lane.enqueue
        if graph:
            captured = self._lane.capture()
            self._enqueue = lambda: check(cu.cuGraphLaunch(captured, self._stream))

    def infer(self, inputs):
        for name, x in inputs.items():
            self._host[name][...] = x
        self._enqueue()
        cu.cuStreamSynchronize(self._stream)
        return {"y": self._y.copy()}

    def answers(self, requests):
        """The output for each request, whatever its number of rows."""
        joined = {name: np.concatenate([each[name] for each in requests]) for name in self._inputs}
        ends = np.cumsum([len(next(iter(each.values()))) for each in requests])
        parts = []
        for start in range(0, ends[-1], self._rows):
            rows = np.arange(start, start + self._rows)  # The last batch is filled from the first.
            batch = {name: x.take(rows, axis=0, mode="wrap") for name, x in joined.items()}
            parts.append(self.infer(batch)["y"])
        return np.split(np.concatenate(parts), ends)[:-1]

    def event_timer(self):
        """A function that gives the microseconds between CUDA events round a graph of the model."""
        context, stream = self._lane.context, self._stream
        graph = _capture(lambda: context.execute_async_v3(int(stream)), stream)
        start, end = (check(cu.cuEventCreate(0)) for _ in range(2))

        def measure():
            check(cu.cuGraphLaunch(graph, stream))  # So that the GPU does not wait for the host.
            check(cu.cuEventRecord(start, stream))
            check(cu.cuGraphLaunch(graph, stream))
            check(cu.cuEventRecord(end, stream))
            check(cu.cuEventSynchronize(end))
            return 1000 * check(cu.cuEventElapsedTime(start, end))

        return measure

    def ceiling(self, streams=4):
        """A function that gives the rows per second of graphs with no Python between them.

        Each graph copies from pinned memory and back to it, and nothing is copied on the host.
        """
        lanes = [_Lane(self, self._inputs) for _ in range(streams)]
        graphs = [(lane.capture(), lane.stream) for lane in lanes]

        def measure(rounds=50):
            started = time.perf_counter()
            for graph, stream in graphs * rounds:
                check(cu.cuGraphLaunch(graph, stream))
            for lane in lanes:
                check(cu.cuStreamSynchronize(lane.stream))
            return rounds * streams * self._rows / (time.perf_counter() - started)

        measure(1)  # The first launch of a graph also uploads it.
        return measure


class BareGraphs(_BareEngine):
    """For each batch size, a CUDA graph of copy, inference and copy. A batch is padded to one."""

    def __init__(self, plan, row, sizes):
        super().__init__(plan.read_bytes())
        lanes = (_Lane(self, {"x": np.concatenate([row] * size)}) for size in sorted(sizes))
        self._graphs = [(lane.capture(), lane) for lane in lanes]

    def run(self, batches):
        """The answers to all their rows, in memory that the next call may overwrite."""
        rows = sum(map(len, batches))
        graph, lane = next(each for each in self._graphs if len(each[1].inputs["x"]) >= rows)
        np.concatenate(batches, out=lane.inputs["x"][:rows])
        check(cu.cuGraphLaunch(graph, lane.stream))
        check(cu.cuStreamSynchronize(lane.stream))
        return lane.outputs["y"][:rows]


class BareDecoder(_BareEngine):
    """For each batch size, a CUDA graph of one step of the decoder, with no copies.

    A growing cache has one for each of these ``totals`` of the past and the step.
    """

    def __init__(self, plan, sizes, totals=(None,)):
        super().__init__(plan)
        self._stream, self._contexts = check(cu.cuStreamCreate(1)), []
        self._graphs = {(n, total): self._graph(n, total) for n in sizes for total in totals}

    def _graph(self, rows, total):
        engine, addresses = self._engine, {}
        self._contexts.append(context := self.new_context())
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        for name in names:
            if engine.get_tensor_mode(name).name == "INPUT":
                _, *rest = engine.get_tensor_shape(name)
                length = total if "mask" in name else total - 1 if total and "past" in name else 1
                shape = (rows, *(length if size < 0 else size for size in rest))
                assert context.set_input_shape(name, shape)
        for name in names:
            buffer = name if total else name.replace("present", "past_key_values")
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

    def step_seconds(self, rows, total=None, steps=60):
        started = time.perf_counter()
        for _ in range(steps):
            check(cu.cuGraphLaunch(self._graphs[rows, total], self._stream))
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


def sorted_embeddings(model, texts, batch=256):
    """A transformers encoder's mean-pooled embeddings, from batches of texts of like length."""
    import torch

    lengths = np.array([len(text) for text in texts])
    order, parts = np.argsort(lengths), []
    with torch.inference_mode():
        for start in range(0, len(texts), batch):
            chosen = order[start : start + batch]
            real = np.arange(lengths[chosen[-1]]) < lengths[chosen, None]
            ids = np.zeros(real.shape, np.int64)
            ids[real] = np.concatenate([texts[index] for index in chosen])
            ids, mask = (torch.from_numpy(x).to(model.device) for x in (ids, real.astype(np.int64)))
            hidden = model(input_ids=ids, attention_mask=mask).last_hidden_state
            total = (hidden * mask[..., None]).sum(1, dtype=torch.float32)
            parts.append(total / mask.sum(1, keepdim=True))
        return torch.cat(parts).cpu().numpy()[np.argsort(order)]
