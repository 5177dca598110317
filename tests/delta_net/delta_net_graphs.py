"""What the tests of the rules run in a child: a mixer, perhaps with one node changed, as ours and as stock."""

from collections import Counter

from ggml_ssd.ggml import Graph, count_by_rule


class _Changed(Graph):
    """`change` is an op, which of its nodes, and a function that gives that node's arguments; or None to expose it."""

    def __init__(self, backend, change):
        super().__init__(backend)
        self._change, self._made, self.exposed = change, Counter(), []

    def op(self, name, *arguments):
        op, number, alter = self._change
        is_chosen = (name, self._made[name]) == (op, number)
        self._made[name] += 1
        node = super().op(name, *(alter(self, *arguments) if is_chosen and alter else arguments))
        if is_chosen and not alter:
            self.exposed.append(self.output(node))
        return node


def doubled(_graph, tensor, parameter):
    return tensor, 2 * parameter


def swapped(_graph, first, second):
    return second, first


def in_wide_rows(shape, graph, alpha, bias):
    """alpha becomes part of a large node, whose memory the recurrence then gets."""
    row = shape.n_head << 14
    wide = graph.op("repeat_4d", alpha, row, shape.n_token, shape.n_seq, 1)
    return graph.view(wide, (shape.n_seq, shape.n_token, shape.n_head), (shape.n_token * row, row)), bias


def beside_stock(device, work, change):
    """Our outputs, stock's, and the counters."""

    def run(backend):
        with _Changed(backend, change) as graph:
            tensors = [*work.add_to(graph), *graph.exposed]
            graph.allocate()
            counts = count_by_rule(lambda: graph.compute(backend))
            return [graph.read(each) for each in tensors], dict(counts)

    with device.ours() as backend:
        ours, counts = run(backend)
    return ours, run(device.stock)[0], counts
