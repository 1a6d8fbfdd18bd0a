"""A stand-in for the libraries of TensorRT 10 and 11, to go under their real Python bindings.

An object of TensorRT's API is a pointer to a table of virtual methods, and then a pointer to its
implementation, which has a table of its own. Here one object is both. Each method's places in that
table, on lines 10 and 11, are those of NvInferImpl.h. The calling convention is x86-64's.

Whatever the ONNX file computes, the engine adds its inputs up into ``y``. Its plans are JSON. The
builder refuses several profiles for a graph called ``one_profile``, and any for an input called
``unwelcome``.
"""

import ctypes
import json
import os
import sys
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int32, c_int64, c_size_t, c_void_p

import numpy as np
import onnx

LINE = int(os.environ["FAKE_NVINFER"])
SLOTS = 128

builds = []  # The builder's configuration at each build.
enqueues = []  # The profile and the rows of each.

_objects = {}  # By address. None is ever freed.


class Dims(ctypes.Structure):
    _fields_ = (("rank", c_int32), ("sizes", c_int64 * 8))

    def read(self):
        return self.sizes[: self.rank]


def dims(shape):
    return Dims(-1) if shape is None else Dims(len(shape), (c_int64 * 8)(*shape))


def virtual(on_10, on_11, result=None, *arguments):
    def mark(method):
        method.virtual = ({10: on_10, 11: on_11}[LINE], result, arguments)
        return method

    return mark


def call(target, slot, result, *arguments):
    """Call a virtual method of one of the bindings' own objects."""
    method = POINTER(c_void_p).from_address(target)[slot]
    return CFUNCTYPE(result, *[c_void_p] * (1 + len(arguments)))(method)(target, *arguments)


class Native:
    def __new__(cls, *arguments):
        self = super().__new__(cls)
        self._kept = [self._missing(slot) for slot in range(SLOTS)]
        for name in dir(cls):
            if found := getattr(getattr(cls, name), "virtual", None):
                self._kept[found[0]] = self._callback(getattr(self, name), *found[1:])
        # Before the methods come the offset to the whole object, and its type's record.
        self._table = (c_void_p * (2 + SLOTS))(
            0, _TYPE, *(ctypes.cast(method, c_void_p) for method in self._kept)
        )
        self._object = (c_void_p * 2)(ctypes.addressof(self._table) + 16)
        self.address = self._object[1] = ctypes.addressof(self._object)
        _objects[self.address] = self
        return self

    def _missing(self, slot):
        def complain():
            print(f"{type(self).__name__} has no method {slot}", file=sys.stderr)
            return 0

        return CFUNCTYPE(c_size_t)(complain)

    def _callback(self, method, result, arguments):
        def into(place, this, *given):  # A structure is returned through a hidden first argument.
            ctypes.memmove(place, ctypes.byref(dims(method(*given))), ctypes.sizeof(Dims))
            return place

        def plain(this, *given):
            answer = method(*given)
            if isinstance(answer, bytes | ctypes.Array):
                self._kept.append(answer)
                return ctypes.cast(answer, c_void_p).value
            return answer.address if isinstance(answer, Native) else answer

        if result is Dims:
            return CFUNCTYPE(c_void_p, c_void_p, c_void_p, *arguments)(into)
        return CFUNCTYPE(result, c_void_p, *arguments)(plain)

    @virtual(1, 1)
    def delete(self):
        pass


# pybind11 asks each object for its type. One that it does not know counts as the declared one.
_TYPE = ctypes.cast(ctypes.CDLL("libstdc++.so.6")._ZTIv, c_void_p)


class HostMemory(Native):
    def __init__(self, content):
        self.content = content

    data = virtual(2, 2, c_void_p)(lambda self: self.content)
    size = virtual(3, 3, c_size_t)(lambda self: len(self.content))
    type = virtual(4, 4, c_int32)(lambda self: 2)  # int8


# Building


class Tensor(Native):
    def __init__(self, value):
        self.name, self.axes = value.name, value.type.tensor_type.shape.dim
        self.shape = [axis.dim_value or -1 for axis in self.axes]

    get_name = virtual(3, 3, c_void_p)(lambda self: self.name.encode())
    get_dimensions = virtual(5, 5, Dims)(lambda self: self.shape)
    get_type = virtual(7, 6, c_int32)(lambda self: 0)  # float32
    is_shape_tensor = virtual(21, 15, c_bool)(lambda self: False)

    @virtual(24, 18, c_void_p, c_int32)
    def get_dimension_name(self, axis):
        return self.axes[axis].dim_param.encode() or None


class Network(Native):
    count_inputs = virtual(14, 14, c_int32)(lambda self: len(self.inputs))
    get_input = virtual(15, 15, c_void_p, c_int32)(lambda self, index: self.inputs[index])
    count_outputs = virtual(16, 16, c_int32)(lambda self: 1)
    get_output = virtual(17, 17, c_void_p, c_int32)(lambda self, index: self.output)


class Parser(Native):
    def __init__(self, network):
        self.network = _objects[network]

    delete = virtual(9, 7)(lambda self: None)

    @virtual(1, 1, c_bool, c_char_p)
    def parse_from_file(self, path):
        graph = onnx.load(path.decode()).graph
        self.network.name = graph.name
        self.network.inputs = [Tensor(value) for value in graph.input]
        self.network.output = Tensor(graph.output[0])
        return True


class Profile(Native):
    def __init__(self):
        self.ranges = {}

    @virtual(2, 2, c_bool, c_char_p, c_int32, POINTER(Dims))
    def set_dimensions(self, name, bound, shape):
        self.ranges.setdefault(name.decode(), [None] * 3)[bound] = shape[0].read()
        return True


class TimingCache(Native):
    serialize = virtual(2, 2, c_void_p)(lambda self: HostMemory(b"timings"))


class Config(Native):
    def __init__(self):
        self.profiles, self.pools = [], {}

    set_profiling_verbosity = virtual(27, 25)(lambda self: None)
    create_timing_cache = virtual(40, 29, c_void_p)(lambda self: TimingCache())
    set_timing_cache = virtual(41, 30, c_bool)(lambda self: True)
    set_progress_monitor = virtual(56, 45)(lambda self: None)

    @virtual(25, 23, c_int32, c_void_p)
    def add_optimization_profile(self, profile):
        if "unwelcome" in _objects[profile].ranges:
            return -1
        self.profiles.append(_objects[profile].ranges)
        return len(self.profiles) - 1

    @virtual(43, 32, None, c_int32, c_size_t)
    def set_memory_pool_limit(self, pool, size):
        self.pools[pool] = size


class Builder(Native):
    create_config = virtual(7, 5, c_void_p)(lambda self: Config())
    create_network = virtual(8, 6, c_void_p)(lambda self: Network())
    create_profile = virtual(9, 7, c_void_p)(lambda self: Profile())

    @virtual(14, 11, c_void_p, c_void_p, c_void_p)
    def build_serialized_network(self, network, config):
        network, config = _objects[network], _objects[config]
        builds.append(config)
        if "one_profile" in network.name and config.profiles[1:]:
            return None
        inputs = {tensor.name: tensor.shape for tensor in network.inputs}
        return HostMemory(json.dumps({"inputs": inputs, "profiles": config.profiles}).encode())


# Running


class Runtime(Native):
    set_error_recorder = virtual(9, 8)(lambda self: None)
    set_engine_host_code_allowed = virtual(21, 20)(lambda self: None)

    @virtual(8, 7, None, c_void_p)
    def set_gpu_allocator(self, allocator):
        self.allocator = allocator

    @virtual(3, 3, c_void_p, c_void_p, c_size_t)
    def deserialize_cuda_engine(self, data, size):
        engine = Engine(self.allocator, json.loads(ctypes.string_at(data, size)))
        return engine if engine.weights else None


class Engine(Native):
    """A plan may also list ``shape_tensors``, say which ``setter`` gave their ranges, have
    ``stripped`` bytes of weights, which may be 0 if it is refittable, and list ``broken_profiles``.
    With a ``bias``, it has large weights, whose last value is added to its answers."""

    def __init__(self, allocator, plan):
        self.allocator, self.plan, self.inputs = allocator, plan, plan["inputs"]
        self.shapes = self.inputs | {"y": self.inputs["x"]}
        size = 3 << 20 if "bias" in plan else 1024
        self.weights = call(allocator, 7, c_void_p, size, 256, 0, 77)  # allocateAsync
        if self.weights:
            self.bias = ctypes.c_float.from_address(self.weights + size - 4)
            self.bias.value = plan.get("bias", 0)

    @virtual(1, 1)
    def delete(self):
        call(self.allocator, 8, c_bool, self.weights, 77)  # deallocateAsync

    create_context = virtual(5, 5, c_void_p)(lambda self: Context(self))
    count_profiles = virtual(10, 8, c_int32)(lambda self: len(self.plan["profiles"]))
    create_inspector = virtual(18, 14, c_void_p)(lambda self: Inspector())
    get_shape = virtual(19, 15, Dims, c_char_p)(lambda self, name: self.shapes[name.decode()])
    count_tensors = virtual(30, 26, c_int32)(lambda self: len(self.shapes))
    get_name = virtual(31, 27, c_void_p, c_int32)(lambda self, i: [*self.shapes][i].encode())
    get_mode = virtual(23, 19, c_int32, c_char_p)(lambda self, name: 2 if name == b"y" else 1)
    count_auxiliary_streams = virtual(33, 29, c_int32)(lambda self: 0)
    get_format = virtual(36, 32, c_int32)(lambda self: 0)
    get_device_memory_size = virtual(52, 44, c_int64)(lambda self: 4096)
    get_engine_stat = virtual(57, 49, c_int64)(lambda self: self.plan.get("stripped", -1))
    is_refittable = virtual(8, 6, c_bool)(lambda self: "stripped" in self.plan)
    create_serialization_config = virtual(39, 35, c_void_p)(lambda self: Serialization(self.plan))
    get_aliased_input = virtual(58, 50, c_void_p)(lambda self: None)

    @virtual(22, 18, c_bool, c_char_p)
    def is_shape_tensor(self, name):
        return name.decode() in self.plan.get("shape_tensors", ())

    @virtual(20, 16, c_int32, c_char_p)
    def get_type(self, name):
        return 3 if self.is_shape_tensor(name) else 0  # int32, or float32

    @virtual(21, 17, c_int32, c_char_p)
    def get_location(self, name):
        return int(self.is_shape_tensor(name))

    @virtual(29, 25, Dims, c_char_p, c_int32, c_int32)
    def get_profile_shape(self, name, profile, bound):
        return self.plan["profiles"][profile][name.decode()][bound]

    @virtual(11, SLOTS - 1, c_void_p, c_char_p, c_int32, c_int32)  # Line 11 has dropped it.
    def get_profile_values(self, *which):
        return self._values(c_int32, "setShapeValues", *which)

    @virtual(54, 46, c_void_p, c_char_p, c_int32, c_int32)
    def get_profile_values_v2(self, *which):
        return self._values(c_int64, "setShapeValuesV2", *which)

    def _values(self, kind, setter, *which):
        values = self.get_profile_shape(*which)
        return (kind * len(values))(*values) if self.plan["setter"] == setter else None


class Serialization(Native):
    def __init__(self, plan):
        self.flags = {0} if plan["stripped"] else set()  # kEXCLUDE_WEIGHTS

    get_flag = virtual(6, 6, c_bool, c_int32)(lambda self, flag: flag in self.flags)


class Inspector(Native):
    get_engine_information = virtual(6, 6, c_void_p)(lambda self: b'{"Layers": ["sum"]}')


class Context(Native):
    def __init__(self, engine):
        self.engine, self.profile, self.allocator = engine, 0, None
        self.shapes, self.addresses = {}, {}

    get_engine = virtual(7, 7, c_void_p)(lambda self: self.engine)
    infer_shapes = virtual(28, 27, c_int32)(lambda self: -1 if self.get_shape() is None else 0)
    get_output_allocator = virtual(33, 32, c_void_p)(lambda self: self.allocator)
    set_device_memory = virtual(49, 48)(lambda self: None)

    @virtual(17, 16, c_bool, c_int32)
    def set_profile(self, profile):
        self.profile = profile
        return profile not in self.engine.plan.get("broken_profiles", ())

    @virtual(21, 20, c_bool, c_char_p, POINTER(Dims))
    def set_input_shape(self, name, shape):
        shape = shape[0].read()
        low, _, high = self.engine.plan["profiles"][self.profile][name.decode()]
        if fits := all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True)):
            self.shapes[name] = shape
        return fits

    @virtual(22, 21, Dims)
    def get_shape(self):
        shape = self.shapes[b"x"]
        return shape if all(other == shape for other in self.shapes.values()) else None

    @virtual(24, 23, c_bool, c_char_p, c_void_p)
    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    @virtual(32, 31, c_bool, c_char_p, c_void_p)
    def set_output_allocator(self, name, allocator):
        self.allocator = allocator
        return True

    @virtual(37, 36, c_bool, c_void_p)
    def enqueue(self, stream):
        shape = self.get_shape()
        enqueues.append((self.profile, shape[0]))

        def view(address):
            return np.ctypeslib.as_array(ctypes.cast(address, POINTER(ctypes.c_float)), shape)

        y = sum(view(self.addresses[name]) for name in self.shapes) + self.engine.bias.value
        # These are reallocateOutputAsync and notifyShape.
        address = call(self.allocator, 5, c_void_p, b"y", None, y.nbytes, 256, stream)
        call(self.allocator, 6, None, b"y", ctypes.byref(dims(shape)))
        view(address)[:] = y
        return True


_library = ctypes.CDLL(f"libnvinfer.so.{LINE}")
_factories = {
    name: CFUNCTYPE(c_void_p, c_void_p)(make)
    for name, make in {
        "fake_runtime": lambda logger: Runtime().address,
        "fake_builder": lambda logger: Builder().address,
        "fake_parser": lambda network: Parser(network).address,
    }.items()
}
for _name, _factory in _factories.items():
    c_void_p.in_dll(_library, _name).value = ctypes.cast(_factory, c_void_p).value
