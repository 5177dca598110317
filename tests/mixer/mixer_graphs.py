"""Graphs of mixers, as llama.cpp builds them and in other forms. The tests run these in a child that holds a host."""

import random
from dataclasses import dataclass

import numpy as np

from ggml_ssd.ggml import Graph, count_by_rule
from ggml_ssd.ops.mamba2.mixer import MixerOutputs, add_mixer
from ggml_ssd.precision.compare import mismatch


class Usual(Graph):
    """llama.cpp's graph. The projection is a node, so the mixer's later nodes may get its memory."""

    def __init__(self, backend):
        super().__init__(backend)
        self.made = {}  # the ops, under names such as "add 1" for the second add
        self.extras = {}  # outputs besides the mixer's

    def op(self, name, *arguments):
        node = super().op(name, *arguments)
        self.made[f"{name} {sum(label.split()[0] == name for label in self.made)}"] = node
        return node

    def copy(self, values):
        return self.op("scale", self.input(values), 1.0)

    def project(self, mixer):
        return self.copy(mixer.projected)

    def build(self, mixer):
        return add_mixer(self, mixer, self.project(mixer))


class WithOutput(Usual):
    def __init__(self, backend, label):
        super().__init__(backend)
        self.label = label

    def show(self, node):
        return node

    def build(self, mixer):
        nodes = super().build(mixer)
        self.extras[self.label] = self.output(self.show(self.made[self.label]))
        return nodes


class WithReader(WithOutput):
    def show(self, node):
        return self.op("scale", node, -1.0)


class WithViewReader(WithOutput):
    def show(self, node):
        return self.op("cont", self.view(node, (1, self.size(node)), (self.size(node),)))


class WithOtherOp(Usual):
    def __init__(self, backend, usual, other):
        super().__init__(backend)
        self.names = {usual: other}

    def op(self, name, *arguments):
        return super().op(self.names.get(name, name), *arguments)


class Shifted(Usual):
    """The projection starts 4 bytes after an aligned address."""

    def project(self, mixer):
        size = mixer.projected.size
        return self.view(self.copy(np.insert(mixer.projected.ravel(), 0, np.nan)), (1, size), (size,), 1)


class Reordered(Usual):
    """Holds back the mixer's nodes, so that `arrange` can add them, and foreign ones, in an order of its own."""

    held = None

    def expand(self, node):
        if self.held is None:
            super().expand(node)
        else:
            self.held.append(node)

    def build(self, mixer):
        self.held = []
        nodes = super().build(mixer)
        ends, self.held = self.held, None
        self.arrange(mixer)
        for node in ends:
            self.expand(node)
        return nodes

    def add_foreign(self, size):
        self.expand(node := self.copy(np.arange(size, dtype=np.float32) + len(self.made)))
        return node

    def keep(self, node):
        """A reader that leaves the node's memory free, as an op in place would not."""
        self.extras[f"foreign {len(self.extras)}"] = self.output(self.op("cont", node))


class WithIntruder(Reordered):
    """A foreign node before the scan gets the memory of an input whose readers, `labels`, have all run."""

    def __init__(self, backend, labels, victim):
        super().__init__(backend)
        self.labels, self.victim = labels, victim

    def arrange(self, mixer):
        for label in self.labels:
            self.expand(self.made[label])
        # The allocator gives the smallest gap that fits, and there may be several.
        for index in range(3):
            self.extras[f"foreign {index}"] = self.output(self.add_foreign(self.size(self.made[self.victim])))


class Shuffled(Reordered):
    """Any order that the edges allow, with foreign nodes that are born and die in between."""

    def __init__(self, backend, seed):
        super().__init__(backend)
        self.rng = random.Random(seed)

    def arrange(self, mixer):
        rng, order, living = self.rng, list(self.made.values()), []
        sizes = [self.size(node) for node in order]
        for _ in range(rng.randrange(6)):
            order.insert(rng.randrange(len(order)), order.pop(rng.randrange(len(order))))
        rate = rng.choice([0, 0.1, 0.3])
        for node in order:
            self.expand(node)
            if rng.random() < rate:
                living.append(self.add_foreign(rng.choice(sizes)))
            if living and rng.random() < rate:
                self.keep(living.pop(rng.randrange(len(living))))
        for node in living:
            self.keep(node)


@dataclass
class Run:
    outputs: MixerOutputs
    extras: dict
    counts: dict

    def extras_mismatch(self, stock, bound):
        faults = (
            mismatch(label, values, stock.extras[label].astype(np.float64), bound * ("foreign" not in label), ["index"])
            for label, values in self.extras.items()
        )
        return " | ".join(filter(None, faults))


def _runs(backends, mixer, form=Usual, **details):
    with form(backends[0], **details) as graph:
        nodes = graph.build(mixer)
        graph.allocate()
        for backend in backends:
            graph.reset()
            counts = count_by_rule(lambda backend=backend: graph.compute(backend))
            yield Run(
                mixer.shaped(*map(graph.read, nodes)),
                {label: graph.read(node) for label, node in graph.extras.items()},
                counts,
            )


def run(device, mixer, **form):
    with device.ours() as backend:
        (result,) = _runs([backend], mixer, **form)
        return result


def run_beside_stock(device, mixer, **form):
    with device.ours() as backend:
        return list(_runs([backend, device.stock], mixer, **form))


def replay(device, mixer, routes):
    """The outputs of one graph that is run again with each of `routes` as its ids, and the counters."""
    with device.ours() as backend, Usual(backend) as graph:
        nodes, outputs = graph.build(mixer), []
        graph.allocate()

        def work():
            for mixer.ids[:] in routes:
                graph.reset()
                graph.compute(backend)
                outputs.append(mixer.shaped(*map(graph.read, nodes)))

        return outputs, count_by_rule(work)


def run_layers(device, mixers):
    """The outputs of each mixer of one graph, and the counters."""
    with device.ours() as backend, Usual(backend) as graph:
        layers = [graph.build(mixer) for mixer in mixers]
        graph.allocate()
        counts = count_by_rule(lambda: graph.compute(backend))
        return [mixer.shaped(*map(graph.read, nodes)) for mixer, nodes in zip(mixers, layers, strict=True)], counts


def repeat(device, mixer, n_run):
    """The first outputs, how many of `n_run` more runs differ, and the counters. No row read may be written."""
    with device.ours() as backend, Usual(backend) as graph:
        nodes = graph.build(mixer)
        graph.allocate()
        first, n_different = None, 0

        def work():
            nonlocal first, n_different
            for _ in range(1 + n_run):
                graph.poison(nodes[0])
                graph.compute(backend)
                outputs = mixer.shaped(*map(graph.read, nodes))
                first = first or outputs
                n_different += not all(map(np.array_equal, outputs, first))

        counts = count_by_rule(work)
        return first, n_different, counts
