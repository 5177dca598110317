"""Graphs with several layers of a prompt's attention, built and run in a child that holds the host."""

from attention_graphs import Run

from ggml_ssd import library
from ggml_ssd.ggml import Graph, count_by_rule
from ggml_ssd.ops.attention.graph import add_attention


def layers(graph, problems):
    """Problems that have the same array for a mask or for kv_rows get the same tensor."""
    inputs = {}
    for problem in problems:
        shared = {name: values for name in ("mask", "kv_rows") if (values := getattr(problem, name)) is not None}
        for values in shared.values():
            inputs.setdefault(id(values), graph.input(values))
        yield graph.output(add_attention(graph, problem, **{name: inputs[id(each)] for name, each in shared.items()}))


def rewritten_mask(graph, problems):
    """The host copies each problem's mask over the last one's."""
    mask = graph.input(problems[0].mask)
    for problem in problems:
        graph.expand(graph.op("cpy", graph.input(problem.mask), mask))
        yield graph.output(add_attention(graph, problem, mask=mask))


def run(device, problems, form=layers, n_run=1):
    with device.ours() as backend, Graph(backend) as graph:
        nodes = list(form(graph, problems))
        graph.allocate()

        def work():
            for _ in range(n_run):
                graph.reset()
                graph.compute(backend)

        n_uncut = library.stats()["uncut_graphs"]
        counts = count_by_rule(work)["prefill_attention"]
        outs = [graph.read(node).reshape(problem.output_shape) for node, problem in zip(nodes, problems, strict=True)]
        return Run(outs, counts, library.stats()["uncut_graphs"] - n_uncut)
