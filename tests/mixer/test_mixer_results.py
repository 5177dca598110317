"""A mixer that is taken gives float64's output and caches."""

import mixer_graphs as graphs
import numpy as np
import pytest
from host_process import CPU
from mixer_harness import ROUTES, MixerChild, refuse, small, usual

from ggml_ssd.ops.mamba2 import bounds
from ggml_ssd.ops.mamba2.mixer import draw_mixer, mixer_mismatch, mixer_reference
from ggml_ssd.ops.mamba2.problems import VALUE_RANGES


def test_the_reference_is_what_stock_computes(host):
    mixer = draw_mixer(small(n_seq=2, n_snapshot=3), ids=(5, 1), first_cell=1)
    _, stock = MixerChild(host, CPU)(graphs.run_beside_stock, mixer)
    assert not stock.counts["scan"].paths
    refuse(mixer_mismatch(mixer, stock.outputs, mixer_reference(mixer), bounds.STRICT))


@pytest.mark.parametrize("n_token", [2, 3, 4, 64, 65, 66, 127, 129, 1000])
def test_lengths(child, n_token):
    child.check(draw_mixer(usual(n_token)))
    child.check(draw_mixer(small(n_token, n_seq=2), ids=(1, 0), norm=False))


@pytest.mark.parametrize("d_state", [64, 96, 128, 256])
@pytest.mark.parametrize("head_dim", [32, 64, 80, 128])
def test_sizes(child, head_dim, d_state):
    mixer = draw_mixer(usual(150, head_dim=head_dim, d_state=d_state))
    if d_state == 256 and child.variant.precision == "strict":
        run = child(graphs.run, mixer)
        assert (run.counts["scan"].paths, run.counts["mixer"].paths) == ({"gemm": 1}, {})
        child.assert_right(mixer, run.outputs)
    else:
        child.check(mixer)


@pytest.mark.parametrize("sizes", [(128, 80, 8), (80, 64, 1), (128, 64, 1), (8, 48, 8)], ids=str)
def test_wide_layers_and_norms(child, sizes):
    n_head, head_dim, n_group = sizes
    child.check(draw_mixer(usual(70, n_head=n_head, head_dim=head_dim, n_group=n_group)))


@pytest.mark.parametrize("values", VALUE_RANGES)
def test_hard_inputs(child, values):
    child.check_in_two_steps(draw_mixer(usual(512), VALUE_RANGES[values]))


def test_a_gate_that_saturates(child):
    """exp(-z) overflows for many tokens, and one has no output at all for the norm to scale."""
    mixer = draw_mixer(usual())
    z = mixer.projected[..., : mixer.norm_weights.size]
    z *= 100
    z[:, 7] = 0
    assert not child.check(mixer).out[:, 7].any()


@pytest.mark.parametrize("norm", [True, False], ids=["norm", "no-norm"])
@pytest.mark.parametrize("route", ROUTES)
def test_several_sequences(child, route, norm):
    ids, first_cell = ROUTES[route]
    child.check(draw_mixer(usual(130, n_seq=3), ids=ids, first_cell=first_cell, n_cell=5, norm=norm))


def test_more_blocks_than_run_at_once(child):
    """The first sequence is done before the last starts, and writes the cell that the last starts from."""
    shape = small(20, n_head=64, head_dim=16, n_seq=24)
    child.check(draw_mixer(shape, ids=range(shape.n_seq)[::-1]))


@pytest.mark.parametrize("source", [0, 1, 2])
def test_one_sequence_moves(child, source):
    child.check(draw_mixer(usual(130), ids=[source], first_cell=1, n_cell=3))


@pytest.mark.parametrize("n_token", [2, 3, 5, 65, 66, 130])
def test_snapshots(child, n_token):
    """After a rollback, a sequence starts from one of the snapshots that it is about to replace."""
    child.check(draw_mixer(usual(n_token, n_snapshot=4), ids=[2 * 3 + 1], first_cell=1, n_cell=3))
    child.check(draw_mixer(small(n_token, n_seq=2, n_snapshot=4), ids=(3 + 2, 1), first_cell=1, n_cell=3))


def test_cells_that_are_not_read_may_hold_anything(child):
    mixer = draw_mixer(usual(70), ids=[2], first_cell=0, n_cell=3)
    clean = child.check(mixer)
    mixer.histories[:2] = mixer.states[:2] = np.nan
    for actual, wanted in zip(child.taken(mixer), clean, strict=True):
        np.testing.assert_array_equal(actual[0], wanted[0])


def test_layers_share_memory(child):
    shapes = [small(130, n_seq=2), usual(300), small(70, n_snapshot=2), small(130, n_seq=2)]
    mixers = [draw_mixer(shape, seed=seed, norm=seed % 2) for seed, shape in enumerate(shapes)]
    layers, counts = child(graphs.run_layers, mixers)
    assert counts["mixer"].paths == {child.variant.path: len(mixers)}
    for mixer, outputs in zip(mixers, layers, strict=True):
        child.assert_right(mixer, outputs)


def test_runs_give_the_same_bits(child):
    child.check_repeats(draw_mixer(small(n_seq=2), ids=[3, 2], n_cell=4), 1000 if child.variant.on_gpu else 20)


@pytest.mark.parametrize("instructions", ["avx2", "baseline"])
def test_narrower_cpus(host, instructions):
    MixerChild(host, CPU, GGML_SSD_CPU=instructions).check(draw_mixer(usual(70, n_seq=2), ids=(1, 0)))


def test_older_hosts(conda_host):
    child = MixerChild(conda_host, CPU)
    child.check(draw_mixer(usual(70)))
    child.check(draw_mixer(small(n_seq=2), ids=(1, 0), norm=False))
