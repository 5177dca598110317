"""What runs in the child: builds the scoring chain, or one near it, and computes it as stock and with the rule."""

import ctypes
from dataclasses import dataclass

import numpy as np

from ggml_ssd.ggml import Counts, Graph, count_by_rule
from ggml_ssd.ggml.graph import POOL_MAX, PRECISION_F32

PAGE = 128


@dataclass(frozen=True)
class Form:
    """How a graph departs from llama.cpp's. A stage is "gathered", "products" or "masked"."""

    computed: tuple = ()  # of "q", "cells" and "mask": it is in the allocator's memory, which later nodes reuse
    mask_is_late: bool = False  # it is computed after the products
    busy_after: str = ""  # a stage: unrelated nodes follow it, and take any memory that is free
    cache_is_overwritten: bool = False  # just after its keys are gathered
    padded: bool = False  # every input is a view of a larger tensor, as for a second sequence
    has_gap: bool = False  # the allocator has free memory that suits the scores
    adds_in_place: bool = True
    mask_for_each_head: bool = False
    pool: tuple = (POOL_MAX, PAGE, 1, PAGE, 1, 0, 0)
    read_again: str = ""  # a stage
    kept: str = ""  # a stage that is an output
    n_chain: int = 1


@dataclass
class Run:
    counts: Counts
    outputs: dict  # "scores", "selected", and what other nodes made


class Builder:
    def __init__(self, graph, chain, form):
        self.graph, self.chain, self.form, self.outputs = graph, chain, form, {}
        self.stages = {}

    def source(self, name, values, pads_rows=True):
        """A tensor with the rows of `values`. What pads it is NaN, or a cell that does not exist."""
        graph, (n_row, length) = self.graph, values.shape
        if name in self.form.computed:
            return graph.op("cont", graph.input(values))
        if not self.form.padded:
            return graph.input(values)
        pitch = length + 64 * pads_rows
        larger = np.full((n_row + 3, pitch), 2**30 if values.dtype == np.int32 else np.nan, values.dtype)
        larger[2:-1, :length] = values
        return graph.view(graph.input(larger), values.shape, (pitch,), 2 * pitch)

    def stage(self, name, node):
        graph, form = self.graph, self.form
        graph.expand(node)
        self.stages[name] = node
        if form.busy_after == name:
            for size in (self.chain.keys.size, self.chain.mask.size, self.chain.q.size, self.chain.cells.size):
                values = np.arange(size, dtype=np.float32)
                self.outputs[f"bystander of {size}"] = graph.output(graph.op("scale", graph.input(values), -3.0))
        if form.read_again == name:
            self.outputs["second reader's"] = graph.output(graph.op("cont", node))
        if form.kept == name:
            self.outputs[name] = graph.output(node)
        return node

    def add_chain(self):
        graph, chain, form = self.graph, self.chain, self.form
        (n_token, n_head, dim), n_position = chain.q.shape, len(chain.cells)
        if form.has_gap:
            spare = graph.op("cont", graph.input(chain.bias.repeat(n_head, axis=0)))
            self.outputs["gap's neighbour"] = graph.output(graph.op("cont", spare))
        n_mask = n_head if form.mask_for_each_head else 1
        mask = self.source("mask", chain.mask.repeat(n_mask, axis=0))
        if not form.mask_is_late:
            graph.expand(mask)
        pitch = n_position + 64 * form.padded
        mask = graph.view(mask, (n_token, n_mask, n_position), (n_mask * pitch, pitch))

        cache = self.source("keys", chain.keys)
        gathered = self.stage("gathered", graph.op("get_rows", cache, self.source("cells", chain.cells[None], False)))
        if form.cache_is_overwritten:
            graph.expand(graph.op("cpy", graph.input(-chain.keys), cache))
        products = graph.op("mul_mat", gathered, self.source("q", chain.q.reshape(-1, dim), False))
        self.stage("products", graph.amend("prec_set_acc", products, PRECISION_F32))
        products = graph.reshape(products, n_token, n_head, n_position)
        masked = self.stage("masked", graph.op("add_inplace" if form.adds_in_place else "add", products, mask))
        pooled = self.outputs["scores"] = graph.output(graph.op("pool_2d", masked, *form.pool))
        if form.pool == Form.pool:
            biased = graph.op("add", pooled, graph.input(chain.bias[:, None]))
            self.outputs["selected"] = graph.output(graph.op("top_k", biased, 2))

    def compute(self, backend):
        self.graph.reset()
        counts = count_by_rule(lambda: self.graph.compute(backend))["indexer"]
        read = {
            name: self.graph.read(node, np.int32 if name == "selected" else np.float32)
            for name, node in self.outputs.items()
        }
        return Run(counts, read)


def run(device, chain, form, n_run=1):
    """Stock's run, and then ours."""
    with device.ours() as ours, Graph(ours) as graph:
        builder = Builder(graph, chain, form)
        for _ in range(form.n_chain):
            builder.add_chain()
        graph.allocate()
        return [builder.compute(backend) for backend in (device.stock, *[ours] * n_run)]


def scores_overlap_keys(device, chain, form):
    """Whether the allocator puts the pool's output in the memory of the gathered keys."""
    api = device.stock.api
    address_of = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("ggml_get_data", api))
    with Graph(device.stock) as graph:
        builder = Builder(graph, chain, form)
        builder.add_chain()
        graph.allocate()
        scores, keys = builder.outputs["scores"], builder.stages["gathered"]
        return -api.ggml_nbytes(scores) < address_of(scores) - address_of(keys) < api.ggml_nbytes(keys)
