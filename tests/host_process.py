"""A process can load one host only, and reads the backend's settings once. So tests build their graphs in children."""

import contextlib
import functools
import multiprocessing
import os
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

import pytest
from emulated import emulated_library_path

from ggml_ssd.ggml import Ggml
from ggml_ssd.ops.mamba2.bounds import bound


@dataclass(frozen=True)
class Variant:
    scan: str  # "cpu", or a value of GGML_SSD_SCAN for the GPU
    precision: str = "fast"

    @property
    def path(self):
        """What the counters call it."""
        return self.scan if self.scan in ("cpu", "gemm") else "fused"

    @property
    def on_gpu(self):
        return self.scan != "cpu"

    @property
    def bound(self):
        return bound(self.path, self.precision)

    @property
    def settings(self):
        place = {"GGML_SSD_SCAN": self.scan} if self.on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
        return place | {"GGML_SSD_PRECISION": self.precision}

    def param(self):
        if self.on_gpu:
            return pytest.param(self, id=f"{self.scan}-{self.precision}", marks=pytest.mark.gpu)
        return pytest.param(self, id="cpu")


CPU = Variant("cpu")


@dataclass(frozen=True)
class KernelVariant:
    """For the rules that run only on a GPU: a real one, or the host's CPU device under the emulated library."""

    on_gpu: bool

    @property
    def settings(self):
        place = {} if self.on_gpu else {"CUDA_VISIBLE_DEVICES": "", "GGML_SSD_LIBRARY": str(emulated_library_path())}
        return place | {"GGML_SSD_SCAN": "off", "GGML_SSD_PROJECTION": "off"}  # the first is not emulated

    def param(self):
        return pytest.param(self, id="gpu", marks=pytest.mark.gpu) if self.on_gpu else pytest.param(self, id="emulated")


EMULATED, GPU = KernelVariant(on_gpu=False), KernelVariant(on_gpu=True)


class Device:
    """A device of the child's host."""

    def __init__(self, host, name):
        self._ggml, self._name = Ggml(host), name
        self.stock = self._ggml.stock(name, 2)

    def ours(self, n_thread=2):
        """A new instance, to be used in a `with`."""
        return contextlib.closing(self._ggml.ours(self._name, n_thread))


_device = functools.cache(Device)


@contextlib.contextmanager
def captured_stderr():
    lines, saved = [], os.dup(2)
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            file.seek(0)
            lines += file.read().splitlines()


def _end_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)


def _start(settings):
    os.environ.update(settings)
    threading.Thread(target=_end_with_parent, daemon=True).start()  # an orphan would keep its part of the GPU


def _call(case, host, name, arguments, keywords):
    return case(_device(host, name), *arguments, **keywords)


@functools.cache
def _pool(host, settings):
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, initializer=_start, initargs=(dict(settings),))


def end_children():
    """Later calls get new ones."""
    _pool.cache_clear()


class Child:
    """Calls a function with a `Device`, in the one process that holds this host with these settings."""

    def __init__(self, host, variant, **settings):
        self.host, self.variant = host, variant
        self._settings = tuple((variant.settings | settings).items())

    def __call__(self, case, *arguments, **keywords):
        name = "CUDA0" if self.variant.on_gpu else "CPU"
        pool = _pool(self.host, self._settings)
        try:
            return pool.submit(_call, case, self.host, name, arguments, keywords).result(timeout=300)
        except BrokenProcessPool:
            end_children()
            raise
