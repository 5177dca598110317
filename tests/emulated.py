"""One test body on two kinds of CUDA device: a real GPU, or the emulated library on NumPy's memory."""

import contextlib
import functools
import importlib.util
import math
import mmap

import numpy as np
import pytest

from ggml_ssd import library_path
from ggml_ssd.interop import capi, frameworks
from ggml_ssd.ops import Device

POISON = 0xFF  # NaN in every float type, and -1 in int32
_GUARD_BYTES = 1 << 16
_CUDA_ALIGNMENT = 256
_DLPACK_CUDA = 2


def emulated_library_path():
    path = library_path().with_name("libggml-ssd-emulated.so")
    if not path.is_file():
        pytest.fail(f"{path} is missing: build with -DGGML_SSD_TESTS=ON, as scripts/test does", pytrace=False)
    return path


@functools.cache
def _array_type(ordinal):
    class EmulatedArray(np.ndarray):
        def __dlpack_device__(self):
            return _DLPACK_CUDA, ordinal

    return EmulatedArray


class EmulatedFramework(frameworks.NumPy):
    def empty(self, shape, dtype):
        dtype = frameworks.numpy_dtype(dtype)
        memory = np.full(math.prod(shape) * dtype.itemsize + _CUDA_ALIGNMENT, POISON, np.uint8)
        return _array_type(self.ordinal)(shape, dtype, memory, -memory.ctypes.data % _CUDA_ALIGNMENT)

    def upload(self, array):
        copy = self.empty(array.shape, array.dtype.name)
        copy[...] = array
        return copy

    def download(self, array):
        return np.array(array)


class Placed:
    """`array` lies on the device, amid NaN. Its strides and offset count elements."""

    def __init__(self, target, values, strides=None, offset=0):
        if strides is None:
            strides = [math.prod(values.shape[axis + 1 :]) for axis in range(values.ndim)]
        span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(values.shape, strides, strict=True))
        self._target, start = target, _GUARD_BYTES + offset * values.itemsize
        self._view = (values.shape, values.dtype, start, tuple(stride * values.itemsize for stride in strides))
        self._image = np.full(start + span * values.itemsize + _GUARD_BYTES, POISON, np.uint8)
        self._within(self._image)[...] = values
        self._buffer = target.upload(self._image)
        self.array = target.view(self._buffer, *self._view)

    def _within(self, image):
        shape, dtype, start, strides = self._view
        return np.ndarray(shape, dtype, image, start, strides)

    def store(self, values):
        """Gives the same memory new values."""
        self._within(self._image)[...] = values
        self._target.overwrite(self._buffer, self._image)

    def read(self):
        """The values, once it is shown that no byte around or between them has changed."""
        image = self._target.download(self._buffer)
        values = self._within(image).copy()
        bits = f"u{values.itemsize}"
        self._within(image).view(bits)[...] = self._within(self._image).view(bits)
        stray = np.flatnonzero(image != self._image) - self._view[2]
        assert not stray.size, f"{stray.size} stray bytes at {stray[0]}..{stray[-1]} of an array {self._view}"
        return values

    def assert_unchanged(self):
        assert np.array_equal(self._target.download(self._buffer), self._image), f"an input {self._view} was written"


class Target:
    """A CUDA device. `upload` and `download` are its framework's."""

    emulated = False

    def __init__(self, framework):
        self.framework, self.upload, self.download = framework, framework.upload, framework.download
        self.device = Device.cuda(framework.ordinal)

    def size(self, emulated, gpu):
        """The one of two values that suits this target."""
        return emulated if self.emulated else gpu

    def unwritten(self, n_byte):
        return self.framework.empty((n_byte,), "uint8")

    def place(self, values, strides=None, offset=0):
        return Placed(self, values, strides, offset)

    def poisoned(self, shape, dtype, strides=None, offset=0):
        """An output, or scratch, that starts as NaN. `dtype` is a name."""
        dtype = frameworks.numpy_dtype(dtype)
        values = np.full(math.prod(shape) * dtype.itemsize, POISON, np.uint8).view(dtype).reshape(shape)
        return Placed(self, values, strides, offset)


class EmulatedTarget(Target):
    emulated = True

    def unwritten(self, n_byte):
        """Only the pages that are used take memory."""
        return _array_type(self.framework.ordinal)(n_byte, np.uint8, mmap.mmap(-1, n_byte))

    def view(self, buffer, shape, dtype, start, strides):
        return type(buffer)(shape, dtype, buffer, start, strides)

    def overwrite(self, buffer, image):
        buffer[:] = image

    def synchronize(self):
        """Every emulated call has finished when it returns."""


class TorchTarget(Target):
    def view(self, buffer, shape, dtype, start, strides):
        typed = buffer.view(getattr(self.framework.module, dtype.name))
        return typed.as_strided(shape, [stride // dtype.itemsize for stride in strides], start // dtype.itemsize)

    def overwrite(self, buffer, image):
        buffer.copy_(self.framework.module.from_numpy(image))

    def synchronize(self):
        self.framework.module.cuda.synchronize()

    def capture(self, work):
        """Captures `work` in a CUDA graph, without running it. Returns its result, and a function that replays it."""
        cuda = self.framework.module.cuda
        with cuda.graph(graph := cuda.CUDAGraph()):
            result = work()

        def replay():
            graph.replay()
            self.synchronize()

        return result, replay


class CuPyTarget(Target):
    def view(self, buffer, shape, dtype, start, strides):
        return self.framework.module.ndarray(shape, dtype, memptr=buffer.data + start, strides=strides)

    def overwrite(self, buffer, image):
        buffer.set(image)

    def synchronize(self):
        self.framework.module.cuda.runtime.deviceSynchronize()

    def capture(self, work):
        self.synchronize()
        with self.framework.module.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                result = work()
            finally:
                graph = stream.end_capture()

        def replay():
            self.synchronize()
            graph.launch(stream)
            self.synchronize()

        return result, replay


_load_library = capi.library.__wrapped__


@functools.cache
def _emulated_library():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GGML_SSD_LIBRARY", str(emulated_library_path()))
        return _load_library()


@contextlib.contextmanager
def emulated_gpu(ordinal=0):
    """Inside it the ops call the emulated library. Device 0 is like Hopper, and device 1 like a consumer card."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(capi, "library", _emulated_library)
        patch.setattr(frameworks, "cuda_framework", lambda ordinal=0: EmulatedFramework(ordinal))
        Device.cuda.cache_clear()
        try:
            yield EmulatedTarget(EmulatedFramework(ordinal))
        finally:
            Device.cuda.cache_clear()


_context_lost_in = []


@contextlib.contextmanager
def real_gpu(test_name):
    """With PyTorch if that has CUDA, as it holds every type, and otherwise with CuPy."""
    if _context_lost_in:  # a kernel's fault is sticky: every later CUDA call of the process repeats it
        pytest.skip(f"the CUDA context was lost in {_context_lost_in[0]}")
    if importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available():
        target = TorchTarget(frameworks.Torch(0))
    else:
        target = CuPyTarget(frameworks.CuPy(0))
    yield target
    try:
        target.synchronize()
    except RuntimeError:
        _context_lost_in.append(test_name)
        raise
