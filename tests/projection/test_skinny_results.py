"""Skinny products among other nodes, on the emulated GPU and on a real one. tools/gpu-check has each type and size."""

import projection_graphs as graphs
import pytest
from host_process import CPU, EMULATED, GPU, Child
from projection_harness import refuse
from projection_neighbours import GATE, NORM, RESIDUAL, SCENES, WIDTH, beside_nan, gated_mlp, several_types, two_sums

from ggml_ssd.check.command import find_card
from ggml_ssd.explain import CARDS
from ggml_ssd.ops.linear.spec import skinny_path
from ggml_ssd.precision.products import PEER_PROJECTION, projection_bound
from ggml_ssd.spec.jobs import HOPPER, Card
from ggml_ssd.weight_types import EXACT_TYPES, NVFP4, SKINNY_TYPES, find_weight_type

Q5_0, Q4_K, Q6_K, F16 = map(find_weight_type, ("q5_0", "q4_K", "q6_K", "f16"))


@pytest.fixture(params=[EMULATED.param(), GPU.param()])
def run(request, host):
    child = Child(host, request.param, GGML_SSD_SKINNY="on", GGML_SSD_LOG="1")

    def run(build, kind, *arguments, bound=None, **options):
        found = child(
            graphs.run, build, kind, arguments, bound or projection_bound(kind, "mma"), rule="skinny", **options
        )
        refuse(found.fault)
        return found

    run.card = find_card("cuda") if request.param.on_gpu else Card("H100", HOPPER)
    return run


@pytest.mark.parametrize(("n_token", "name"), list(enumerate(SCENES, 9)))
def test_neighbours(run, n_token, name):
    scene = SCENES[name]
    found = run(scene.build, Q5_0, n_token, bound=scene.gain * projection_bound(Q5_0, "mma"))
    path = skinny_path(run.card, 6432 if name == "norm_of_long_rows" else WIDTH, n_token)
    assert (found.counts.paths, found.counts.declined, found.folds) == ({path: len(scene.folds)}, {}, scene.folds)


@pytest.mark.parametrize("n_token", [1, 5])
@pytest.mark.parametrize("name", SCENES)
def test_neighbours_of_one_launch(run, name, n_token):
    scene = SCENES[name]
    found = run(scene.build, Q5_0, n_token, bound=scene.gain * projection_bound(Q5_0, "mma"))
    assert (found.counts.paths.total(), found.counts.declined) == (len(scene.folds), {})


@pytest.mark.parametrize(
    ("n_token", "twist", "folds"),
    [
        (2, None, [f"{NORM}, with up and the gate", RESIDUAL]),
        (3, "up first", [f"{NORM}, with up and the gate", RESIDUAL]),
        (4, "the gate is an output", [NORM, NORM, f"{GATE}, {RESIDUAL}"]),
        (6, "two types", [NORM, NORM, f"{GATE}, {RESIDUAL}"]),
    ],
)
@pytest.mark.parametrize(("more_tokens", "path"), [(0, "few"), (8, "batch")])
def test_a_gate_and_up_are_paired(run, n_token, twist, folds, more_tokens, path):
    found = run(gated_mlp, Q5_0, n_token + more_tokens, twist, bound=5 * projection_bound(Q5_0, path))
    assert (found.counts.paths, found.folds) == ({path: 3}, folds)


@pytest.mark.parametrize("variant", [EMULATED.param(), GPU.param()])
def test_the_host_is_given_no_matrix_that_it_would_read_past(host, variant):
    child = Child(host, variant, GGML_SSD_SKINNY="on", GGML_SSD_LOG="1")
    assert [child(graphs.layouts_checked, Q4_K, n_row) for n_row in (7, 8, 9)] == [0, 1, 1]


def test_a_token_of_nan_spoils_no_other(run):
    for kind in (Q5_0, Q4_K, Q6_K):
        assert run(beside_nan, kind, 3).counts.paths == {"few": 1}
        assert run(beside_nan, kind, 10).counts.paths == {"batch": 1}


@pytest.mark.parametrize("kind", [Q5_0, NVFP4], ids=lambda kind: kind.name)
@pytest.mark.parametrize(
    ("n_token", "place", "factor", "folds"),
    [
        (1, "first", None, ", with a last sum"),
        (2, "second", None, ", with a last sum"),
        (3, "apart", 0.25, ", times a factor, with a last sum"),
        (4, "output", None, ""),
        (5, "output", 0.25, ""),
        (9, "first", None, ", with a last sum"),
        (17, "second", 0.25, ", times a factor, with a last sum"),
    ],
)
def test_a_scale_a_factor_and_two_sums(run, kind, n_token, place, factor, folds):
    assert run(two_sums, kind, n_token, place, factor).folds == [f"with a residual{folds}"]


@pytest.mark.parametrize("kind", SKINNY_TYPES, ids=lambda kind: kind.name)
@pytest.mark.parametrize(("n_token", "path"), [(1, "matvec"), (2, "few"), (9, "batch")])
def test_it_is_more_precise_than_stock_and_repeats_under_replay(run, kind, n_token, path):
    found = run(graphs.one_product, kind, 40, 2048, n_token, with_stock=True, n_repeat=3)
    assert (found.counts.paths, len(set(found.digests))) == ({path: 1}, 1)
    assert found.nmse <= found.stock_nmse


@pytest.mark.parametrize("kind", [Q5_0, Q4_K, Q6_K, NVFP4], ids=lambda kind: kind.name)
def test_tokens_of_any_magnitude(run, kind):
    for step, path in ((10, "few"), (6, "batch")):
        assert run(graphs.magnitudes, kind, list(range(-30, 31, step)), by_token=True).counts.paths == {path: 1}
    for exponent in (-30, 30):
        assert run(graphs.magnitudes, kind, [exponent]).counts.paths == {"matvec": 1}


@pytest.mark.parametrize(("shape", "paths"), [((1, 8), {}), ((8, 1), {"mma": 1})], ids=["tokens", "sequences"])
def test_a_small_product_pays_where_the_host_would_read_it_for_each_sequence(host, shape, paths):
    described = Child(host, CPU, GGML_SSD_EXPLAIN=str(CARDS["h100"]), GGML_SSD_SKINNY="auto")
    assert described(graphs.run, graphs.few_sequences, Q5_0, shape, 1, rule="skinny").counts.paths == paths


@pytest.mark.parametrize(("n_row", "paths"), [(4096, {}), (65536, {"few": 1})])
def test_a_lone_product_of_a_drafts_tokens_pays_once_it_is_as_large_as_an_output_layer(host, n_row, paths):
    described = Child(host, CPU, GGML_SSD_EXPLAIN=str(CARDS["h100"]), GGML_SSD_SKINNY="auto")
    assert described(graphs.run, graphs.one_product, Q6_K, (n_row, 2048, 4), 1, rule="skinny").counts.paths == paths


@pytest.mark.parametrize("kind", EXACT_TYPES, ids=lambda kind: kind.name)
def test_weights_that_are_not_quantized_get_whole_activations(run, kind):
    bound = projection_bound(kind, "few")
    for exponents in ([0], list(range(-30, 31, 10))):
        assert run(graphs.magnitudes, kind, exponents, by_token=True, bound=bound).counts.paths == {"few": 1}
    assert run(beside_nan, kind, 3, bound=bound).counts.paths == {"few": 1}


def test_exact_weights_share_a_launch_only_with_each_other(run):
    assert run(several_types, Q5_0, 3, [Q5_0, *EXACT_TYPES, Q4_K]).counts.paths == {"few": 5}


def test_a_matvec_goes_round_its_ring(run):
    assert run(graphs.one_product, Q5_0, 2200, 4096, 1).counts.paths == {"matvec": 1}


@pytest.mark.parametrize(
    ("card", "blocks_on_sm"), [("a100", 1), ("rtx-3090", 1), ("rtx-4090", 1), ("h100", 2), ("rtx-5090", 2)]
)
def test_a_matvecs_ring_is_sized_from_the_card(host, card, blocks_on_sm):
    """Two blocks share an SM only where launches overlap. One must then fit beside attention's, which takes half."""
    described = Child(host, CPU, GGML_SSD_EXPLAIN=str(CARDS[card]), GGML_SSD_SKINNY="on", GGML_SSD_LOG="1")
    plans = described(graphs.matvec_plans, [Q4_K, Q6_K, find_weight_type("q8_0")], 6144, [4096, 5120])
    share = CARDS[card].shared_bytes // blocks_on_sm - 1024 * (blocks_on_sm - 1)
    assert len(plans) == 6
    for n_byte, n_stage, n_early in plans:
        assert 0.7 * share < n_byte <= share
        assert n_stage >= 2
        assert n_early >= 1


def test_a_paired_matvec_goes_round_its_ring(run):
    found = run(graphs.gate_and_up, Q5_0, 1100, 4128, bound=5 * projection_bound(Q5_0, "matvec"))
    assert (found.counts.paths, found.folds) == ({"matvec": 2}, ["with up and the gate"])


@pytest.mark.parametrize(
    ("n_row", "n_column"),
    [(1100, 512), (4200, 512), (30000, 256), (900, 16384)],
    ids=["partials-in-the-block", "in-scratch", "gathered-in-parts", "of-many-splits"],
)
def test_few_tokens_go_round_their_ring_and_end_in_several_rounds(run, n_row, n_column):
    assert run(graphs.one_product, Q4_K, n_row, n_column, 8).counts.paths == {"few": 1}


def test_a_batch_goes_round_its_rings_with_several_tiles_in_a_block(run):
    assert run(graphs.one_product, Q4_K, 4200, 1024, 9).counts.paths == {"batch": 1}


def test_tokens_of_zeros(run):
    assert run(graphs.zero_tokens, Q5_0).counts.paths == {skinny_path(run.card, 2048, 40): 1}


@pytest.mark.parametrize("n_more", [0, 4])
def test_a_batch_is_encoded_in_both_orders_for_each_launch_that_needs_them(run, n_more):
    kinds = [Q5_0] * n_more + [Q4_K, Q5_0, Q6_K]
    assert run(several_types, Q4_K, 12, kinds).counts.paths == {"batch": len(kinds)}


@pytest.mark.parametrize(
    ("kind", "shape", "reason"),
    [
        (Q5_0, (32, 64, 128), None),
        (Q5_0, (16, 32800, 1), "longer than 32768"),
        (F16, (32, 64, 1), "no kernel"),
        (F16, (32, 512, 9), "no kernel"),
    ],
    ids=["128-tokens", "long-rows", "short-f16", "9-tokens-of-f16"],
)
def test_what_is_left_to_the_host(run, kind, shape, reason):
    found = run(graphs.one_product, kind, *shape, bound=PEER_PROJECTION, with_stock=True)
    assert (found.counts.paths, found.digests) == ({}, [found.stock_digest])
    assert [reason in each for each in found.counts.declined] == [True] * bool(reason)
