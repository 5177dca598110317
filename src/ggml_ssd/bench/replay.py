"""What a benchmark needs of a framework beyond the op: copies, poison, and replay from a CUDA graph."""

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ggml_ssd.interop.frameworks import Array, CuPy, Framework, NumPy, Torch
from ggml_ssd.spec.benchmark import Runnable
from ggml_ssd.spec.workload import Arrays

Arguments = Mapping[str, Any]


def stream_through(framework: Framework, target: Array, source: Array) -> None:
    """A copy by the processors. A GPU's copy engine is slower."""
    if isinstance(framework, Torch):
        framework.module.neg(source, out=target)
    elif isinstance(framework, CuPy):  # its kernels move one element a thread, so make those 16 bytes
        framework.module.negative(source.view("complex128"), out=target.view("complex128"))
    else:
        target[...] = source


def copies(framework: Framework, arguments: Arguments, n_set: int) -> list[Arguments]:
    """The arguments, and then copies of them whose arrays have memory of their own."""

    def clone(source: Array) -> Array:
        target = framework.empty(tuple(source.shape), framework.layout(source).dtype)
        if isinstance(framework, CuPy):
            target.data.copy_from_device_async(source.data, source.nbytes)
        else:
            target[...] = source
        return target

    arrays = {name: value for name, value in arguments.items() if hasattr(value, "shape")}
    return [arguments, *({**arguments, **{name: clone(arrays[name]) for name in arrays}} for _ in range(n_set - 1))]


def poison(framework: Framework, array: Array) -> None:
    if isinstance(framework, CuPy):
        array.data.memset_async(0xFF, array.nbytes)
    else:
        array[...] = -1 if "int" in str(array.dtype) else float("nan")


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing an old CUDA graph would spoil a capture, and the collector may do that at any time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def record(framework: Framework, work: Callable[[], object], n_call: int) -> Runnable:
    """On a GPU, `work` is captured and not run. A replay has none of Python's overhead."""
    if isinstance(framework, NumPy) or framework.ordinal is None:
        return Runnable(work, lambda: None, n_call)
    cuda = framework.module.cuda
    if isinstance(framework, Torch):
        with _without_collection(), cuda.graph(graph := cuda.CUDAGraph()):
            work()
        return Runnable(graph.replay, cuda.synchronize, n_call, work)
    cuda.runtime.deviceSynchronize()
    # A blocking stream: it keeps its order with the copies on the default one.
    with _without_collection(), cuda.Stream() as stream:
        stream.begin_capture()
        try:
            work()
        finally:
            graph = stream.end_capture()
    return Runnable(lambda: graph.launch(stream), stream.synchronize, n_call, work)


def replayed(
    framework: Framework, call: Callable[..., Iterable[Array]], sets: Sequence[Arguments], n_call: int = 0
) -> tuple[Runnable, Arrays]:
    """Records calls that rotate through `sets`, by default once. Gives what the last one writes to poisoned memory."""
    n_call = n_call or len(sets)
    outputs: list[list[Array]] = []

    def work() -> None:
        outputs[:] = [list(call(**each)) for each in itertools.islice(itertools.cycle(sets), n_call)]

    work()  # a kernel cannot be compiled or loaded during a capture
    runnable = record(framework, work, n_call)
    for output in outputs[-1]:
        poison(framework, output)
    runnable.launch()
    runnable.synchronize()
    return runnable, [framework.download(output) for output in outputs[-1]]
