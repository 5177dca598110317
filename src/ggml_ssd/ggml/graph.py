"""A ggml graph whose inputs are NumPy arrays. NumPy's shapes are ggml's in reverse."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.errors import UserError
from ggml_ssd.ggml.binding import InitParams
from ggml_ssd.ggml.runtime import Backend

Tensor = int  # a ggml_tensor *

_TYPES = {"float32": 0, "int32": 26}  # GGUF files store these numbers, so they do not drift
_MAX_TENSORS = 2048


class Graph:
    """Add inputs and ops, then `allocate`, then `launch`. Every backend of the same device can run it."""

    def __init__(self, backend: Backend) -> None:
        self._api, self._backend = backend.api, backend
        size = _MAX_TENSORS * self._api.ggml_tensor_overhead() + self._api.ggml_graph_overhead()
        self._context = self._api.ggml_init(InitParams(size, None, True))
        self._graph = self._api.ggml_new_graph(self._context)
        self._buffer: int | None = None
        self._inputs: list[tuple[Tensor, NDArray[Any]]] = []

    def __enter__(self) -> "Graph":
        return self

    def __exit__(self, *_: object) -> None:
        self._api.ggml_backend_buffer_free(self._buffer)
        self._api.ggml_free(self._context)

    def input(self, values: NDArray[Any]) -> Tensor:
        sizes = (ctypes.c_int64 * values.ndim)(*reversed(values.shape))
        tensor: Tensor = self._api.ggml_new_tensor(self._context, _TYPES[values.dtype.name], values.ndim, sizes)
        self._inputs.append((tensor, values))
        return tensor

    def view(self, base: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Tensor:
        """Four axes of `base`. The strides of the outer three, and the offset, count bytes."""
        tensor: Tensor = self._api.ggml_view_4d(self._context, base, *reversed(shape), *reversed(strides), offset)
        return tensor

    def op(self, name: str, *arguments: Tensor | float) -> Tensor:
        """Adds the node that ggml_`name` makes."""
        node: Tensor = getattr(self._api, f"ggml_{name}")(self._context, *arguments)
        if not self._api.ggml_backend_supports_op(self._backend.handle, node):
            op_name = self._api.ggml_op_desc(node).decode()
            raise UserError(f"the host cannot run this {op_name} on {self._backend.description}")
        self._api.ggml_build_forward_expand(self._graph, node)
        return node

    def size(self, tensor: Tensor) -> int:
        return int(self._api.ggml_nelements(tensor))

    def allocate(self) -> None:
        """Gives each tensor memory of its own, and fills the inputs."""
        self._buffer = self._api.ggml_backend_alloc_ctx_tensors(self._context, self._backend.handle)
        if not self._buffer:
            raise UserError(f"{self._backend.description} has too little memory for the graph")
        uploaded: dict[int, Tensor] = {}
        for tensor, values in self._inputs:
            if id(values) in uploaded:  # a copy on the device is much quicker
                self._api.ggml_backend_tensor_copy(uploaded[id(values)], tensor)
            else:
                dense = np.ascontiguousarray(values)
                self._api.ggml_backend_tensor_set(tensor, dense.ctypes.data, 0, dense.nbytes)
                uploaded[id(values)] = tensor

    def poison(self, tensor: Tensor) -> None:
        """Fills an F32 tensor with NaN."""
        self._api.ggml_backend_tensor_memset(tensor, 0xFF, 0, 4 * self.size(tensor))

    def launch(self, backend: Backend) -> None:
        """Queues the graph. `backend.synchronize` waits for it."""
        if status := self._api.ggml_backend_graph_compute_async(backend.handle, self._graph):
            raise UserError(f"the host failed to compute the graph, with status {status}")

    def compute(self, backend: Backend) -> None:
        self.launch(backend)
        backend.synchronize()

    def read(self, tensor: Tensor) -> NDArray[np.float32]:
        values = np.empty(self.size(tensor), np.float32)
        self._api.ggml_backend_tensor_get(tensor, values.ctypes.data, 0, values.nbytes)
        return values
