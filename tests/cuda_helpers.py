"""A small array framework on the bare driver, so that it runs on the stand-in and on hardware."""

import contextlib
import ctypes
import functools
import importlib

import numpy as np
from helpers import KIB, LIMIT, pattern, same

WAIT_AT_LEAST, NON_BLOCKING, PORTABLE_AND_MAPPED = 0, 1, 3


def cu(name, *arguments):
    driver = importlib.import_module("cuda.bindings.driver")
    status, *results = getattr(driver, f"cu{name}")(*arguments)
    assert status == 0, f"cu{name}: {status!r}"
    return results[0] if results else None


@functools.cache
def _context(index):
    cu("Init", 0)
    return cu("DevicePrimaryCtxRetain", index)


@contextlib.contextmanager
def current(gpu):
    cu("CtxPushCurrent", _context(int(gpu.id.split(":")[1])))
    try:
        yield
    finally:
        cu("CtxPopCurrent")


def let_others_run(fabric, gpu):
    """Work that would overtake whatever is not really held back. It also shows that it can."""
    for _ in range(3):
        there = fabric.buffers.create(pattern(64 * KIB), gpu)
        back = fabric.buffers.create(fabric.buffers.create(there, gpu), "cpu:0", pinned=True)
        assert same(back.wait(LIMIT), pattern(64 * KIB))


class Toolbox:
    """Makes streams and memory on one GPU, and frees them when it is closed."""

    def __init__(self, gpu):
        self.gpu, self._undo, self._streams = gpu, contextlib.ExitStack(), []

    def call(self, name, *arguments):
        with current(self.gpu):
            return cu(name, *arguments)

    def close(self):
        for stream in self._streams:
            stream.release()
        self.call("CtxSynchronize")
        self._undo.close()

    def stream(self, handle=None):
        if handle is None:
            handle = int(self.call("StreamCreate", NON_BLOCKING))
            self._undo.callback(self.call, "StreamDestroy", handle)
        self._streams.append(Stream(self, handle))
        return self._streams[-1]

    def pinned(self, contents):
        address = self.call("MemHostAlloc", contents.nbytes, PORTABLE_AND_MAPPED)
        self._undo.callback(self.call, "MemFreeHost", address)
        raw = np.ctypeslib.as_array((ctypes.c_uint8 * contents.nbytes).from_address(address))
        raw[:] = contents.view(np.uint8)
        return raw.view(contents.dtype)

    def array(self, contents, stream):
        """Bytes on the GPU, whose current stream is `stream`."""
        address = int(self.call("MemAlloc", contents.nbytes))
        self._undo.callback(self.call, "MemFree", address)
        self.call("MemcpyHtoD", address, contents.ctypes.data, contents.nbytes)
        self.call("StreamSynchronize", 0)
        return Array(address, contents.nbytes, stream)

    def event_behind(self, stream):
        event = self.call("EventCreate", 0)
        self._undo.callback(self.call, "EventDestroy", event)
        self.call("EventRecord", event, stream.ptr)
        return event


class Stream:
    def __init__(self, tools, handle):
        self.tools, self.ptr = tools, handle
        self._releases, self._holds = tools.pinned(np.zeros(1, np.uint32)), 0

    def hold(self):
        """Stands for a kernel that runs until `release`."""
        self._holds += 1
        flag = self.tools.call("MemHostGetDevicePointer", self._releases.ctypes.data, 0)
        self.tools.call("StreamWaitValue32", self.ptr, flag, self._holds, WAIT_AT_LEAST)

    def release(self):
        self._releases[0] = self._holds

    def finish(self):
        self.release()
        self.tools.call("StreamSynchronize", self.ptr)

    @contextlib.contextmanager
    def capturing(self):
        """Captures a graph, in the strictest mode. It fails if the block spoils the capture."""
        driver = importlib.import_module("cuda.bindings.driver")
        self.tools.call("StreamBeginCapture", self.ptr, driver.CUstreamCaptureMode(0))
        try:
            yield
        finally:
            self.tools.call("StreamEndCapture", self.ptr)

    def is_idle(self):
        driver = importlib.import_module("cuda.bindings.driver")
        with current(self.tools.gpu):
            return driver.cuStreamQuery(self.ptr)[0] == 0

    def fill(self, address, value, size):
        self.tools.call("MemsetD8Async", address, value, size, self.ptr)

    def copy(self, target, source, size):
        self.tools.call("MemcpyAsync", target, source, size, self.ptr)


class Array:
    """Names its stream, as CuPy does."""

    def __init__(self, address, size, stream):
        self.address, self.size, self.stream = address, size, stream

    @property
    def __cuda_array_interface__(self):
        return {
            "version": 3,
            "data": (self.address, False),
            "shape": (self.size,),
            "typestr": "|u1",
            "stream": self.stream and self.stream.ptr,
        }

    def fill(self, value):
        self.stream.fill(self.address, value, self.size)


class DLPackArray:
    """Keeps its stream to itself, and holds up the consumer's, as JAX does."""

    def __init__(self, array):
        import peerlane as pl

        self._stream, self.fill = array.stream, array.fill
        self._unordered = pl.wrap(Array(array.address, array.size, None))
        self.__dlpack_device__ = self._unordered.__dlpack_device__

    def __dlpack__(self, *, stream, max_version=None):
        tools = self._stream.tools
        tools.call("StreamWaitEvent", stream, tools.event_behind(self._stream), 0)
        return self._unordered.__dlpack__(stream=-1, max_version=max_version)


class Consumed:
    """What a consumer of DLPack sees. Dropping it ends the export."""

    def __init__(self, buffer, stream=None):
        self._capsule = buffer.__dlpack__(stream=stream and stream.ptr)
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(self._capsule, b"dltensor")
        self.address = ctypes.c_uint64.from_address(tensor).value
        self.device = tuple((ctypes.c_int32 * 2).from_address(tensor + 8))
