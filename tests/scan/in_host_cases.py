"""Graphs of scans, which the tests run in a child that holds a host."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ggml_ssd.ggml import Graph, count_by_rule
from ggml_ssd.ops.mamba2.graph import add_scan, split_outputs
from ggml_ssd.ops.mamba2.reference import Outputs


def _packed_views(graph, problem, offset):
    """x, B and C as slices of one tensor, as in a model, with NaN in `offset` elements before them in each row."""
    n_seq, n_token = problem.shape.token_axes
    parts = {"gap": np.full((n_seq, n_token, offset), np.nan, np.float32)}
    parts |= {name: getattr(problem, name).reshape(n_seq, n_token, -1) for name in ("x", "B", "C")}
    packed = np.concatenate(list(parts.values()), axis=2)
    base, views, row = graph.input(packed), {}, packed.shape[2]
    for name in ("x", "B", "C"):
        shape = getattr(problem, name).shape
        views[name] = graph.view(base, shape, (n_token * row, row, shape[3]), offset)
        offset += shape[2] * shape[3]
    return views


def _compute(graph, backend):
    graph.reset()
    return count_by_rule(lambda: graph.compute(backend))["scan"]


def run(device, problem, view_offset=None, stock=False):
    """The outputs of one scan, and what the counters saw."""
    with device.ours() as ours, Graph(ours) as graph:
        views = {} if view_offset is None else _packed_views(graph, problem, view_offset)
        node = add_scan(graph, problem, **views)
        graph.allocate()
        scans = _compute(graph, device.stock if stock else ours)
        return split_outputs(graph.read(node), problem.shape), scans


def run_between_host_nodes(device, problems, n_repeat):
    """Each scan's x comes from one of the host's nodes, and another reads its result. The host may capture those."""
    with device.ours() as backend, Graph(backend) as graph:
        ends = []
        for problem in problems:
            node = add_scan(graph, problem, x=graph.op("scale", graph.input(problem.x / 2), 2.0))
            ends.append((graph.output(graph.op("scale", node, -1.0)), problem.shape))
        graph.allocate()
        rounds = []
        for _ in range(n_repeat):
            scans = _compute(graph, backend)
            outputs = [split_outputs(graph.read(end), shape) for end, shape in ends]
            rounds.append(([Outputs(*(-part for part in output)) for output in outputs], scans))
        return rounds


def run_at_once(device, problems, n_repeat):
    """One backend and one thread for each problem."""
    outputs = []

    def work(problem, backend):
        with Graph(backend) as graph:
            node = add_scan(graph, problem)
            graph.allocate()
            for _ in range(n_repeat):
                graph.poison(node)
                graph.compute(backend)
            return split_outputs(graph.read(node), problem.shape)

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(problems)) as pool:
        backends = [stack.enter_context(device.ours(1)) for _ in problems]
        counts = count_by_rule(lambda: outputs.extend(pool.map(work, problems, backends)))
    return outputs, counts["scan"]
