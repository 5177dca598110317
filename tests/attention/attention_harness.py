"""Runs a problem with NaN in all memory that it must not read, and holds each output to the derived bound."""

from dataclasses import replace

import numpy as np
import pytest

from ggml_ssd.ops import AttentionShape, decode_attention, plan_attention
from ggml_ssd.ops.attention.problems import draw_attention
from ggml_ssd.ops.attention.reference import attention_reference

each_cache_type = pytest.mark.parametrize("cache_type", ["float16", "bfloat16"])


def draw(*sizes, cache_type="float16", query_type="float32", seed=0, causal=False, window=0, **fields):
    """`sizes` are the heads, KV heads, keys, queries and sequences. `fields` replace the problem's."""
    shape = AttentionShape(*sizes, causal=causal, window=window)
    if fields.get("lengths") is not None:
        fields["lengths"] = np.int32(fields["lengths"])
    return replace(draw_attention(shape, cache_type, query_type, seed=seed), **fields)


def with_mask(problem, m_seq=1, m_head=1, *, hidden=0.3, seed=0):
    """Random biases, of which the fraction `hidden` are -inf."""
    rng, axes = np.random.default_rng(seed), (m_seq, m_head, problem.shape.n_query, problem.shape.n_key)
    mask = np.where(rng.random(axes) < hidden, -np.inf, rng.standard_normal(axes))
    return replace(problem, mask=mask.astype(np.float16))


def with_sinks(problem, seed=0):
    """Each weighs about as much as all the keys together, so that one lost or counted twice is plain to see."""
    shape = problem.shape
    sinks = np.log(shape.n_key + 1) + np.random.default_rng(seed).uniform(-2, 2, shape.n_head)
    return replace(problem, sinks=sinks.astype(np.float32))


def poisoned(problem):
    """With NaN in every key and value that no sequence has."""
    unread = np.ones(problem.k.shape[:-2], bool)
    for seq in range(problem.shape.n_seq):
        unread[problem.locate(seq)[1]] = False
    k, v = problem.k.copy(), problem.v.copy()
    k[unread] = v[unread] = np.nan
    return replace(problem, k=k, v=v)


def refuse(fault):
    if fault:
        pytest.fail(fault, pytrace=False)


class Call:
    """The arrays of one call, each amid NaN. `layouts` gives some of them strides and an offset, by name."""

    def __init__(self, target, problem, n_split=None, out_type="float32", layouts=None):
        self.problem, self._n_split, self._out_type, layouts = problem, n_split, out_type, layouts or {}
        self.plan = plan_attention(problem.shape, target.device, n_split=n_split)
        self.inputs = {
            name: target.place(values, *layouts.get(name, ()))
            for name, values in vars(poisoned(problem)).items()
            if isinstance(values, np.ndarray)
        }
        self.out = target.poisoned(problem.q.shape, out_type, *layouts.get("out", ()))
        self.scratch = target.poisoned((self.plan.scratch_bytes,), "uint8", *layouts.get("scratch", ()))

    def store(self, problem):
        """Puts another problem of the same sizes in the same memory."""
        self.problem, values = problem, vars(poisoned(problem))
        for name, placed in self.inputs.items():
            placed.store(values[name])

    def launch(self):
        arrays = {name: placed.array for name, placed in self.inputs.items()}
        places = {"out": self.out.array, "scratch": self.scratch.array}
        result = decode_attention(**vars(self.problem) | arrays | places, n_split=self._n_split, check=False)
        assert result.plan == self.plan
        return self

    def output(self):
        """Once it is shown that nothing else but the scratch was written."""
        for placed in self.inputs.values():
            placed.assert_unchanged()
        self.scratch.read()
        return self.out.read()

    def check(self):
        out = self.output()
        fault = attention_reference(self.problem, self.plan.n_split).mismatch(out, self._out_type)
        refuse(fault and f"{fault} | {self.plan}")
        return out


def check(target, problem, *splits, **settings):
    """At each split, or at the plan's. Returns the last output."""
    return [Call(target, problem, n_split, **settings).launch().check() for n_split in splits or [None]][-1]


def strides(shape, order=None, gaps=0):
    """In elements. `order` lists all axes but the last, outermost first. Each ends in a gap of `gaps` elements."""
    steps, step = [1] * len(shape), shape[-1]
    for axis in reversed(range(len(shape) - 1) if order is None else order):
        steps[axis] = step + gaps
        step = steps[axis] * shape[axis]
    return steps
