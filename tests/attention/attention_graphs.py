"""Graphs with FLASH_ATTN_EXT, built and run in a child that holds the host."""

import contextlib
from dataclasses import dataclass

import numpy as np

from ggml_ssd import library
from ggml_ssd.ggml import Counts, Graph, count_by_rule
from ggml_ssd.ops.attention.graph import add_attention, with_quantized_cache


@dataclass
class Run:
    outs: list  # of each attention node
    counts: Counts
    n_uncut: int  # graphs that reached the host in one piece, with our work in them


def plain(graph, problem):
    return [add_attention(graph, problem)]


def cache_views(graph, problem):
    """As llama.cpp has them: the cache is longer than the keys in use, and q is part of a wider projection."""
    tensors = {}
    for name, axis in (("k", 1), ("v", 1), ("q", 2)):
        values = getattr(problem, name)
        whole = np.concatenate([np.full_like(values, np.nan), values, np.full_like(values, np.nan)], axis)
        steps = tuple(stride // whole.itemsize for stride in whole.strides[:-1])
        tensors[name] = graph.view(graph.input(whole), values.shape, steps, values.shape[axis] * steps[axis])
    return [add_attention(graph, problem, **tensors)]


def between_host_nodes(graph, problem):
    """Two layers. The host computes each one's q, the second from the first one's output."""
    first = add_attention(graph, problem, q=graph.op("scale", graph.input(problem.q / 4), 4))
    return [first, add_attention(graph, problem, q=graph.op("scale", first, 2))]


def misaligned_keys(graph, problem):
    steps = tuple(stride // 2 for stride in problem.k.strides[:-1])
    shifted = graph.input(np.concatenate([np.zeros(4, np.float16), problem.k.ravel()]))
    return [add_attention(graph, problem, k=graph.view(shifted, problem.k.shape, steps, 4))]


def hinted_sparse(graph, problem):
    """The host is told that no query sees more than an eighth of the keys."""
    node = add_attention(graph, problem)
    graph.amend("flash_attn_ext_set_n_kv_max", node, problem.k.shape[1] // 8)
    return [node]


def quantized_keys(graph, problem):
    return [add_attention(graph, problem, k=with_quantized_cache(graph, problem, "q8_0")[1]["k"])]


def _compute(backend, graph, nodes, problem, n_run, rule="decode_attention"):
    def work():
        for _ in range(n_run):
            graph.reset()
            graph.compute(backend)

    n_uncut = library.stats()["uncut_graphs"]
    counts = count_by_rule(work)[rule]
    outs = [graph.read(node).reshape(problem.output_shape) for node in nodes]
    return Run(outs, counts, library.stats()["uncut_graphs"] - n_uncut)


def _run(backend, problem, form, n_run, **options):
    with Graph(backend) as graph:
        nodes = [graph.output(node) for node in form(graph, problem)]
        graph.allocate()
        return _compute(backend, graph, nodes, problem, n_run, **options)


def ours(device, problem, form=plain, n_run=1, **options):
    with device.ours() as backend:
        return _run(backend, problem, form, n_run, **options)


def in_turn(device, problems, n_run):
    """On one backend, so that each graph finds what the host captured of the one before."""
    with device.ours() as backend:
        return [_run(backend, problem, plain, n_run) for problem in problems]


def around(device, problem, other, n_run):
    """Runs one graph until the host replays it, then another, and then the first again. Gives the last two runs."""
    with device.ours() as backend, Graph(backend) as graph:
        node = graph.output(between_host_nodes(graph, problem)[0])
        graph.allocate()
        for _ in range(n_run):
            graph.compute(backend)
        between = _run(backend, other, plain, 1)
        return between, _compute(backend, graph, [node], problem, 1)


def alternately(device, problems, n_run):
    """As the parts of a model that is split between devices are run."""
    with device.ours() as backend, contextlib.ExitStack() as stack:
        graphs = [stack.enter_context(Graph(backend)) for _ in problems]
        nodes = [graph.output(add_attention(graph, problem)) for graph, problem in zip(graphs, problems, strict=True)]
        for graph in graphs:
            graph.allocate()
        parts = list(zip(graphs, nodes, problems, strict=True))
        for _ in range(n_run):
            runs = [_compute(backend, graph, [node], problem, 1) for graph, node, problem in parts]
        return runs


def stock(device, problem, form=plain):
    return _run(device.stock, problem, form, 1)
