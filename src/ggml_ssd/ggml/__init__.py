"""Drives a host's ggml through its public API: builds a graph, and runs it as stock or with the backend attached."""

from ggml_ssd.ggml.attention import add_attention
from ggml_ssd.ggml.counters import Counts, count_by_rule
from ggml_ssd.ggml.graph import Graph
from ggml_ssd.ggml.mixer import MixerNodes, add_mixer
from ggml_ssd.ggml.projection import Weights, add_product, draw_weights
from ggml_ssd.ggml.runtime import Backend, Ggml
from ggml_ssd.ggml.scan import ScanNode, add_scan

__all__ = [
    "Backend",
    "Counts",
    "Ggml",
    "Graph",
    "MixerNodes",
    "ScanNode",
    "Weights",
    "add_attention",
    "add_mixer",
    "add_product",
    "add_scan",
    "count_by_rule",
    "draw_weights",
]
