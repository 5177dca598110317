"""A short mixer that is taken gives float64's output and caches, and one that is not gives stock's."""

from collections import Counter
from dataclasses import replace

import mixer_graphs as graphs
import numpy as np
import pytest
from host_process import EMULATED, GPU, Child
from mixer_harness import EXPOSURES, INTERMEDIATES, ROUTES, refuse, small

from ggml_ssd.ops.mamba2.bounds import STRICT
from ggml_ssd.ops.mamba2.mixer import draw_mixer, mixer_mismatch, mixer_reference

ONCE = {"recurrent": 1}

# For head dims that 16 does not divide, which the host's CUDA backend refuses.
only_emulated = pytest.mark.parametrize("variant", [EMULATED.param()])


class ShortChild(Child):
    def __init__(self, host, variant, **settings):
        super().__init__(host, variant, **{"GGML_SSD_SHORT_MIXER": "on"} | settings)

    def taken(self, mixer):
        run = self(graphs.run, mixer)
        assert (run.counts["short_mixer"].paths, run.counts["short_mixer"].declined) == (ONCE, {})
        return run.outputs

    def check(self, mixer):
        outputs = self.taken(mixer)
        refuse(mixer_mismatch(mixer, outputs, mixer_reference(mixer), STRICT))
        return outputs

    def as_stock(self, mixer, **form):
        ours, stock = self(graphs.run_beside_stock, mixer, **form)
        refuse(mixer_mismatch(mixer, ours.outputs, stock.outputs, STRICT))
        refuse(ours.extras_mismatch(stock, STRICT))
        return ours.counts["short_mixer"]

    def assert_declined(self, reason, mixer, **form):
        counts = self.as_stock(mixer, **form)
        assert (counts.paths, [reason in each for each in counts.declined.elements()]) == ({}, [True]), counts


@pytest.fixture(params=[EMULATED.param(), GPU.param()])
def variant(request):
    return request.param


@pytest.fixture
def child(host, variant):
    return ShortChild(host, variant)


@pytest.mark.parametrize("n_token", [1, 2, 3, 4, 15, 16, 17, 33, 64])
def test_lengths(child, n_token):
    child.check(draw_mixer(small(n_token, n_seq=2), ids=(1, 0), norm=n_token % 2))


@pytest.mark.parametrize("d_state", [64, 96, 128, 256])
@pytest.mark.parametrize("head_dim", [32, 160, 256])
def test_sizes(child, head_dim, d_state):
    child.check(draw_mixer(small(9, head_dim=head_dim, d_state=d_state)))


@only_emulated
def test_the_narrowest_heads(child):
    child.check(draw_mixer(small(17, n_head=16, head_dim=8)))


@pytest.mark.parametrize("n_token", [1, 5])
@pytest.mark.parametrize("route", ROUTES)
def test_several_sequences(child, route, n_token):
    ids, first_cell = ROUTES[route]
    child.check(draw_mixer(small(n_token, n_seq=3), ids=ids, first_cell=first_cell, n_cell=5))


def test_more_sequences_than_a_block_has_threads(child):
    """The first is done before the last starts, and writes the cell that the last starts from."""
    shape = small(1, n_head=16, head_dim=16, n_seq=67)
    child.check(draw_mixer(shape, ids=[*range(66), 0]))


@pytest.mark.parametrize("n_token", [1, 2, 4, 18])
def test_snapshots(child, n_token):
    """After a rollback, a sequence starts from a snapshot that it, or another, is about to replace."""
    child.check(draw_mixer(small(n_token, n_snapshot=4), ids=[2 * 3 + 1], first_cell=1, n_cell=3))
    for ids in [(3 + 2, 1), (1, 3 + 1)]:
        child.check(draw_mixer(small(n_token, n_seq=2, n_snapshot=4), ids=ids, first_cell=1, n_cell=3))


def test_a_replayed_graph_follows_its_ids(child):
    """The host captures on the second run. No sequence is crossed until it replays."""
    routes = [(0, 1, 2), (0, 1, 2), (1, 2, 0), (3, 3, 3), (2, 0, 0), (0, 1, 2)]
    mixer = draw_mixer(small(1, n_seq=3), n_cell=4)
    outputs, counts = child(graphs.replay, mixer, routes)
    assert counts["short_mixer"].paths == {"recurrent": len(routes)}
    for ids, actual in zip(routes, outputs, strict=True):
        routed = replace(mixer, ids=np.array(ids, np.int32))
        refuse(mixer_mismatch(routed, actual, mixer_reference(routed), STRICT))
    assert all(map(np.array_equal, outputs[0], outputs[-1]))


def test_cells_that_are_not_read_may_hold_anything(child):
    mixer = draw_mixer(small(1), ids=[2], n_cell=3)
    clean = child.check(mixer)
    mixer.histories[:2] = mixer.states[:2] = np.nan
    for actual, wanted in zip(child.taken(mixer), clean, strict=True):
        np.testing.assert_array_equal(actual[0], wanted[0])


@pytest.mark.parametrize("name", INTERMEDIATES)
def test_an_intermediate_is_wanted(child, name):
    for form in EXPOSURES:
        child.assert_declined("intermediate", draw_mixer(small(2)), form=form, label=INTERMEDIATES[name])


@pytest.mark.parametrize("label", ["get_rows 0", "swiglu_split 0", "rms_norm 0"])
def test_a_wanted_gather_or_norm_stays_with_the_host(child, label):
    for form in EXPOSURES:
        assert child.as_stock(draw_mixer(small(2, n_seq=2), ids=(1, 0)), form=form, label=label).paths == ONCE


@pytest.mark.parametrize(("ids", "n_snapshot"), [([0], 1), ([1, 0], 1), ([1, 0], 3)])
def test_any_order_among_foreign_nodes(child, ids, n_snapshot):
    n_taken = Counter()
    for seed in range(60):
        shape = small((1, 3, 8)[seed % 3], n_seq=len(ids), n_snapshot=n_snapshot)
        print(f"seed {seed}")
        counts = child.as_stock(draw_mixer(shape, ids=ids, norm=seed % 4 > 0), form=graphs.Shuffled, seed=seed)
        n_taken[counts.paths.total()] += 1
    assert n_taken.keys() == {0, 1}


@only_emulated
def test_heads_that_the_kernel_lacks(child):
    child.assert_declined("head dim", draw_mixer(small(1, n_head=32, head_dim=4)))


def test_longer_sequences_are_not_its_own(child):
    counts = child.as_stock(draw_mixer(small(65)))
    assert (counts.paths, counts.declined) == ({}, {})


def test_it_can_be_turned_off(host, variant):
    counts = ShortChild(host, variant, GGML_SSD_SHORT_MIXER="off").as_stock(draw_mixer(small(1)))
    assert (counts.paths, counts.declined) == ({}, {})


def test_a_host_that_forks_streams(host, variant):
    ShortChild(host, variant, GGML_CUDA_GRAPH_OPT="1").assert_declined("GRAPH_OPT", draw_mixer(small(1)))
