"""Drives a host's ggml through its public API: builds a graph, and runs it as stock or with the backend attached."""

from ggml_ssd.ggml.counters import Scans, count_scans
from ggml_ssd.ggml.graph import Graph
from ggml_ssd.ggml.runtime import Backend, Ggml
from ggml_ssd.ggml.scan import ScanNode, add_scan

__all__ = ["Backend", "Ggml", "Graph", "ScanNode", "Scans", "add_scan", "count_scans"]
