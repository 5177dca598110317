"""A prompt's products on the emulated GPU, whose 8 SMs run four clusters. A plain product stands in for cuBLASLt."""

import numpy as np
import projection_graphs as graphs
import projection_handover as handover
import pytest
from host_process import EMULATED, Child
from projection_harness import refuse
from projection_neighbours import NORM, SCENES, several_types

from ggml_ssd.precision.products import beside_stock, projection_bound
from ggml_ssd.weight_types import FP8_PATHS, WEIGHT_TYPES, find_weight_type

Q5_0, Q8_0 = map(find_weight_type, ("q5_0", "q8_0"))
ENCODINGS = [
    ("wgmma", "q4_K"),
    ("int8", "q4_K"),
    ("cublas", "q6_K"),
    ("cublas", "bf16"),
    ("fp8-cublas", "f8_e4m3"),
    ("fp8-mma", "q4_0"),
]


@pytest.fixture
def check(host):
    def check(path, build, kind, *arguments, n_product=1, gain=1, **options):
        child = Child(host, EMULATED, GGML_SSD_PROJECTION=path, GGML_SSD_SKINNY="off", GGML_SSD_LOG="1")
        run = child(graphs.run, build, kind, arguments, gain * projection_bound(kind, path), **options)
        assert (run.counts.paths, run.counts.declined) == ({path: n_product}, {})
        refuse(run.fault)
        return run

    return check


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        pytest.param(path, kind, id=f"{path}-{kind.name}")
        for kind in WEIGHT_TYPES
        for path in kind.paths
        if path not in FP8_PATHS or kind.name in ("f16", "f8_e4m3", "q5_K")
    ],
)
def test_each_type_with_ragged_edges(check, path, kind):
    check(path, graphs.one_product, kind, 144, 288 + -288 % kind.column_unit, 21)


@pytest.mark.parametrize("shape", [(132, 4128, 20), (1284, 160, 250)], ids=["shared-tiles", "wide-tiles-in-two-waves"])
def test_clusters_share_the_tiles_and_repeat_their_bits(check, shape):
    assert len(set(check("wgmma", graphs.one_product, Q8_0, *shape, n_repeat=2).digests)) == 1


@pytest.mark.parametrize(("heights", "n_beside"), [((16, 32, 48), 1), ((772, 16), 0)], ids=["narrow", "one-is-wide"])
def test_narrow_products_run_side_by_side(check, heights, n_beside):
    run = check("wgmma", graphs.products_of_one_input, Q8_0, 2048, 20, *heights, n_product=len(heights), n_repeat=2)
    assert (run.n_beside, len(set(run.digests))) == (n_beside, 1)


@pytest.mark.parametrize(
    "shape", [(132, 2304, 20), (1156, 1024, 250)], ids=["shared-tiles", "a-shared-wave-of-wide-tiles"]
)
@pytest.mark.parametrize(("path", "name"), [("mma", "q6_K"), ("int8", "q4_K"), ("int8", "q8_0")])
def test_blocks_on_mma_sync_share_the_tiles_and_repeat_their_bits(check, path, name, shape):
    assert len(set(check(path, graphs.one_product, find_weight_type(name), *shape, n_repeat=2).digests)) == 1


@pytest.mark.parametrize("build", [graphs.zero_tokens, graphs.strided])
def test_int8_takes_tokens_of_zeros_and_tokens_with_gaps(check, build):
    check("int8", build, find_weight_type("q4_K"))


@pytest.mark.parametrize("size", [1, 30, 3000])
@pytest.mark.parametrize("name", ["q5_0", "q4_K"])
def test_int8_is_as_precise_as_stock_with_outlier_channels(check, name, size):
    run = check("int8", graphs.outliers, find_weight_type(name), size, with_stock=True)
    assert 0 < run.nmse <= beside_stock("int8") * run.stock_nmse


@pytest.mark.parametrize(("path", "name"), ENCODINGS)
def test_each_token_keeps_its_precision_beside_far_larger_ones(check, path, name):
    check(path, graphs.magnitudes, find_weight_type(name), list(range(-30, 31, 6)), by_token=True)


def test_products_on_two_paths_each_apply_their_norm(host):
    kinds = [Q5_0, find_weight_type("f16"), Q8_0, Q5_0]
    child = Child(host, EMULATED, GGML_SSD_PROJECTION="on", GGML_SSD_SKINNY="off", GGML_SSD_LOG="1")
    run = child(graphs.run, several_types, Q5_0, (20, kinds), projection_bound(Q5_0, "wgmma"))
    assert (run.counts.paths, run.folds, run.fault) == ({"wgmma": 3, "cublas": 1}, [NORM] * 4, None)


@pytest.mark.parametrize(("n_token", "name"), list(enumerate(SCENES, 30)))
@pytest.mark.parametrize("path", ["wgmma", "cublas", "int8"])
def test_neighbours(check, path, n_token, name):
    scene = SCENES[name]
    assert check(path, scene.build, Q5_0, n_token, n_product=len(scene.folds), gain=scene.gain).folds == scene.folds


@pytest.mark.parametrize(
    ("build", "arguments"),
    [(handover.mlp, (352, 200)), (handover.magnitudes, (np.linspace(-15, 15, 150),))],
    ids=["mlp", "magnitudes"],
)
def test_a_product_hands_over_the_next_ones_operands(check, build, arguments):
    assert check("wgmma", build, Q8_0, *arguments, n_product=2, gain=5, by_token=True).n_handover == 1
