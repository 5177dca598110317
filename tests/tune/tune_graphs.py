"""What runs in a child."""

import os
from unittest.mock import Mock

from ggml_ssd.ggml import Graph, count_by_rule
from ggml_ssd.ops.linear.workload import Product, Sizes
from ggml_ssd.ops.moe.samples import Sample
from ggml_ssd.ops.moe.shapes import SQUARED_RELU, Form, Shape
from ggml_ssd.ops.moe.workload import Experts
from ggml_ssd.spec.place import Place
from ggml_ssd.spec.workload import Work
from ggml_ssd.tune.worker import fill
from ggml_ssd.weight_types import find_weight_type


class SmallProduct(Product):
    def __init__(self, n_token):
        super().__init__(find_weight_type("q8_0"), Sizes(32, 64, n_token))

    def footprint(self):
        return 130 << 20


class SmallExperts(Experts):
    def __init__(self, n_token):
        super().__init__(Sample(Shape(2, 1, 32, 32, n_token), Form(SQUARED_RELU), find_weight_type("q8_0")))

    def footprint(self):
        return 1 << 30


class OneCopy(Work):
    """Of what `build` makes, as a CPU is slow."""

    def __init__(self, build, size):
        self._work = build(size)

    def add_to(self, graph):
        return self._work.at(self.place).add_to(graph)

    def moved_bytes(self):
        return 1 << 30


class Crash(SmallProduct):
    def add_to(self, graph):
        os._exit(3)


def rotated_bytes(device, work):
    """Of the copies that a trial's graph gets. Nothing is allocated."""
    place = Place("cpu")
    place.stock = device.stock
    work = work.at(place)
    work.add_to = Mock(wraps=work.add_to)
    with Graph(device.stock) as graph:
        graph.allocate = Mock()
        fill(graph, work)
    return work.add_to.call_count * work.footprint()


def counts_of(device, rule, work):
    place = Place("cpu")
    place.stock = device.stock
    with Graph(device.stock) as graph, device.ours() as backend:
        fill(graph, work.at(place))
        return count_by_rule(lambda: graph.compute(backend))[rule]
