"""Graphs to run inside a host. A process can load one host only, so the tests call these in a child."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from ggml_ssd.ggml import Ggml, Graph, add_scan, count_scans
from ggml_ssd.precision.reference import Outputs


def set_environment(settings):
    os.environ.update(settings)


@functools.cache
def _start(host):
    ggml = Ggml(host)
    return ggml, {device: ggml.stock(device, 2) for device in ("CPU", "CUDA0") if ggml.has_device(device)}


def _packed_views(graph, problem, offset):
    """x, B and C as slices of one tensor, as in a model, with NaN in `offset` elements before them in each row."""
    n_seq, n_token = problem.shape.token_axes
    parts = {"gap": np.full((n_seq, n_token, offset), np.nan, np.float32)}
    parts |= {name: getattr(problem, name).reshape(n_seq, n_token, -1) for name in ("x", "B", "C")}
    packed = np.concatenate(list(parts.values()), axis=2)
    base, views = graph.input(packed), {}
    for name in ("x", "B", "C"):
        shape = getattr(problem, name).shape
        views[name] = graph.view(base, shape, (*packed.strides[:2], 4 * shape[3]), 4 * offset)
        offset += shape[2] * shape[3]
    return views


def _compute(graph, node, backend):
    graph.poison(node.tensor)
    scans = count_scans(lambda: graph.compute(backend))
    return node.outputs(), scans


def run(host, device, problem, view_offset=None, stock=False):
    """The outputs of one scan, and what the counters saw."""
    ggml, stock_backends = _start(host)
    backend = stock_backends[device] if stock else ggml.ours(device, 2)
    with Graph(backend) as graph:
        views = {} if view_offset is None else _packed_views(graph, problem, view_offset)
        node = add_scan(graph, problem, **views)
        graph.allocate()
        result = _compute(graph, node, backend)
    if not stock:
        backend.close()
    return result


def run_between_host_nodes(host, device, problems, n_repeat):
    """Each scan's x comes from one of the host's nodes, and another reads its result. The host may capture those."""
    backend = _start(host)[0].ours(device, 2)
    with Graph(backend) as graph:
        made, ends = [], []
        for problem in problems:
            x = graph.op("scale", graph.input(problem.x / 2), 2.0)
            node = add_scan(graph, problem, x=x)
            ends.append(replace(node, tensor=graph.op("scale", node.tensor, -1.0)))
            made += [x, node.tensor, ends[-1].tensor]
        graph.allocate()
        rounds = []
        for _ in range(n_repeat):
            for tensor in made:
                graph.poison(tensor)
            scans = count_scans(lambda: graph.compute(backend))
            rounds.append(([Outputs(*(-part for part in end.outputs())) for end in ends], scans))
    backend.close()
    return rounds


def run_at_once(host, device, problems, n_repeat):
    """One backend and one thread for each problem."""
    ggml = _start(host)[0]
    outputs = []

    def work(problem, backend):
        with Graph(backend) as graph:
            node = add_scan(graph, problem)
            graph.allocate()
            for _ in range(n_repeat):
                graph.poison(node.tensor)
                graph.compute(backend)
            result = node.outputs()
        backend.close()
        return result

    backends = [ggml.ours(device, 1) for _ in problems]
    with ThreadPoolExecutor(len(problems)) as pool:
        scans = count_scans(lambda: outputs.extend(pool.map(work, problems, backends)))
    return outputs, scans
