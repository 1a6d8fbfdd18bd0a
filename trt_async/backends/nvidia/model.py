"""A deserialised engine, with a runtime of its own, and its execution contexts."""

import json
import math
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from trt_async.backends.base import DeviceMemory, Stream
from trt_async.backends.nvidia.capture import CaptureStream
from trt_async.backends.nvidia.destruction import can_take_over, destroy_without_gil
from trt_async.backends.nvidia.driver import capturing
from trt_async.backends.nvidia.kernels import Kernels
from trt_async.backends.nvidia.library import Library
from trt_async.backends.nvidia.plans import cannot_load, describe, has_branches
from trt_async.backends.nvidia.streams import CudaStream
from trt_async.backends.plug import Plug, for_life
from trt_async.errors import InferenceError, InvalidInput, Unavailable
from trt_async.events import Line, Shape
from trt_async.models.options import LoadOptions
from trt_async.models.signature import Signature
from trt_async.owners import DebugOwner, ErrorOwner, OutputOwner, Owner, ProfilerOwner
from trt_async.owners.scope import current_scope, failure

#: An RTX context keeps host memory for each enqueue of another shape than its last, 45 KiB for a
#: small BERT, until it is destroyed. To replace it delays a request by a quarter of a second.
RTX_RESHAPES = 512


class TensorRTModel:
    signature: Signature
    scratch_size: int
    compiles = True
    epsilon = 2.0**-8  # Whatever its inputs and outputs are, it may use bf16 or int8 inside.

    def __init__(self, library: Library, memory: DeviceMemory, errors: ErrorOwner) -> None:
        self._library = library
        self._trt = library.trt
        self._memory = memory
        self._errors = errors
        self._runtime: Any = None
        self._engine: Any = None
        self._kernels: dict[bool, Kernels] = {}  # On RTX, by whether they are tuned.
        self._context_costs: list[int] = []
        self.context_cost = 0
        self.context_for_each_shape = False
        self.reshapes = RTX_RESHAPES if library.line is Line.RTX else math.inf

    def deserialize(self, name: str, plan: Any, allocator: Any, options: LoadOptions) -> None:
        self._runtime = self._trt.Runtime(self._library.logger)
        self._runtime.gpu_allocator = allocator
        self._runtime.engine_host_code_allowed = options.allow_host_code
        recorder = self._library.shims.error_recorder(self._errors)
        self._errors.require_attach(
            for_life(recorder, lambda shim: setattr(self._runtime, "error_recorder", shim))
        )
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            raise cannot_load(self._library, name)
        self.signature, self._names = describe(self._trt, weakref.proxy(self._engine), name)
        self.scratch_size = self._engine.device_memory_size_v2
        for tensor in options.debug or ():
            if not self._engine.is_debug_tensor(tensor):
                raise InvalidInput(f"{tensor!r} was not marked for debugging when {name} was built")
        if self._library.line is Line.RTX:
            # When an RTX context comes back to a shape, a branch that it did not take the first
            # time runs with the sizes of some other shape, and gives a wrong answer.
            dynamic = any(r[0] != r[2] for p in self.signature.profiles for r in p.values())
            self.context_for_each_shape = dynamic and has_branches(plan)
            self._kernels = {t: Kernels(options.entry("kernels", t)) for t in (False, True)}

    def _config(self, tuned: bool) -> Any:
        if not self._kernels:
            return self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        own, other = self._kernels[tuned], self._kernels[not tuned]
        if own.config is None:
            own.open(self._trt, weakref.proxy(self._engine), tuned=tuned, other=other)
        return own.config

    def end_trials(self) -> None:
        if self._kernels:  # When it opens again, it begins with the tuned kernels too.
            self._kernels[False].set_aside()

    def save_kernels(self) -> None:
        for kernels in self._kernels.values():
            kernels.save()

    def context(
        self, profile: int, scratch: int, stream: Stream, *, one_shape: bool
    ) -> "TensorRTContext":
        kernels = self._kernels.get(one_shape)
        context = TensorRTContext(self._library, self.signature, self._names, kernels)
        try:
            with context.turn:
                self._config(one_shape)  # It may load kernels, which are no context's cost.
                before = self._gauges()
                context.create(weakref.proxy(self._engine), self._config(one_shape))
                context.prepare(profile, scratch, self.scratch_size, stream)
                pairs = zip(before, self._gauges(), strict=True)
            cost = next(max(b - a, 0) for a, b in pairs if a is not None and b is not None)
            # Another thread may allocate meanwhile, so believe the middle one of a few.
            costs = self._context_costs = [*self._context_costs[-4:], cost]
            self.context_cost = sorted(costs)[(len(costs) - 1) // 2]
        except BaseException:
            context.close()
            raise
        return context

    def _gauges(self) -> tuple[int | None, int]:
        """Both rise with a context. The first is NVML's, which cannot always tell. The second also
        rises with the pool and with other processes."""
        return self._memory.usage()[2], -self._memory.available()

    def layers(self) -> list[dict[str, Any]]:
        if not hasattr(self._trt, "EngineInspector"):
            raise Unavailable(
                f"{self._trt.__name__} has no engine inspector, which debug= and algorithms= need. "
                "Install the full tensorrt package, or load without them."
            )
        as_json = self._trt.LayerInformationFormat.JSON
        found = json.loads(self._engine.create_engine_inspector().get_engine_information(as_json))
        return [{"Name": layer} if isinstance(layer, str) else layer for layer in found["Layers"]]

    def close(self) -> None:
        while self._kernels:
            self._kernels.popitem()[1].close()
        self._engine = None
        self._runtime = None
        self._errors.close()


class TensorRTContext:
    def __init__(
        self,
        library: Library,
        signature: Signature,
        names: Mapping[str, str],
        kernels: Kernels | None,
    ) -> None:
        self._library = library
        self._shims = library.shims
        self._signature = signature
        self._names = names  # TensorRT's name for each input.
        self.turn: AbstractContextManager[Any] = kernels.turn if kernels else nullcontext()
        self._kernels = kernels
        self._allocated = [name for name in signature.outputs if name not in signature.aliases]
        self._shapes: tuple[Shape, ...] = ()
        self._scratch_size = 0
        self._auxiliary = 0
        self._native: Any = None

    def create(self, engine: Any, config: Any) -> None:
        self._auxiliary = engine.num_aux_streams
        self._native = engine.create_execution_context(config)
        messages = current_scope().messages
        if self._native is None and "captur" in " ".join(messages):
            messages.clear()
            with capturing:  # It uses the default stream, which a capture can rule out.
                self._native = engine.create_execution_context(config)
        if self._native is not None and can_take_over(self._library):
            destroy_without_gil(self._native)

    def prepare(self, profile: int, scratch: int, size: int, stream: Stream) -> None:
        if self._native is None:
            raise failure(InferenceError, "TensorRT cannot create an execution context")
        try:
            if profile:
                self._native.set_optimization_profile_async(profile, stream.handle)
        except RuntimeError:  # The binding raises where C++ returns false.
            raise failure(InferenceError, f"TensorRT cannot select profile {profile}") from None
        self._scratch_size = size
        self.use_scratch(scratch)

    def use_scratch(self, address: int) -> None:
        with self.turn:
            self._native.set_device_memory(address, self._scratch_size)

    def bind(self, shapes: Mapping[str, Shape], addresses: Mapping[str, int]) -> None:
        with self.turn:
            self._bind(shapes, addresses)

    def _bind(self, shapes: Mapping[str, Shape], addresses: Mapping[str, int]) -> None:
        self._shapes = tuple(shapes.values())
        for name, shape in shapes.items():
            # A refusal leaves the previous shape in place, so it must never go unnoticed.
            if not self._native.set_input_shape(self._names[name], shape):
                raise failure(InvalidInput, f"TensorRT refuses the shape {shape} for {name!r}")
        for name, address in addresses.items():
            self._set_address(self._names[name], address)
        try:
            if self._library.can_infer_shapes:
                self._native.infer_shapes()
            else:  # A shape that cannot be worked out has the rank -1, for which len() raises.
                for name in self._signature.outputs:
                    len(self._native.get_tensor_shape(name))
        except (RuntimeError, ValueError):
            raise failure(InvalidInput, f"the shapes {dict(shapes)} do not go together") from None

    def bind_outputs(self, addresses: Mapping[str, int]) -> None:
        with self.turn:
            for name, address in addresses.items():
                self._set_address(name, address)

    def _set_address(self, name: str, address: int) -> None:
        if not self._native.set_tensor_address(name, address):
            raise failure(InferenceError, f"TensorRT refuses the buffer for {name!r}")

    def output_shapes(self) -> dict[str, Shape]:
        with self.turn:
            return {n: tuple(self._native.get_tensor_shape(n)) for n in self._signature.outputs}

    def enqueue(self, stream: CudaStream) -> None:
        with self.turn:
            if self._auxiliary and isinstance(stream, CaptureStream):
                self._native.set_aux_streams(stream.auxiliary(self._auxiliary))
            if not self._native.execute_async_v3(stream.handle):
                raise failure(InferenceError, "TensorRT cannot run this request")
            if self._kernels:
                self._kernels.ran(self._shapes)

    def socket(self, owner: Owner) -> Plug:
        match owner:
            case OutputOwner():
                first = self._allocated[0]
                return Plug(
                    self._shims.output_allocator(owner),
                    self._put_output_allocator,
                    lambda: self._native.get_output_allocator(first),
                )
            case DebugOwner():
                return Plug(
                    self._shims.debug_listener(owner),
                    self._put_debug_listener,
                    lambda: self._native.get_debug_listener(),
                )
        assert isinstance(owner, ProfilerOwner)
        shim = self._shims.profiler(owner)
        return for_life(shim, lambda shim: setattr(self._native, "profiler", shim))

    def _put_output_allocator(self, shim: Any) -> bool:
        answers = [self._native.set_output_allocator(n, shim) for n in self._allocated]
        return all(answers)

    def _put_debug_listener(self, shim: Any) -> bool:
        accepted: bool = self._native.set_debug_listener(shim)
        self._native.set_all_tensors_debug_state(shim is not None)
        if hasattr(type(self._native), "unfused_tensors_debug_state"):
            self._native.unfused_tensors_debug_state = shim is not None
        return accepted

    def close(self) -> None:
        with self.turn:
            self._native = None
