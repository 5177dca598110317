"""Chains of samplers in a child that holds the host."""

from dataclasses import dataclass

from host_process import captured_stderr

from ggml_ssd.ggml import Counts, Graph, count_by_rule
from ggml_ssd.ops.sampler.graph import add_chain


@dataclass
class Run:
    counts: Counts
    log: str
    ours: list  # for each chain, its outputs
    stock: list


def run(device, chains, wanted=(), build=add_chain, with_stock=True):
    """`chains` has pairs of a chain and a row. The first node of each op in `wanted` is an output too."""
    with Graph(device.stock) as graph, device.ours() as backend:
        made, make = {}, graph.op
        graph.op = lambda name, *arguments: made.setdefault(name, node := make(name, *arguments)) and node
        outputs = [build(graph, *each) for each in chains]
        outputs += [[graph.output(made[op]) for op in wanted]] if wanted else []
        graph.allocate()
        with captured_stderr() as log:
            counts = count_by_rule(lambda: graph.compute(backend))["sampler"]
        ours = [[graph.read(each) for each in own] for own in outputs]
        graph.reset()
        if with_stock:  # which may abort on NaN
            graph.compute(device.stock)
        return Run(counts, "\n".join(log), ours, [[graph.read(each) for each in own] for own in outputs])


def add_twice(graph, chain, row):
    """The second chain's logits are the first's results."""
    _, logits, *_ = add_chain(graph, chain, row)
    graph.input, original = lambda _: logits, graph.input
    outputs = add_chain(graph, chain, row)
    graph.input = original
    return outputs


def add_with_a_foreign_node(graph, chain, row):
    ids, logits = add_chain(graph, chain, row)
    return [ids, graph.output(graph.op("scale", graph.op("sqr", logits), 2))]
