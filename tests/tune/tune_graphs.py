"""What runs in a child."""

import os

from ggml_ssd.check.trials import Work
from ggml_ssd.ggml import Graph, count_by_rule, draw_weights
from ggml_ssd.ops.projection.graph import add_product, draw_activations
from ggml_ssd.tune.worker import Point, fill
from ggml_ssd.weight_types import find_weight_type


def small_product(graph, n_token):
    weights = draw_weights(graph.api, find_weight_type("q8_0"), 32, 64)
    return Work([graph.output(add_product(graph, weights, graph.input(draw_activations(n_token, 64))))], 100 << 20)


def crash(graph, size):
    os._exit(3)


def counts_of(device, trial, size):
    with Graph(device.stock) as graph, device.ours() as backend:
        fill(graph, Point(trial, trial.builds[0], size))
        return count_by_rule(lambda: graph.compute(backend))[trial.rule]
