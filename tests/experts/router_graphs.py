"""Routers in a child that holds the host."""

from dataclasses import dataclass

import numpy as np
from host_process import captured_stderr

from ggml_ssd.ggml import Counts, Graph, count_by_rule
from ggml_ssd.ops.moe.router import Choice, add_router


@dataclass
class Run:
    counts: Counts
    log: str
    ours: Choice
    stock: Choice
    order: np.ndarray  # of all the experts
    seen: list  # the node that was made an output: ours, and stock's


def _choice(graph, router, nodes):
    return Choice(*(graph.read(each).reshape(len(router.x), -1) for each in (nodes.rows, nodes.ids, nodes.weights)))


def run(device, router, output=None, **options):
    """`output` is the op of a node that the caller also wants."""
    with Graph(device.stock) as graph, device.ours() as backend:
        made, make = {}, graph.op
        graph.op = lambda name, *arguments: made.setdefault(name, node := make(name, *arguments)) and node
        nodes = add_router(graph, router, **options)
        wanted = [graph.output(made[output])] if output else []
        graph.output(nodes.order)
        graph.allocate()
        with captured_stderr() as log:
            counts = count_by_rule(lambda: graph.compute(backend))["router"]
        ours, order = _choice(graph, router, nodes), graph.read(nodes.order, np.int32).reshape(len(router.x), -1)
        seen = [graph.read(node) for node in wanted]
        graph.reset()
        graph.compute(device.stock)
        return Run(
            counts,
            "\n".join(log),
            ours,
            _choice(graph, router, nodes),
            order,
            seen + [graph.read(node) for node in wanted],
        )
