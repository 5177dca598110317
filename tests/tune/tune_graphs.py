"""What runs in a child."""

import os

from ggml_ssd.ggml import Graph, count_by_rule
from ggml_ssd.ops.linear.workload import Product, Sizes
from ggml_ssd.spec.place import Place
from ggml_ssd.tune.worker import fill
from ggml_ssd.weight_types import find_weight_type


class SmallProduct(Product):
    def __init__(self, n_token):
        super().__init__(find_weight_type("q8_0"), Sizes(32, 64, n_token))

    def footprint(self):
        return 100 << 20


class Crash(SmallProduct):
    def add_to(self, graph):
        os._exit(3)


def counts_of(device, rule, work):
    place = Place("cpu")
    place.stock = device.stock
    with Graph(device.stock) as graph, device.ours() as backend:
        fill(graph, work.at(place))
        return count_by_rule(lambda: graph.compute(backend))[rule]
