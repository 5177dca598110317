"""What the tests of the core run in a child that holds the host."""

import ctypes
import time

import numpy as np

from ggml_ssd import library
from ggml_ssd.errors import UserError
from ggml_ssd.ggml import Graph, count_by_rule
from ggml_ssd.ops import AttentionShape, Shape
from ggml_ssd.ops.attention.graph import add_attention
from ggml_ssd.ops.attention.problems import draw_attention
from ggml_ssd.ops.attention.reference import attention_reference
from ggml_ssd.ops.mamba2 import bounds
from ggml_ssd.ops.mamba2.mixer import add_mixer, draw_mixer, mixer_mismatch, mixer_reference

REFUSAL_SECONDS = 1


def _outcome(graph, backend, rule, fault_of):
    """How one run of the graph ended: "taken", a reason, "failed" or "wrong"."""
    graph.reset()
    try:
        counts = count_by_rule(lambda: graph.compute(backend))[rule]
    except UserError:
        return "failed"
    return "wrong" if fault_of() else "taken" if counts.paths else ", ".join(counts.declined)


def attention_runs(device, pauses, n_layer=1):
    """Runs one graph after each pause. Between its layers the host has work."""
    problem = draw_attention(AttentionShape(8, 2, 1024), "float16")
    reference = attention_reference(problem)
    with device.ours() as backend, Graph(backend) as graph:
        queries = (graph.op("scale", graph.input(problem.q / 4), 4) for _ in range(n_layer))
        nodes = [graph.output(add_attention(graph, problem, q=q)) for q in queries]
        graph.allocate()

        def fault_of():
            return any(reference.mismatch(graph.read(node).reshape(problem.q.shape)) for node in nodes)

        return [time.sleep(pause) or _outcome(graph, backend, "decode_attention", fault_of) for pause in pauses]


class _MixerGraph:
    def __init__(self, graph):
        self.graph, self.mixer = graph, draw_mixer(Shape(4, 64, 2, 64, 70))
        self.exact, self.nodes = mixer_reference(self.mixer), add_mixer(graph, self.mixer)
        graph.allocate()

    def fault(self):
        actual = self.mixer.shaped(*map(self.graph.read, self.nodes))
        return mixer_mismatch(self.mixer, actual, self.exact, bounds.STRICT)


def mixer_runs(device, pauses, rule="mixer"):
    with device.ours() as backend, Graph(backend) as graph:
        built = _MixerGraph(graph)
        return [time.sleep(pause) or _outcome(graph, backend, rule, built.fault) for pause in pauses]


def short_of_memory(device):
    """The faults of a mixer's runs, where the library may allocate 0 times, once, twice... until that is enough."""
    limit = ctypes.CDLL(str(library.library_path())).ggml_ssd_limit_allocations
    limit.argtypes, limit.restype = [ctypes.c_int64], ctypes.c_int64
    faults, n_left = [], -1
    with device.ours() as backend, Graph(backend) as graph:
        built = _MixerGraph(graph)
        while n_left < 0:
            graph.reset()
            limit(len(faults))
            try:
                graph.compute(backend)
            finally:
                n_left = limit(np.iinfo(np.int64).max)
            faults.append(built.fault())
    return faults
