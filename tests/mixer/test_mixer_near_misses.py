"""Graphs that are almost a mixer. The rule declines, the scan is taken alone, and every result is stock's."""

from collections import Counter

import mixer_graphs as graphs
import pytest
from host_process import CPU, Variant
from mixer_harness import EXPOSURES, INTERMEDIATES, MixerChild, small

from ggml_ssd.ops.mamba2.mixer import draw_mixer


@pytest.fixture(params=[CPU.param(), Variant("auto").param()])
def variant(request):
    """The rule is the same for every kernel."""
    return request.param


def test_the_graph_that_they_depart_from_is_taken(child):
    assert child.as_stock(draw_mixer(small())).paths == {child.variant.path: 1}


@pytest.mark.parametrize("name", INTERMEDIATES)
def test_an_intermediate_is_wanted(child, name):
    for form in EXPOSURES:
        child.assert_declined("intermediate", draw_mixer(small()), form=form, label=INTERMEDIATES[name])


@pytest.mark.parametrize("label", ["swiglu_split 0", "rms_norm 0"])
def test_a_wanted_result_leaves_the_norm_to_the_host(child, label):
    for form in EXPOSURES:
        assert child.as_stock(draw_mixer(small()), form=form, label=label).paths == {child.variant.path: 1}


@pytest.mark.parametrize(
    ("usual", "other", "reason"), [("silu", "gelu", "SiLU"), ("swiglu_split", "geglu_split", "SwiGLU")]
)
def test_another_activation(child, usual, other, reason):
    child.assert_declined(reason, draw_mixer(small()), form=graphs.WithOtherOp, usual=usual, other=other)


@pytest.mark.parametrize("width", [3, 5])
def test_another_convolution_width(child, width):
    child.assert_declined("4 wide", draw_mixer(small(), conv_width=width))


def test_unaligned_rows(child):
    child.assert_declined("aligned", draw_mixer(small(n_head=6)))
    child.assert_declined("aligned", draw_mixer(small()), form=graphs.Shifted)


@pytest.mark.parametrize(
    ("labels", "victim"),
    [(["concat 0"], "get_rows 0"), (["concat 0", "cont 0", "cont 1"], "scale 0")],
    ids=["history", "projection"],
)
def test_a_foreign_node_reuses_an_input(child, labels, victim):
    child.assert_declined("memory", draw_mixer(small()), form=graphs.WithIntruder, labels=labels, victim=victim)


@pytest.mark.parametrize("n_snapshot", [1, 3])
@pytest.mark.parametrize("ids", [[0], [1, 0]], ids=["one-sequence", "two"])
def test_any_order_among_foreign_nodes(host, variant, ids, n_snapshot):
    """The short mixer would take some orders that this rule declines."""
    child = MixerChild(host, variant, GGML_SSD_SHORT_MIXER="off")
    n_taken = Counter()
    for seed in range(60):
        shape = small((8, 40, 100)[seed % 3], n_seq=len(ids), n_snapshot=n_snapshot)
        print(f"seed {seed}")
        counts = child.as_stock(draw_mixer(shape, ids=ids, norm=seed % 4 > 0), form=graphs.Shuffled, seed=seed)
        n_taken[counts.paths.total()] += 1
    assert n_taken.keys() == {0, 1}


def test_the_setting_turns_it_off(host, variant):
    MixerChild(host, variant, GGML_SSD_MIXER="0").assert_declined("GGML_SSD_MIXER", draw_mixer(small()))


@pytest.mark.gpu
def test_the_gemm_path_has_none(host):
    MixerChild(host, Variant("gemm")).assert_declined("gemm", draw_mixer(small()))
