"""What runs in the child: the cases of tools/gpu-check, and graphs for a card that is only described."""

import itertools
import re
from dataclasses import dataclass, replace
from functools import cached_property
from unittest import mock

import numpy as np
from host_process import captured_stderr

from ggml_ssd.check.worker import run_case
from ggml_ssd.ggml import Counts, Graph, count_by_rule
from ggml_ssd.ops.moe import block, workload
from ggml_ssd.spec.place import Place
from ggml_ssd.spec.workload import hold


def _run_on(device, case, place):
    with device.ours() as backend:
        place.stock, place.backend = device.stock, backend
        return run_case(case, place)


def run(device, case, place="cuda"):
    return _run_on(device, case, Place(place))


def run_with_log(device, case):
    with captured_stderr() as log:
        result = run(device, case)
    return result, log


class AwkwardBlock(block.SkinnyBlock):
    """All its experts have the same logit, and its second token is NaN."""

    @cached_property
    def drawn(self):
        drawn = super().drawn
        x = drawn.x.copy()
        x[1] = np.nan
        return replace(drawn, x=x, weights=drawn.weights[[0] * len(drawn.weights)], biases=0 * drawn.biases)

    def error(self, outputs, bound):
        first, second = outputs[0].reshape(2, -1)
        assert np.isnan(second).all()
        return hold("the first token's", first - self.drawn.x[0], self.exact()[0], bound, ["row"])


def run_on_stock(device, case, bound):
    """The whole case, where no rule takes the nodes and the host's CPU computes them."""
    place = Place("cpu")
    place.compute = lambda graph, *_: graph.compute(place.backend)
    with (
        mock.patch.object(workload, "experts_bound", return_value=bound),
        mock.patch.object(block, "experts_bound", return_value=bound),
    ):
        return _run_on(device, case, place)


@dataclass
class Verdict:
    counts: Counts
    n_product: int
    lines: list  # of the log, sorted, with T for the number of tokens


# A process prints no line twice, so each graph has a length of its own.
_LENGTHS = itertools.count(40)


def _read(device, graph, n_product, n_token):
    graph.allocate()
    with device.ours() as backend, captured_stderr() as log:
        counts = count_by_rule(lambda: graph.compute(backend))["experts"]
    found = (re.fullmatch(r"ggml-ssd: experts (\w+: \d+ of .*)", line) for line in log)
    return Verdict(
        counts, n_product, sorted(each[1].replace(f" {n_token} tokens", " T tokens") for each in found if each)
    )


def describe(device, sample):
    sample = replace(sample, shape=sample.shape._replace(n_token=next(_LENGTHS)))
    with Graph(device.stock) as graph:
        layer = sample.draw(device.stock.api)
        sample.build(graph, layer)
        return _read(device, graph, len(layer.matrices), sample.shape.n_token)


def describe_sizes(device, kind, shape):
    """One product of sizes for which nothing need be drawn."""
    n_byte = shape.n_expert * shape.n_ff * device.stock.api.ggml_row_size(kind.number, shape.n_embd)
    with Graph(device.stock) as graph:
        weights = graph.encoded_input(
            np.zeros(n_byte, np.uint8), kind.number, (shape.n_expert, shape.n_ff, shape.n_embd)
        )
        x = graph.op("repeat_4d", graph.input(np.zeros(1, np.float32)), shape.n_embd, 1, shape.n_token, 1)
        ids = graph.input(np.zeros((shape.n_token, shape.n_used), np.int32))
        graph.output(graph.op("mul_mat_id", weights, x, ids))
        return _read(device, graph, 1, shape.n_token)
