"""With few heads a plan gives each block 16 channels. Only a full GPU runs the wider blocks, and wgmma."""

import pytest
from host_process import Variant
from mixer_harness import GPU_VARIANTS, MixerChild, usual

from ggml_ssd.ops import Device, plan
from ggml_ssd.ops.mamba2.mixer import draw_mixer
from ggml_ssd.ops.mamba2.problems import VALUE_RANGES

each_engine = pytest.mark.parametrize("head_dim", [64, 80])


@pytest.fixture(params=[variant.param() for variant in GPU_VARIANTS])
def variant(request):
    return request.param


def full(n_token, **sizes):
    return usual(n_token, **{"n_head": 96} | sizes)


@pytest.mark.gpu
def test_hoppers_own_forms_run(host, capfd):
    """This child starts here, so its log is this test's."""
    if Device.cuda().compute_capability != 90:
        pytest.skip("other cards have one form")
    child = MixerChild(host, Variant("auto"), GGML_SSD_LOG="1")
    for head_dim, form in ((64, "warp-specialised"), (80, "x and y by TMA")):
        for n_token, n_seq in ((2, 1), (330, 1), (129, 2)):
            child.check(draw_mixer(full(n_token, n_head=128, head_dim=head_dim, n_seq=n_seq)))
            assert form in capfd.readouterr().err


@pytest.mark.parametrize("sizes", [(32, 128), (48, 128), (64, 64), (64, 96), (128, 256)], ids=str)
def test_sizes(child, sizes):
    head_dim, d_state = sizes
    if d_state == 256 and child.variant.precision == "strict":
        pytest.skip("this precision has no such kernel")
    child.check(draw_mixer(full(150, n_head=96 if head_dim < 128 else 48, head_dim=head_dim, d_state=d_state)))


@each_engine
@pytest.mark.parametrize("values", VALUE_RANGES)
def test_hard_inputs(child, values, head_dim):
    child.check_in_two_steps(draw_mixer(full(200, head_dim=head_dim), VALUE_RANGES[values]))


@each_engine
@pytest.mark.parametrize("n_token", [2, 65])
def test_sequences_and_snapshots(child, n_token, head_dim):
    child.check(draw_mixer(full(n_token, head_dim=head_dim, n_snapshot=3), ids=[2]))
    child.check(draw_mixer(full(n_token, head_dim=head_dim, n_seq=2, n_snapshot=2), ids=(3, 0)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("path", "precision", "with_preparers"),
    [("fused", "fast", [80]), ("fused", "strict", [64, 80]), ("fused-mma", "fast", [])],
    ids=["fast", "strict", "mma"],
)
def test_prepared_beside_the_scan(host, capfd, path, precision, with_preparers):
    """Each case starts its own child, to read its log. Preparers need TMA, and pairs of warps have none."""
    is_h100 = (Device.cuda().compute_capability, Device.cuda().n_processor) == (90, 132)
    child = MixerChild(host, Variant(path, precision), GGML_SSD_LOG="1")
    for head_dim in (64, 80):
        shape = full(1100, n_head=72, head_dim=head_dim, n_group=8)
        child.check(draw_mixer(shape))
        if is_h100:
            assert ("prepared on" in capfd.readouterr().err) == (head_dim in with_preparers)
        child.check_repeats(draw_mixer(shape, ids=[1], n_cell=2), 1000)


@each_engine
def test_1000_runs_give_the_same_bits(child, head_dim):
    child.check_repeats(draw_mixer(full(200, n_head=64, head_dim=head_dim), ids=[1], n_cell=2), 1000)


@pytest.mark.parametrize("variant", [Variant("auto").param(), Variant("fused-mma", "strict").param()])
@pytest.mark.parametrize("ids", [[0], [1, 0]], ids=["one-sequence", "two"])
def test_a_prompt_of_several_segments(child, ids):
    """So many groups fill the scratch early. The state passes from segment to segment through the cache."""
    shape = usual(3100 // len(ids), n_head=32, head_dim=16, n_group=32, n_seq=len(ids))
    assert "segments" in plan(shape, Device.cuda()).text
    child.check(draw_mixer(shape, ids=ids))
