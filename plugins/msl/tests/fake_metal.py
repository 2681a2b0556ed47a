"""Stands in for PyObjC's `Metal`, `Foundation` and `objc`, with the simulator for a GPU.

It holds the launcher to what Apple documents of each call: whole pages, offsets within a buffer, the order of
encoding, and who owns what. It shows nothing of how the real framework behaves.
"""

import contextlib
import functools
import mmap
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from tilewheel_msl.simulator import Library


class Settings:
    """An Objective-C object with these properties."""

    def __init__(self, *names):
        self.values = {}
        for name in names:
            setattr(self, f"set{name}_", lambda value, name=name: self.values.update({name: value}))

    def init(self):
        return self


def settings_class(*names):
    return SimpleNamespace(alloc=lambda: Settings(*names))


class Owned(SimpleNamespace):
    """The result of a `new...` method. Its proxy accounts for one reference, and `extra` counts the others."""

    extra = 0

    def release(self):
        assert self.extra > 0, "released once too often"
        self.extra -= 1


def owning(device, function):
    """A `new...` method as PyObjC bridges it: only from release 13 does it know that the result is retained."""

    @functools.wraps(function)
    def method(*args):
        result = function(*args)
        if (made := result[0] if isinstance(result, tuple) else result) is not None:
            made.extra = int(device.pyobjc < 13)
            device.made.append(made)
        return result

    method.__metadata__ = lambda: {"retval": {"already_retained": device.pyobjc >= 13}}
    return method


class Buffer(Owned):
    def __init__(self, memory):
        self.memory = np.frombuffer(memory, np.uint8)

    def contents(self):
        return SimpleNamespace(as_buffer=lambda length: memoryview(self.memory)[:length])


class Commands:
    """A command buffer and its encoder."""

    def __init__(self, device):
        self.device, self.bound, self.stage = device, {}, "encoding"
        self.dispatches = []
        device.command_buffers.append(self)

    def computeCommandEncoder(self):
        return self

    def setComputePipelineState_(self, pipeline):
        self.pipeline = pipeline

    def setBuffer_offset_atIndex_(self, buffer, offset, index):
        assert 0 <= offset < buffer.memory.size
        # It starts at the offset, and spans the whole buffer.
        shape, first = (offset + 1, buffer.memory.size - offset), buffer.memory[offset:]
        self.bound[index] = np.lib.stride_tricks.as_strided(first, shape, (-1, 1))

    def setBytes_length_atIndex_(self, data, length, index):
        assert len(data) == length <= 4096
        self.bound[index] = np.frombuffer(data, np.uint8).copy()

    def dispatchThreadgroups_threadsPerThreadgroup_(self, *sizes):
        assert self.stage == "encoding"
        self.dispatches.append((self.pipeline.function, [self.bound[index] for index in range(len(self.bound))], sizes))

    def advance(self, before, after):
        assert self.stage == before
        self.stage = after

    def endEncoding(self):
        self.advance("encoding", "encoded")

    def commit(self):
        self.advance("encoded", "committed")

    def waitUntilCompleted(self):
        self.advance("committed", "completed")
        for function, buffers, sizes in self.dispatches:
            Library(function.source).dispatch(function.name, buffers, *sizes)

    def status(self):
        return 5 if self.device.failure else 4

    def error(self):
        return SimpleNamespace(localizedDescription=lambda: self.device.failure)


class Device:
    def __init__(self):
        self.takes_pages, self.failure = True, None
        self.copies, self.options, self.handlers, self.precompiled = 0, None, [], 0
        self.pyobjc, self.families, self.simd_width, self.refused = 13, {1006, 1007, 5001}, 32, None
        self.made, self.command_buffers, self.foreign = [], [], {}
        for name in (name for name in dir(self) if name.startswith("new")):
            setattr(self, name, owning(self, getattr(self, name)))

    def lend(self, memory):
        """The handle of a buffer that another library made. Handles lie close together, as objects do."""
        self.foreign[handle := 4096 + 64 * len(self.foreign)] = Buffer(memory)
        return handle

    def name(self):
        return "Some GPU"

    def supportsFamily_(self, family):
        return family in self.families

    def respondsToSelector_(self, selector):
        return hasattr(self, selector.replace(":", "_"))

    def newCommandQueue(self):
        return Owned(commandBuffer=lambda: Commands(self))

    def newCommandQueueWithDescriptor_(self, descriptor):
        assert descriptor.values["LogState"]
        return Device.newCommandQueue(self)

    def newLogStateWithDescriptor_error_(self, descriptor, error):
        return Owned(addLogHandler_=self.handlers.append), None

    def library(self, source):
        return Owned(newFunctionWithName_=owning(self, lambda name: Owned(source=source, name=name))), None

    def newLibraryWithSource_options_error_(self, source, options, error):
        self.options = options.values
        return self.library(source)

    def newLibraryWithURL_error_(self, url, error):
        """The tests' compiler puts a line before the source."""
        self.precompiled += 1
        mark, _, source = url.read_text().partition("\n")
        return self.library(source) if mark == "MTLB" else (None, "not a library")

    def newComputePipelineStateWithFunction_error_(self, function, error):
        if self.refused and self.refused in function.source:
            return None, SimpleNamespace(localizedDescription=lambda: "undefined symbol")
        limits = {"maxTotalThreadsPerThreadgroup": lambda: 1024, "threadExecutionWidth": lambda: self.simd_width}
        return Owned(function=function, **limits), None

    def newBufferWithBytesNoCopy_length_options_deallocator_(self, memory, length, options, deallocator):
        buffer = Buffer(memory)
        assert buffer.memory.size == length and buffer.memory.ctypes.data % mmap.PAGESIZE == length % mmap.PAGESIZE == 0
        return buffer if self.takes_pages else None

    def newBufferWithLength_options_(self, length, options):
        assert length > 0
        self.copies += 1
        return Buffer(mmap.mmap(-1, length))


def modules(device):
    metal = SimpleNamespace(
        MTLCreateSystemDefaultDevice=lambda: device,
        MTLSize=lambda width, height, depth: (width, height, depth),
        MTLCompileOptions=settings_class("LanguageVersion", "MathMode", "MathFloatingPointFunctions", "EnableLogging"),
        MTLLogStateDescriptor=settings_class("Level", "BufferSize"),
        MTLCommandQueueDescriptor=settings_class("LogState"),
        MTLGPUFamilyApple6=1006,
        MTLGPUFamilyApple7=1007,
        MTLGPUFamilyMetal3=5001,
        MTLLanguageVersion3_2=196610,
        MTLMathModeSafe=0,
        MTLMathFloatingPointFunctionsPrecise=1,
        MTLResourceStorageModeShared=0,
        MTLCommandBufferStatusCompleted=4,
        MTLLogLevelDebug=1,
    )
    return {
        "Metal": metal,
        "Foundation": SimpleNamespace(NSURL=SimpleNamespace(fileURLWithPath_=Path)),
        "objc": SimpleNamespace(
            autorelease_pool=contextlib.nullcontext, objc_object=lambda c_void_p: device.foreign[c_void_p.value]
        ),
    }
