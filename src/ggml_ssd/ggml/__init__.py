"""Drives a host's ggml through its public API: builds a graph, and runs it as stock or with the backend attached."""

from ggml_ssd.ggml.counters import Counts, count_by_rule
from ggml_ssd.ggml.graph import Graph
from ggml_ssd.ggml.runtime import Backend, Ggml
from ggml_ssd.ggml.weights import Weights, draw_weights

__all__ = ["Backend", "Counts", "Ggml", "Graph", "Weights", "count_by_rule", "draw_weights"]
