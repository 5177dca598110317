"""Checks the arrays of one call. Whatever a kernel could not read or write safely is refused here, by name."""

import contextlib
import itertools
from collections.abc import Iterator

from ggml_ssd.interop.capi import ArgumentError
from ggml_ssd.interop.frameworks import Array, Layout, device_name, framework_of, ordinal_of
from ggml_ssd.interop.meaning import check_plain, mark_written
from ggml_ssd.interop.read_only import is_read_only

Axes = dict[str, int | None]  # each axis by name, outermost first, with its size if that is already known


@contextlib.contextmanager
def _blame(name: str) -> Iterator[None]:
    """Puts the argument's name before a complaint, whether that is ours or its framework's."""
    try:
        yield
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise ArgumentError(f"{name}: {error}") from None


def _check_shape(layout: Layout, axes: Axes) -> None:
    if len(layout.shape) != len(axes) or any(
        wanted not in (None, size) for wanted, size in zip(axes.values(), layout.shape, strict=True)
    ):
        expected = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axes.items())
        raise ValueError(f"expected shape [{expected}], got {list(layout.shape)}")


def _check_strides(layout: Layout, axes: Axes, n_strided: int) -> None:
    """The first `n_strided` axes may have any stride that is not negative. The rest are dense."""
    if 0 in layout.shape:
        return
    dense = layout.itemsize
    for size, stride in zip(layout.shape[n_strided:][::-1], layout.strides[n_strided:][::-1], strict=True):
        if size > 1 and stride != dense:
            inner = ", ".join(list(axes)[n_strided:])
            raise ValueError(f"must be contiguous over [{inner}], but its strides are {list(layout.strides)} bytes")
        dense *= size
    steps = [stride for size, stride in zip(layout.shape, layout.strides, strict=True) if size > 1]
    if any(step < 0 for step in steps):
        raise ValueError("has a negative stride; pass a copy")
    if any(offset % layout.itemsize for offset in (layout.pointer, *steps)):
        raise ValueError(f"is not aligned to its {layout.itemsize}-byte elements")


def _check_writable(array: Array, layout: Layout) -> None:
    if not layout.writable or (array is not layout.array and is_read_only(array)):
        raise ValueError("is read-only")
    if 0 in layout.shape:
        return
    covered = layout.itemsize
    for stride, size in sorted(zip(layout.strides, layout.shape, strict=True)):
        if size > 1 and stride < covered:
            raise ValueError("has rows that share memory")
        covered += (size - 1) * stride


def _span(layout: Layout) -> range:
    """The addresses from an array's first byte to its last."""
    if 0 in layout.shape:
        return range(0)
    last = sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
    return range(layout.pointer, layout.pointer + last + layout.itemsize)


class Arguments:
    """The arrays of one call, by name. The leading one decides the framework and the device."""

    def __init__(self, leading: Array, name: str = "x", op: str = "the scan") -> None:
        """`name` is the leading argument's, and `op` is what messages call the op."""
        with _blame(name):
            self.framework = framework_of(leading)
        self._leading, self._op = name, op
        self._layouts: dict[str, Layout] = {}
        self._outputs: list[str] = []

    def cuda_ordinal(self) -> int:
        """The device, for an op that has no CPU path."""
        if self.framework.ordinal is None:
            raise ArgumentError(f"{self._leading}: is on cpu, but {self._op} runs only on CUDA devices")
        return self.framework.ordinal

    def read(self, name: str, array: Array, axes: Axes, dtypes: tuple[str, ...], n_strided: int = 0) -> Layout:
        with _blame(name):
            if (device := device_name(ordinal_of(array))) != self.framework.device:
                raise ValueError(f"is on {device}, but {self._leading} is on {self.framework.device}")
            check_plain(array, self._op)
            layout = self.framework.layout(array)
            if layout.dtype not in dtypes:
                raise TypeError(f"expected {' or '.join(dtypes)}, got {layout.dtype}")
            _check_shape(layout, axes)
            _check_strides(layout, axes, n_strided)
        self._layouts[name] = layout
        return layout

    def write(self, name: str, array: Array | None, axes: Axes, dtypes: tuple[str, ...], n_strided: int = 0) -> Layout:
        """Checks the caller's output, or if there is none, makes one of the first of `dtypes`."""
        if array is None:
            return self.framework.layout(self.framework.empty(tuple(size or 0 for size in axes.values()), dtypes[0]))
        layout = self.read(name, array, axes, dtypes, n_strided)
        with _blame(name):
            _check_writable(array, layout)
            mark_written(array)
        self._outputs.append(name)
        return layout

    def scratch(self, array: Array | None, n_byte: int) -> Layout:
        """Checks the caller's scratch against a plan's size, or if there is none, makes it."""
        space = self.write("scratch", array, {"n_byte": n_byte if array is None else None}, ("uint8",))
        if space.shape[0] < n_byte:
            raise ArgumentError(f"scratch: the plan needs {n_byte} bytes, got {space.shape[0]}")
        return space

    def given(self, *names: str) -> dict[str, Layout]:
        """Those of these arrays that have been read."""
        return {name: self._layouts[name] for name in names if name in self._layouts}

    def check_overlaps(self) -> None:
        for output, other in itertools.product(self._outputs, self._layouts):
            first, second = _span(self._layouts[output]), _span(self._layouts[other])
            if output != other and max(first.start, second.start) < min(first.stop, second.stop):
                raise ArgumentError(f"{output}: overlaps {other} in memory; {self._op} does not work in place")


def element_strides(layout: Layout) -> list[int]:
    # The stride of an axis of length 1 is never used, and frameworks leave anything in it.
    return [stride // layout.itemsize * (size > 1) for size, stride in zip(layout.shape, layout.strides, strict=True)]


def check_aligned(name: str, layout: Layout, n_byte: int) -> None:
    """Every run along the last axis must start at a multiple of `n_byte`."""
    starts = (layout.pointer, *(stride * layout.itemsize for stride in element_strides(layout)[:-1]))
    if 0 not in layout.shape and any(start % n_byte for start in starts):
        raise ArgumentError(f"{name}: its address and strides must be multiples of {n_byte} bytes; pass a copy")
