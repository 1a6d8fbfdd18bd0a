"""Shaped like the 10.16 binding, for watching a program with no GPU. It has no allocator of its
own, so the program must set one."""

import ctypes

__version__ = "10.16.1"

_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ILogger:
    pass


class IGpuAllocator:
    def allocate_async(self, size, alignment, flags, stream):
        address = self.allocate_async(size, alignment, stream, flags)
        return _capsule(address, None, None) if address else None

    def deallocate_async(self, memory, stream):
        return self.deallocate_async(_address(memory, None), stream)


class IGpuAsyncAllocator(IGpuAllocator):
    pass


class _Holder:
    def __init__(self, allocator, size):
        self.allocator = allocator
        self.address = allocator.allocate_async(size, 512, 0, 0)

    def __del__(self):
        self.allocator.deallocate_async(self.address, 0)


class IExecutionContext(_Holder):
    def execute_async_v3(self, stream_handle):
        return True


class ICudaEngine(_Holder):
    def create_execution_context(self):
        return IExecutionContext(self.allocator, 2000)


class Runtime:
    gpu_allocator = property(None, lambda self, allocator: setattr(self, "_allocator", allocator))

    def deserialize_cuda_engine(self, plan):
        return ICudaEngine(self._allocator, len(plan))
