"""The rule, on graphs built through a real host's ggml. The counters show who ran each node."""

from dataclasses import replace

import in_host_cases as cases
import numpy as np
import pytest
from host_process import CPU, Child, Variant
from scan_harness import assert_same_bits, exact, small, usual

from ggml_ssd.ops import Shape
from ggml_ssd.ops.mamba2.bounds import bound
from ggml_ssd.ops.mamba2.problems import VALUE_RANGES, draw
from ggml_ssd.ops.mamba2.reference import STATE_AXES, Y_AXES
from ggml_ssd.precision.compare import mismatch


class ScanChild(Child):
    def assert_right(self, outputs, problem):
        for name, actual, wanted, axes in zip(
            ("y", "state"), outputs, exact(problem), (Y_AXES, STATE_AXES), strict=True
        ):
            if fault := mismatch(name, actual, wanted, self.variant.bound, axes):
                pytest.fail(fault, pytrace=False)

    def assert_taken(self, problem, **keywords):
        outputs, scans = self(cases.run, problem, **keywords)
        assert (scans.paths, scans.declined) == ({self.variant.path: 1}, {})
        self.assert_right(outputs, problem)

    def assert_declined(self, problem):
        (outputs, scans), (stock, _) = self(cases.run, problem), self(cases.run, problem, stock=True)
        assert (scans.paths.total(), scans.declined.total()) == (0, 1)
        assert_same_bits(outputs, stock)
        return next(iter(scans.declined))


VARIANTS = [CPU, Variant("auto"), Variant("auto", "strict"), Variant("fused-mma"), Variant("gemm")]


@pytest.fixture(params=[variant.param() for variant in VARIANTS])
def child(request, host):
    return ScanChild(host, request.param)


def test_takes_a_long_scan(child):
    child.assert_taken(draw(usual(300, n_seq=3), ids=(2, 0, 2)))
    child.assert_taken(draw(usual(65)))
    child.assert_taken(VALUE_RANGES["large-x"](usual()))


def test_views_of_one_tensor(child):
    for offset in (0, 64, 1):
        child.assert_taken(draw(usual(150, n_seq=2)), view_offset=offset)


def test_snapshots(child):
    child.assert_taken(draw(usual(130, n_seq=2, n_snapshot=4), ids=(1, 0)), view_offset=0)


def test_stock_backend_stays_stock(child):
    problem = draw(usual(100))
    child.assert_taken(problem)
    outputs, scans = child(cases.run, problem, stock=True)
    assert (scans.paths, scans.declined) == ({}, {})
    assert mismatch("y", outputs.y, exact(problem).y, bound("gemm"), Y_AXES) is None


def test_declines(child):
    short = {child.assert_declined(draw(usual(n_token, n_seq=n_seq))) for n_token, n_seq in ((64, 1), (1, 1), (40, 4))}
    mamba1 = draw(Shape(n_head=128, head_dim=1, n_group=1, d_state=16, n_token=200))
    mamba1 = replace(mamba1, A=mamba1.A[:, None] * np.linspace(0.5, 2, 16, dtype=np.float32))
    assert child.assert_declined(mamba1) not in short


def test_scans_between_host_nodes(child):
    """The scratch must grow for the last, and the short one in the middle stays with the host."""
    problems = [draw(small(100)), draw(small(30), seed=1), draw(usual(700), seed=2)]
    rounds = child(cases.run_between_host_nodes, problems, n_repeat=4)
    for outputs, scans in rounds:
        assert scans.paths == {child.variant.path: 2}
        for actual, first in zip(outputs, rounds[0][0], strict=True):
            assert_same_bits(actual, first)
    for actual, problem in zip(rounds[0][0], problems, strict=True):
        child.assert_right(actual, problem)


def test_two_backends_at_once(child):
    problems = [draw(usual(400)), draw(small(900), seed=1)]
    outputs, scans = child(cases.run_at_once, problems, n_repeat=10)
    assert scans.paths == {child.variant.path: 20}
    for actual, problem in zip(outputs, problems, strict=True):
        child.assert_right(actual, problem)


def test_older_hosts(conda_host):
    child = ScanChild(conda_host, CPU)
    child.assert_taken(draw(usual(150, n_seq=2), ids=(1, 0)), view_offset=1)
    child.assert_declined(draw(usual(64)))
