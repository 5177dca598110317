"""The planner, which needs no GPU."""

import itertools
import math

import pytest

from ggml_ssd import plan_attention
from ggml_ssd.ops import ArgumentError, AttentionCosts, AttentionShape, Device, UnsupportedError

PUBLISHED = AttentionCosts(block=21, combine_wave=0.1, combine_floor=0.35)

# From cudnn-frontend's pull request 1100: sequences, heads, KV heads, queries and keys; the units; the split by SMs.
PUBLISHED_CHOICES = [
    ((8, 32, 8, 64, 4096), 128, {68: 1, 84: 1, 132: 1, 148: 1}),
    ((8, 32, 8, 16, 4096), 64, {68: 1, 84: 1, 132: 2, 148: 2}),
    ((1, 16, 2, 1, 32768), 2, {68: 32, 84: 32, 132: 32, 148: 32}),
    ((1, 64, 4, 1, 4096), 4, {68: 8, 84: 8, 132: 8, 148: 8}),
    ((1, 64, 4, 1, 32768), 4, {148: 32}),
    ((4, 64, 4, 1, 4096), 16, {148: 8}),
    ((8, 64, 4, 1, 4096), 32, {148: 4}),
]


def card(n_sm=132, compute_capability=90, shared_kib=227):
    return Device(compute_capability, n_sm, shared_kib * 1024)


def plan(*sizes, n_sm=132, n_split=None, costs=PUBLISHED, **flags):
    return plan_attention(AttentionShape(*sizes, **flags), card(n_sm), n_split=n_split, costs=costs)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("sizes", "n_unit", "splits"), PUBLISHED_CHOICES, ids=str)
def test_published_choices(sizes, n_unit, splits, causal):
    n_seq, n_head, n_kv_head, n_query, n_key = sizes
    plans = {n_sm: plan(n_head, n_kv_head, n_key, n_query, n_seq, causal=causal, n_sm=n_sm) for n_sm in splits}
    assert {n_sm: chosen.n_split for n_sm, chosen in plans.items()} == splits
    assert {(chosen.n_unit, chosen.longest_first) for chosen in plans.values()} == {(n_unit, False)}


def test_an_unsplit_launch_pays_for_no_combine():
    dear = AttentionCosts(21, 1e6, 1e6)
    chosen = plan(32, 8, 4096, costs=dear)
    assert (chosen.n_split, chosen.cost, chosen.scratch_bytes) == (1, 32 + 21, 0)


def test_a_lone_combine_block_pays_the_floor():
    assert plan(64, 4, 4096, n_split=8).cost == pytest.approx(4 + 21 + 8 * 0.35)
    assert plan(64, 4, 4096, costs=AttentionCosts(21, 0.1, 0)).n_split == 16  # where the floor makes it 8


def test_many_rows_pay_for_their_waves_of_combining():
    assert plan(32, 8, 4096, 16, 8, n_split=2).cost == pytest.approx(16 + 21 + 2 * 0.1 * math.ceil(4096 / 132))


def test_a_tie_goes_to_the_smaller_split():
    costs = AttentionCosts(0, 0, 1)
    assert plan(4, 1, 4096, n_split=4, costs=costs).cost == plan(4, 1, 4096, n_split=8, costs=costs).cost == 12
    assert plan(4, 1, 4096, costs=costs).n_split == 4


@pytest.mark.parametrize(("least", "splits"), [((), [1, 1, 1, 2, 2, 4]), ((1,), [1, 1, 2, 4, 4, 8])])
def test_a_split_leaves_each_block_its_tiles(least, splits):
    free = AttentionCosts(0, 0, 0, *least)
    assert [plan(4, 1, n_key, costs=free).n_split for n_key in (0, 1, 384, 385, 896, 897)] == splits


def test_the_choice_is_the_cheapest_by_the_model():
    grid = itertools.product((1, 3, 40), (1, 8), (1, 5), (100, 5000, 1 << 18), (8, 68, 128, 132))
    for (n_seq, n_kv_head, n_query, n_key, n_sm), costs in itertools.product(
        grid, [PUBLISHED, AttentionCosts(0, 0, 0)]
    ):
        n_tile, n_row = math.ceil(n_key / 128), n_seq * n_query * 12 * n_kv_head
        combine = max(costs.combine_wave * math.ceil(n_row / n_sm), costs.combine_floor)
        cost = {
            s: math.ceil(n_seq * n_kv_head * s / n_sm) * (math.ceil(n_tile / s) + costs.block) + (s > 1) * s * combine
            for s in (1 << power for power in range((n_sm - 1).bit_length() + 1))
            if s <= max(n_tile / 2, 1)
        }
        chosen = plan(12 * n_kv_head, n_kv_head, n_key, n_query, n_seq, n_sm=n_sm, costs=costs)
        assert (chosen.n_split, chosen.cost) == (min(cost, key=cost.get), pytest.approx(min(cost.values()))), chosen


def test_with_any_split_the_choice_is_the_cheapest_of_all():
    costs = AttentionCosts(3, 0.01, 0.02, any_split=True)
    chosen_splits = set()
    for n_seq, n_query, n_key, n_sm in itertools.product((1, 3, 40), (1, 2, 5), (100, 5000, 1 << 18), (8, 68, 132)):
        chosen = plan(24, 2, n_key, n_query, n_seq, n_sm=n_sm, costs=costs)
        step, combine = chosen.tile_rows, max(0.01 * math.ceil(n_seq * n_query * 24 / n_sm), 0.02)
        cost = {}
        for s in range(1, min(max(n_key // 64, 1), 2 * n_sm - 1) + 1):
            waves, used = 2 * n_seq * s / n_sm, math.ceil(n_key / s / step) * step / 128
            tiles = (used + math.ceil(used)) / 2 * (1 + (step <= 32) * (waves / math.ceil(waves)) ** 4 / 4)
            cost[s] = math.ceil(waves) * (tiles + 3) + (s > 1) * (s if s <= 64 else math.ceil(s / 64) * 64) * combine
        assert (chosen.n_split, chosen.cost) == (min(cost, key=cost.get), pytest.approx(min(cost.values()))), chosen
        chosen_splits.add(chosen.n_split)
    assert any(split & (split - 1) for split in chosen_splits)


def test_the_librarys_constants_fill_the_card_with_a_batch_of_three():
    assert plan(32, 8, 32768, 1, 3, costs=None).n_split in (5, 11)  # one wave or two; 4 would idle 36 SMs


def test_two_more_blocks_are_not_worth_a_second_pass_of_the_combine():
    assert plan(32, 2, 1 << 17, costs=None).n_split == 64


def test_narrow_tiles_leave_some_sms_idle_to_fill_their_slots():
    assert plan(32, 8, 7168, costs=None).n_split == 14  # 512 keys each; 16 blocks would have 448


def test_a_window_is_planned_as_the_keys_that_it_holds():
    assert plan(16, 2, 1 << 17, causal=True, window=1024).cost == plan(16, 2, 1024, causal=True).cost


@pytest.mark.parametrize("n_split", [1, 2, 3, 33, 1024])
def test_a_callers_split_is_honoured(n_split):
    chosen = plan(32, 8, 300, n_split=n_split)
    assert chosen.n_split == n_split
    assert f"split {n_split}," in str(chosen)
    assert (chosen.scratch_bytes >= 32 * n_split * 128 * 4) if n_split > 1 else (chosen.scratch_bytes == 0)


@pytest.mark.parametrize("group", [1, 4, 5, 12, 16, 200])
def test_the_tile_is_the_least_that_holds_the_rows(group):
    for n_query in range(1, 140):
        n_row, chosen = n_query * group, plan(2 * group, 2, 4096, n_query, 3)
        assert chosen.tile_rows == next((rows for rows in (16, 32, 64) if rows >= n_row), 128)
        assert chosen.n_unit == 3 * 2 * math.ceil(n_row / 128)


def test_longest_first_needs_a_causal_unit_of_over_512_rows():
    orders = {
        (n_query, causal): plan(8, 2, 4096, n_query, causal=causal).longest_first
        for n_query, causal in itertools.product((1, 128, 129), (False, True))
    }
    assert [case for case, longest_first in orders.items() if longest_first] == [(129, True)]


@pytest.mark.parametrize("device", [card(40, 75, 64), card(80, 70, 96), Device.cpu(4)], ids=["turing", "volta", "cpu"])
def test_devices_before_ampere_are_unsupported(device):
    with pytest.raises(UnsupportedError, match="Ampere"):
        plan_attention(AttentionShape(32, 8, 4096), device)


@pytest.mark.parametrize("device", [card(108, 80, 163), card(84, 86, 99), card(170, 120, 99)], ids=str)
def test_later_cards_split_a_long_decode_with_the_librarys_constants(device):
    assert plan_attention(AttentionShape(32, 2, 1 << 17), device).n_split >= 16


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("n_head", lambda: plan(0, 1, 128)),
        ("n_kv_head", lambda: plan(9, 2, 128)),
        ("n_key", lambda: plan(8, 2, 2**32 + 128)),
        ("n_query", lambda: plan(8, 2, 128, 1.5)),
        ("window", lambda: plan(8, 2, 128, window=4)),
        ("n_split", lambda: plan(8, 2, 128, n_split=0)),
        ("n_split", lambda: plan(8, 2, 128, n_split=1025)),
        ("costs", lambda: plan(8, 2, 128, costs=(21, 0.1, 0.35))),
        ("block", lambda: AttentionCosts(-1, 0, 0)),
        ("combine_floor", lambda: AttentionCosts(1, 0, math.nan)),
        ("least_tiles", lambda: AttentionCosts(1, 0, 0, 0)),
        ("any_split", lambda: AttentionCosts(1, 0, 0, any_split="yes")),
        ("device", lambda: plan(8, 2, 128, n_sm=0)),
    ],
)
def test_a_bad_argument_is_named(name, call):
    with pytest.raises(ArgumentError, match=f"^{name}: "):
        call()
