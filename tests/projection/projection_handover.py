"""Graphs of two products with a squared ReLU between."""

import numpy as np
from projection_graphs import Value

from ggml_ssd.ops.linear.workload import add_product

WIDTH = 512


def _second(b, first):
    return b.product(WIDTH, b.sqr(b.relu(first)))


def mlp(b, n_hidden, n_token):
    x = b.computed(n_token, WIDTH)
    b.output(b.add(_second(b, b.product(n_hidden, b.norm(x))), x))


def magnitudes(b, exponents):
    """A token for each power of ten, and every seventh is zero."""
    x = b.rng.standard_normal((len(exponents), WIDTH)) * 10.0 ** exponents[:, None]
    x[::7] = 0
    b.output(_second(b, b.product(2080, b.input(x))))


def repeated_tokens(b, n_embd, n_hidden, n_token):
    """They have a prime period, which keeps the reference small."""
    tokens = np.arange(n_token) % 13
    few = (b.rng.standard_normal((13, n_embd)) * np.logspace(-3, 3, 13)[:, None]).astype(np.float32)
    first, second = b.weights(n_hidden, n_embd), b.weights(WIDTH, n_hidden)
    hidden = b.graph.op("sqr", b.graph.op("relu", add_product(b.graph, first, b.graph.input(few[tokens]))))
    exact = np.maximum(few.astype(np.float64) @ first.values().T, 0) ** 2 @ second.values().T
    b.output(Value(add_product(b.graph, second, hidden), exact[tokens]))


def first_as_output(b, n_token):
    b.output(_second(b, b.output(b.product(768, b.normal(n_token, WIDTH)))))


def first_with_a_later_reader(b, n_token):
    first = b.product(768, b.normal(n_token, WIDTH))
    b.output(_second(b, first))
    b.output(b.sqr(first))


def square_as_output(b, n_token):
    b.output(b.product(WIDTH, b.output(b.sqr(b.relu(b.product(768, b.normal(n_token, WIDTH)))))))


def relu_of_something_else(b, n_token):
    b.output(b.product(768, b.normal(n_token, WIDTH)))
    b.output(_second(b, b.normal(n_token, 768)))


REFUSED = [first_as_output, first_with_a_later_reader, square_as_output, relu_of_something_else]
