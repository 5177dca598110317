"""Runs a mixer in a child, and judges the counters and the results."""

from dataclasses import replace

import mixer_graphs as graphs
import pytest
from host_process import Child, Variant

from ggml_ssd.ops import Shape
from ggml_ssd.ops.mamba2 import bounds
from ggml_ssd.ops.mamba2.mixer import grouped_norm, mixer_mismatch, mixer_reference
from ggml_ssd.ops.mamba2.reference import Y_AXES
from ggml_ssd.precision.compare import mismatch

# On the CPU both sides compute in F32. On a GPU, and in the usual attention, the host rounds operands to 10 bits, and
# may round the two sides apart. A token passes through fewer than 50 steps that each add at most the bound of a scan.
ROUNDED = 50 * bounds.FAST

GPU_VARIANTS = [Variant("auto"), Variant("fused-mma"), Variant("auto", "strict")]

# Of three sequences in five cells: the rows that they start from, and the first cell that they write.
ROUTES = {
    "own-cells": ((1, 2, 3), 1),
    "rotated": ((1, 2, 0), 0),
    "shared-source": ((2, 2, 2), 1),
    "shifted": ((0, 1, 4), 1),
}
INTERMEDIATES = {
    "window": "concat 0",
    "convolved": "ssm_conv 0",
    "biased": "add 0",
    "active": "silu 0",
    "dt-copy": "cont 0",
    "dt": "add 1",
    "scan": "ssm_scan 0",
    "z-copy": "cont 1",
    "skip": "mul 0",
    "sum": "add 2",
}
EXPOSURES = [graphs.WithOutput, graphs.WithReader, graphs.WithViewReader]


def usual(n_token=200, **sizes):
    """On CUDA the host's convolution needs a number of channels that 128 divides."""
    return replace(Shape(n_head=8, head_dim=80, n_group=2, d_state=128, n_token=n_token), **sizes)


def small(n_token=100, **sizes):
    """Stock scans up to 128 tokens one by one in F32, so at this length it is as good as float64."""
    return replace(Shape(n_head=4, head_dim=64, n_group=2, d_state=64, n_token=n_token), **sizes)


def refuse(fault):
    if fault:
        pytest.fail(fault, pytrace=False)


class MixerChild(Child):
    def __init__(self, host, variant, **settings):
        super().__init__(host, variant, GGML_SSD_MIN_TOKENS="1", **settings)

    def assert_right(self, mixer, outputs):
        refuse(mixer_mismatch(mixer, outputs, mixer_reference(mixer), self.variant.bound))

    def taken(self, mixer, **form):
        """The outputs, once it is shown that the rule made them."""
        run = self(graphs.run, mixer, **form)
        assert (run.counts["mixer"].paths, run.counts["mixer"].declined) == ({self.variant.path: 1}, {})
        return run.outputs

    def check(self, mixer, **form):
        outputs = self.taken(mixer, **form)
        self.assert_right(mixer, outputs)
        return outputs

    def check_in_two_steps(self, mixer):
        """The norm magnifies a row whose terms cancelled, with its error. So it is judged from what it was given."""
        gated, normed = self.check(replace(mixer, norm_weights=None)), self.taken(mixer)
        refuse(mismatch("output", normed.out, grouped_norm(gated.out, mixer.norm_weights), bounds.STRICT, Y_AXES))
        refuse(mixer_mismatch(mixer, normed._replace(out=gated.out), gated, 0))

    def check_repeats(self, mixer, n_run):
        outputs, n_different, counts = self(graphs.repeat, mixer, n_run)
        assert counts["mixer"].paths == {self.variant.path: n_run + 1}
        assert n_different == 0
        self.assert_right(mixer, outputs)

    def as_stock(self, mixer, **form):
        """The counters, once it is shown that we took the scan, and that every output of the graph is stock's."""
        ours, stock = self(graphs.run_beside_stock, mixer, **form)
        assert (ours.counts["scan"].paths, stock.counts["scan"].paths) == ({self.variant.path: 1}, {})
        refuse(mixer_mismatch(mixer, ours.outputs, stock.outputs, self.variant.bound))
        refuse(ours.extras_mismatch(stock, self.variant.bound))
        return ours.counts["mixer"]

    def assert_declined(self, reason, mixer, **form):
        counts = self.as_stock(mixer, **form)
        assert not counts.paths
        assert [reason in each for each in counts.declined.elements()] == [True], counts.declined
