"""What runs in the child: builds a graph and its float64 values side by side, computes it, and compares."""

import ctypes
import hashlib
import re
from dataclasses import dataclass

import numpy as np
from host_process import captured_stderr

from ggml_ssd import library
from ggml_ssd.ggml import Counts, Graph, count_by_rule, draw_weights
from ggml_ssd.ops.linear.workload import add_product
from ggml_ssd.precision.compare import mismatch, nmse

EPSILON = 0.25  # large, so that a norm without it shows


@dataclass(frozen=True)
class Value:
    tensor: int
    exact: np.ndarray


def silu(x):
    return x / (1 + np.exp(-x))


class Builder:
    def __init__(self, api, graph, kind):
        self.api, self.graph, self.kind = api, graph, kind
        self.rng, self.outputs = np.random.default_rng(0), []

    def input(self, values):
        values = np.asarray(values, np.float32)
        return Value(self.graph.input(values), values.astype(np.float64))

    def normal(self, *shape):
        return self.input(self.rng.standard_normal(shape, np.float32))

    def computed(self, *shape):
        """Normal values in the allocator's memory, which it gives to other nodes once they have been read."""
        x = self.normal(*shape)
        return self.op("scale", 2 * x.exact, x, 2.0)

    def op(self, name, exact, *sources):
        return Value(self.graph.op(name, *(getattr(source, "tensor", source) for source in sources)), exact)

    def weights(self, n_row, n_column, scaled=False):
        return draw_weights(self.api, self.kind, n_row, n_column, seed=self.rng.integers(1 << 30), scaled=scaled)

    def product(self, n_row, x, scaled=False):
        weights = self.weights(n_row, x.exact.shape[-1], scaled)
        return Value(add_product(self.graph, weights, x.tensor), x.exact @ weights.values().T)

    def add(self, a, b):
        return self.op("add", a.exact + b.exact, a, b)

    def mul(self, a, b):
        return self.op("mul", a.exact * b.exact, a, b)

    def relu(self, x):
        return self.op("relu", np.maximum(x.exact, 0), x)

    def sqr(self, x):
        return self.op("sqr", x.exact**2, x)

    def rms_norm(self, x):
        return self.op("rms_norm", x.exact / np.sqrt((x.exact**2).mean(-1, keepdims=True) + EPSILON), x, EPSILON)

    def weigh(self, x):
        return self.mul(x, self.input(self.rng.uniform(0.5, 1.5, x.exact.shape[-1])))

    def norm(self, x):
        return self.weigh(self.rms_norm(x))

    def swiglu(self, gate, up):
        return self.op("swiglu_split", silu(gate.exact) * up.exact, gate, up)

    def set_precision(self, node, *, activations=None, sums=None):
        if activations:
            assert self.api.ggml_prec_set_src(ctypes.c_void_p(node.tensor), activations, 1) & 0xFF
        if sums:
            assert self.api.ggml_prec_set_acc(ctypes.c_void_p(node.tensor), sums) & 0xFF
        return node

    def output(self, value):
        self.graph.output(value.tensor)
        self.outputs.append(value)
        return value

    def read(self):
        return [self.graph.read(value.tensor).reshape(value.exact.shape) for value in self.outputs]


@dataclass
class Run:
    counts: Counts
    folds: list  # for each product, what its log line says was folded in. A process prints no line twice.
    scratch_bytes: int  # the most so far
    fault: str | None
    nmse: float  # of the worst output
    digests: list  # of each repetition's results
    n_handover: int  # the products whose log line says that they wrote the next one's operands
    n_beside: int  # those whose line says that they ran beside the one before
    stock_nmse: float | None = None
    stock_digest: str | None = None


def _digest(arrays):
    digest = hashlib.sha1()
    for array in arrays:
        digest.update(array)
    return digest.hexdigest()


def _fault(actual, exact, bound, by_token):
    if not by_token:
        return mismatch("output", actual, exact, bound, ("sequence", "token", "row"))
    faults = (mismatch(f"token {i}", actual[i], exact[i], bound, ["row"]) for i in range(len(exact)))
    return next(filter(None, faults), None)


def run(device, build, kind, arguments, bound, *, with_stock=False, by_token=False, n_repeat=1, rule="projection"):
    """`build(builder, *arguments)` makes the graph. Every run starts on memory that is full of NaN."""
    with Graph(device.stock) as graph, device.ours() as backend:
        builder = Builder(device.stock.api, graph, kind)
        build(builder, *arguments)
        graph.allocate()
        exact = [value.exact for value in builder.outputs]
        with captured_stderr() as log:
            counts = count_by_rule(lambda: graph.compute(backend))[rule]
        outputs = builder.read()
        faults = (_fault(*pair, bound, by_token) for pair in zip(outputs, exact, strict=True))
        result = Run(
            counts,
            [
                match[1]
                for line in log
                if (match := re.match(rf"ggml-ssd: {rule} \S+: [^;]* tokens(?:, )?([^;]*);", line))
            ],
            library.stats()["scratch_bytes"],
            next(filter(None, faults), None),
            max(map(nmse, outputs, exact)),
            [_digest(outputs)],
            sum("the next one's operands" in line for line in log),
            sum("beside the one before" in line for line in log),
        )
        for _ in range(n_repeat - 1):
            graph.reset()
            graph.compute(backend)
            result.digests.append(_digest(builder.read()))
        if with_stock:
            graph.reset()
            graph.compute(device.stock)
            outputs = builder.read()
            result.stock_nmse, result.stock_digest = max(map(nmse, outputs, exact)), _digest(outputs)
        return result


def matvec_plans(device, kinds, n_row, widths):
    """For each product of one token, the bytes of a block, its stages, and those that it fetches early."""
    with Graph(device.stock) as graph, device.ours() as backend:
        for kind in kinds:
            b = Builder(device.stock.api, graph, kind)
            for n_column in widths:
                graph.output(add_product(graph, b.weights(n_row, n_column), b.normal(1, n_column).tensor))
        graph.allocate()
        with captured_stderr() as log:
            graph.compute(backend)
    found = (re.search(r"matvec: .* (\d+) bytes, with (\d+) stages of \d+ rows, (\d+) early", line) for line in log)
    return [tuple(map(int, match.groups())) for match in found if match]


def layouts_checked(device, kind, n_row):
    """How often the host multiplies by a matrix of this height, to show its layout."""
    with Graph(device.stock) as graph, device.ours() as backend:
        one_product(Builder(device.stock.api, graph, kind), n_row, 768, 1)
        graph.allocate()
        with captured_stderr() as log:
            assert count_by_rule(lambda: graph.compute(backend))["skinny"].paths.total() == 1
    return sum("the self-check of the layout" in line for line in log)


def one_product(b, n_row, n_column, n_token):
    b.output(b.product(n_row, b.normal(n_token, n_column), scaled=True))


def gate_and_up(b, n_row, n_column):
    x = b.normal(1, n_column)
    b.output(b.swiglu(b.product(n_row, x), b.product(n_row, x)))


def products_of_one_input(b, n_column, n_token, *heights):
    x = b.normal(n_token, n_column)
    for n_row in heights:
        b.output(b.product(n_row, x))


def magnitudes(b, exponents):
    """A token for each power of ten."""
    x = b.rng.standard_normal((len(exponents), 2048)) * 10.0 ** np.array(exponents)[:, None]
    b.output(b.product(528, b.input(x), scaled=True))


def outliers(b, size):
    x = b.rng.standard_normal((48, 1024))
    x[:, ::200] *= size
    b.output(b.product(128, b.input(x)))


def zero_tokens(b):
    x = b.rng.standard_normal((40, 2048))
    x[::3] = 0
    b.output(b.product(528, b.input(x)))


def sequences(b):
    b.output(b.product(272, b.normal(3, 50, 512)))


def few_sequences(b, *shape):
    b.output(b.product(272, b.normal(*shape, 512)))


def strided(b):
    x = b.normal(150, 1000)
    b.output(b.product(272, Value(b.graph.view(x.tensor, (150, 512), (1000,), 100), x.exact[:, 100:612])))


def slabs(b, n_row, n_column, n_token):
    """A norm, a product and a residual. The tokens repeat with a prime period, which keeps the reference small."""
    tokens = np.arange(n_token) % 13
    few = b.rng.standard_normal((13, n_column), np.float32) * np.arange(1, 14, dtype=np.float32)[:, None]
    factors = b.input(b.rng.uniform(0.5, 1.5, n_column))
    normed = few / np.sqrt((few.astype(np.float64) ** 2).mean(-1, keepdims=True) + EPSILON) * factors.exact
    node = b.graph.op("mul", b.graph.op("rms_norm", b.graph.input(few[tokens]), EPSILON), factors.tensor)
    weights = b.weights(n_row, n_column, scaled=True)
    exact = np.hstack([normed @ weights.values(slice(row, row + 64)).T for row in range(0, n_row, 64)])
    b.output(b.add(Value(add_product(b.graph, weights, node), exact[tokens]), b.normal(n_token, n_row)))
