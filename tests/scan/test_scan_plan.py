"""Plans are pure functions, so every card can be tested without one."""

import itertools
import re
from dataclasses import replace

import pytest

from ggml_ssd import plan
from ggml_ssd.ops import ArgumentError, Device, Shape, UnsupportedError
from ggml_ssd.ops.mamba2.problems import MODELS

KIB = 1024
CARDS = {
    "RTX 2080 Ti": Device(75, 68, 64 * KIB),
    "A100": Device(80, 108, 163 * KIB),
    "RTX 3080": Device(86, 68, 99 * KIB),
    "A40": Device(86, 84, 99 * KIB),
    "H100": Device(90, 132, 227 * KIB),
    "B200": Device(100, 148, 227 * KIB),
    "RTX 5080": Device(120, 84, 99 * KIB),
}
H100 = CARDS["H100"]
SM_COUNTS = [68, 84, 132, 148]
PRECISIONS = ["fast", "strict"]


def nano(n_token, **sizes):
    return Shape(*MODELS["nano-9b"], n_token, **sizes)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("card", CARDS)
def test_every_model_has_a_plan_on_every_card(card, precision):
    for sizes in MODELS.values():
        for n_token in (1, 65, 512, 8193, 1_000_000):
            chosen = plan(Shape(*sizes, n_token), CARDS[card], precision=precision)
            assert chosen.path in ("fused", "gemm")
            assert chosen.path in chosen.text
            assert chosen == plan(Shape(*sizes, n_token), CARDS[card], path=chosen.path, precision=precision)


@pytest.mark.parametrize("model", MODELS)
def test_every_model_is_fused_on_an_h100(model):
    assert {plan(Shape(*MODELS[model], n_token), H100).path for n_token in (65, 128, 2048, 8192)} == {"fused"}


@pytest.mark.parametrize("card", [name for name, device in CARDS.items() if device.compute_capability >= 80])
def test_the_9b_is_fused_from_ampere_on(card):
    assert plan(nano(2048), CARDS[card]).path == "fused"


def test_fused_mma_is_the_form_of_other_cards():
    native, portable = (plan(nano(2048), H100, path=path) for path in ("fused", "fused-mma"))
    assert (portable.path, portable.scratch_bytes) == ("fused", native.scratch_bytes)
    assert "TMA" in native.text
    assert "mma.sync, cp.async" in portable.text
    assert plan(nano(2048), CARDS["A100"], path="fused-mma") == plan(nano(2048), CARDS["A100"])


def test_tma_moves_x_and_y_on_hopper_where_every_chunk_but_the_last_is_whole():
    def is_by_tma(shape, card=H100, **options):
        return "x and y by TMA" in plan(shape, card, **options).text

    assert is_by_tma(nano(2000))
    assert is_by_tma(replace(nano(100), n_seq=3))
    assert not is_by_tma(replace(nano(2000), n_snapshot=2))
    assert not is_by_tma(replace(nano(2000), ragged=True))
    assert not is_by_tma(nano(2000), precision="strict")
    assert not is_by_tma(nano(2000), path="fused-mma")
    assert not is_by_tma(nano(2000), Device(120, 170, 99 * KIB))


def test_strict_takes_gemm_at_the_widest_state():
    shape = Shape(*MODELS["falcon-h1-7b"], 512)
    assert plan(shape, H100, precision="strict").path == "gemm"
    with pytest.raises(UnsupportedError, match="strict"):
        plan(shape, H100, path="fused", precision="strict")


def blocks(shape, n_sm):
    found = re.search(r"(\d+) blocks of (\d+) channels", plan(shape, Device(90, n_sm, 227 * KIB)).text)
    return int(found[1]), int(found[2])


@pytest.mark.parametrize(
    ("model", "widths"),
    [
        ("nano-9b", [80, 80, 80, 80]),
        ("mamba2-2.7b", [64, 64, 64, 64]),
        ("mamba2-130m", [64, 64, 64, 64]),
        ("falcon-h1-7b", [64, 64, 32, 32]),
    ],
)
def test_heads_are_split_where_sms_would_idle(model, widths):
    assert [blocks(Shape(*MODELS[model], 2048), n_sm)[1] for n_sm in SM_COUNTS] == widths


@pytest.mark.parametrize(
    ("model", "relays"),
    [("nano-9b", []), ("mamba2-2.7b", []), ("nano-30b", [132, 148]), ("mamba2-130m", SM_COUNTS)],
)
def test_a_long_sequence_is_a_relay_where_sms_would_idle(model, relays):
    def is_relay(n_sm, *sizes):
        return "relay" in plan(Shape(*MODELS[model], *sizes), Device(90, n_sm, 227 * KIB)).text

    assert [n_sm for n_sm in SM_COUNTS if is_relay(n_sm, 2048)] == relays
    assert not is_relay(132, 128)
    assert not is_relay(132, 2048, 1, 2)  # with snapshots


@pytest.mark.parametrize("n_sm", SM_COUNTS)
@pytest.mark.parametrize("n_token", [65, 128, 512, 8192])
def test_a_split_covers_each_channel_once_and_adds_no_wave(n_token, n_sm):
    for (n_head, head_dim, *rest), n_seq in itertools.product(MODELS.values(), (1, 3)):
        n_block, width = blocks(Shape(n_head, head_dim, *rest, n_token, n_seq), n_sm)
        assert n_block * width == n_seq * n_head * head_dim
        fewest = n_seq * n_head * -(-head_dim // 80)
        assert -(-n_block // n_sm) == -(-fewest // n_sm)


@pytest.mark.parametrize(("head_dim", "d_state"), [(24, 128), (64, 16), (80, 100), (64, 512)])
def test_other_shapes_take_gemm(head_dim, d_state):
    shape = Shape(8, head_dim, 2, d_state, 512)
    assert plan(shape, H100).path == "gemm"
    with pytest.raises(UnsupportedError, match=r"head.dim|d_state"):
        plan(shape, H100, path="fused")


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("path", ["auto", "gemm"])
@pytest.mark.parametrize("card", CARDS)
def test_scratch_of_the_9b_stays_under_55_mb(card, path, precision):
    shapes = [nano(n_token) for n_token in (*range(65, 8192, 127), 8192)]
    shapes += [nano(8192 // n_seq, n_seq=n_seq, n_snapshot=k) for n_seq in (1, 2, 8, 64, 126) for k in (1, 4)]
    sizes = {shape: plan(shape, CARDS[card], path=path, precision=precision).scratch_bytes for shape in shapes}
    largest = max(shapes, key=sizes.get)
    assert 0 < sizes[largest] < 55e6, largest


@pytest.mark.parametrize("path", ["auto", "fused", "fused-mma", "gemm"])
@pytest.mark.parametrize("capability", [52, 61, 70])
def test_cards_before_turing_are_refused(capability, path):
    with pytest.raises(UnsupportedError):
        plan(nano(512), Device(capability, 80, 96 * KIB), path=path)


def test_the_cpu_has_its_own_path():
    assert plan(nano(512), Device.cpu(4)).path == "cpu"
    for device, path in (*((Device.cpu(4), path) for path in ("fused", "fused-mma", "gemm")), (H100, "cpu")):
        with pytest.raises(UnsupportedError):
            plan(nano(512), device, path=path)


def test_groups_must_divide_heads():
    with pytest.raises(ArgumentError, match="n_group"):
        plan(Shape(8, 64, 3, 128, 512), H100)


@pytest.mark.parametrize("size", [0, -1, 2**31, 1.5])
def test_sizes_must_fit_the_c_api(size):
    with pytest.raises(ArgumentError, match=r"^head_dim"):
        Shape(8, size, 2, 128, 512)
