"""A ggml graph whose inputs are NumPy arrays. NumPy's shapes are ggml's in reverse."""

import ctypes
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ggml_ssd.errors import UserError
from ggml_ssd.ggml.binding import InitParams
from ggml_ssd.ggml.runtime import Backend
from ggml_ssd.interop.capi import UnsupportedError

Tensor = int  # a ggml_tensor *

# GGUF files store these, so they do not drift.
TYPES = {"float32": 0, "float16": 1, "int32": 26, "int64": 27, "bfloat16": 30}
POOL_MAX = 0  # ggml_op_pool
PRECISION_F32, PRECISION_BF16 = 10, 15  # ggml_prec
_MAX_TENSORS = 8192


class Graph(AbstractContextManager["Graph"]):
    """Add inputs, ops and outputs, then `allocate`, then `launch`. Every backend of the same device can run it.

    As in llama.cpp, each input has memory of its own, and the host's allocator lets the nodes share the rest.
    """

    def __init__(self, backend: Backend) -> None:
        self.api, self._backend = backend.api, backend
        size = _MAX_TENSORS * self.api.ggml_tensor_overhead() + self.api.ggml_graph_overhead_custom(_MAX_TENSORS, False)
        self._input_context, self._context = (self.api.ggml_init(InitParams(size, None, True)) for _ in range(2))
        self._graph = self.api.ggml_new_graph_custom(self._context, _MAX_TENSORS, False)
        self._allocator = self.api.ggml_gallocr_new(self.api.ggml_backend_get_default_buffer_type(backend.handle))
        self._buffer: int | None = None
        self._inputs: list[tuple[Tensor, NDArray[Any]]] = []

    @property
    def is_half_empty(self) -> bool:
        """The host aborts if a graph gets too many nodes."""
        return bool(self.api.ggml_graph_n_nodes(self._graph) < _MAX_TENSORS // 2)

    def __exit__(self, *_: object) -> None:
        self.api.ggml_gallocr_free(self._allocator)
        self.api.ggml_backend_buffer_free(self._buffer)
        self.api.ggml_free(self._context)
        self.api.ggml_free(self._input_context)

    def input(self, values: NDArray[Any]) -> Tensor:
        return self.encoded_input(values, TYPES[values.dtype.name], values.shape)

    def encoded_input(self, data: NDArray[Any], ggml_type: int, shape: tuple[int, ...]) -> Tensor:
        """An input of any type, whose bytes are those of `data`."""
        sizes = (ctypes.c_int64 * len(shape))(*reversed(shape))
        tensor: Tensor = self.api.ggml_new_tensor(self._input_context, ggml_type, len(shape), sizes)
        self._inputs.append((tensor, data))
        return tensor

    def view(self, base: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> Tensor:
        """Two to four axes of `base`. The last is dense. The others' strides, and the offset, count elements."""
        while len(shape) < 4:
            shape, strides = (1, *shape), (shape[0] * strides[0], *strides)
        in_bytes = (self.api.ggml_element_size(base) * count for count in (*reversed(strides), offset))
        tensor: Tensor = self.api.ggml_view_4d(self._context, base, *reversed(shape), *in_bytes)
        return tensor

    def reshape(self, base: Tensor, *shape: int) -> Tensor:
        return self.op("reshape_4d", base, *(*reversed(shape), 1, 1, 1)[:4])

    def _function(self, name: str) -> Any:
        if not (function := getattr(self.api, f"ggml_{name}", None)):
            raise UnsupportedError(f"this llama.cpp has no ggml_{name}")
        return function

    def op(self, name: str, *arguments: Tensor | float | None) -> Tensor:
        """The node that ggml_`name` makes. It joins the graph when it, or a node that reads it, is expanded."""
        node: Tensor = self._function(name)(self._context, *arguments)
        if not self.api.ggml_backend_supports_op(self._backend.handle, node):
            op_name = self.api.ggml_op_desc(node).decode()
            raise UserError(f"the host cannot run this {op_name} on {self._backend.description}")
        return node

    def amend(self, name: str, node: Tensor, argument: Tensor | int) -> Tensor:
        """Calls a ggml_`name` that changes `node`, such as prec_set_acc."""
        self._function(name)(node, argument)
        return node

    def expand(self, node: Tensor) -> None:
        """Appends what `node` needs and the graph lacks, and then `node`."""
        self.api.ggml_build_forward_expand(self._graph, node)

    def output(self, node: Tensor) -> Tensor:
        """Expands `node`, and keeps its memory from other nodes, so that it can be read after a run."""
        self.api.ggml_set_output(node)
        self.expand(node)
        return node

    def size(self, tensor: Tensor) -> int:
        return int(self.api.ggml_nelements(tensor))

    def allocate(self) -> None:
        self._buffer = self.api.ggml_backend_alloc_ctx_tensors(self._input_context, self._backend.handle)
        if not self._buffer or not self.api.ggml_gallocr_alloc_graph(self._allocator, self._graph):
            raise UserError(f"{self._backend.description} has too little memory for the graph")
        self.reset()

    def reset(self) -> None:
        """Fills every node with NaN, and gives the inputs their values again."""
        for index in range(self.api.ggml_graph_n_nodes(self._graph)):
            self.poison(self.api.ggml_graph_node(self._graph, index))
        uploaded: dict[int, Tensor] = {}
        for tensor, values in self._inputs:
            if id(values) in uploaded:  # a copy on the device is much quicker
                self.api.ggml_backend_tensor_copy(uploaded[id(values)], tensor)
            else:
                dense = np.ascontiguousarray(values)
                self.api.ggml_backend_tensor_set(tensor, dense.ctypes.data, 0, dense.nbytes)
                uploaded[id(values)] = tensor

    def poison(self, tensor: Tensor) -> None:
        """Fills a tensor with NaN, or if it holds integers, with -1."""
        self.api.ggml_backend_tensor_memset(tensor, 0xFF, 0, self.api.ggml_nbytes(tensor))

    def launch(self, backend: Backend) -> None:
        """Queues the graph. `backend.synchronize` waits for it."""
        if status := self.api.ggml_backend_graph_compute_async(backend.handle, self._graph):
            raise UserError(f"the host failed to compute the graph, with status {status}")

    def compute(self, backend: Backend) -> None:
        self.launch(backend)
        backend.synchronize()

    def read(self, tensor: Tensor, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """The values of a contiguous tensor of that type, flat."""
        values = np.empty(self.size(tensor), dtype)
        self.api.ggml_backend_tensor_get(tensor, values.ctypes.data, 0, values.nbytes)
        return values
