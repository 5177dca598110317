"""How llama.cpp stores a recurrent layer's convolution history and its states."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ggml_ssd.ggml.graph import TYPES, Graph, Tensor


@dataclass(frozen=True)
class Cells:
    """Row k * n_cell + c of either cache is snapshot k of cell c. Sequence s writes the cell first_cell + s."""

    n_seq: int
    n_token: int
    n_snapshot: int
    n_cell: int
    first_cell: int

    @property
    def written_rows(self) -> NDArray[np.intp]:
        """[snapshot, seq]"""
        snapshots = np.arange(min(self.n_snapshot, self.n_token))
        return snapshots[:, None] * self.n_cell + self.first_cell + np.arange(self.n_seq)

    def store_histories(self, graph: Graph, window: Tensor, cache: Tensor, n_channel: int, n_kept: int) -> None:
        """`window` has each channel's history, and then its tokens."""
        n_seq, n_token = self.n_seq, self.n_token
        length, row = n_kept + n_token, n_channel * n_kept
        if self.n_snapshot == 1:
            last = graph.view(window, (n_seq, n_channel, n_kept), (n_channel * length, length), n_token)
            graph.expand(graph.op("cpy", last, graph.view(cache, (n_seq, row), (row,), self.first_cell * row)))
            return
        n_written = len(self.written_rows)
        oldest_first = graph.op("cast", graph.input(np.arange(n_written, dtype=np.float32)[::-1]), TYPES["int32"])
        graph.output(oldest_first)  # or it would share memory with a large node, as this graph has no smaller gap
        windows = graph.view(
            window, (n_seq, n_channel, n_written, n_kept), (n_channel * length, length, 1), n_token - n_written + 1
        )
        slots = graph.view(
            cache, (n_seq, n_channel, self.n_snapshot, n_kept), (row, n_kept, self.n_cell * row), self.first_cell * row
        )
        graph.expand(graph.op("set_rows", slots, windows, oldest_first))

    def store_states(self, graph: Graph, node: Tensor, cache: Tensor, row: int) -> None:
        """`node` ends with the snapshots, which have `row` values for each sequence."""
        axes = (*self.written_rows.shape, row)
        states = graph.view(node, axes, (self.n_seq * row, row), graph.size(node) - self.n_snapshot * self.n_seq * row)
        graph.expand(graph.op("cpy", states, graph.view(cache, axes, (self.n_cell * row, row), self.first_cell * row)))
