"""The rule's verdicts on small graphs, for an H100 that is only described."""

import projection_graphs as graphs
import pytest
from host_process import CPU, Child
from projection_neighbours import SCENES, with_precision

from ggml_ssd.explain import CARDS
from ggml_ssd.weight_types import BF16, F8_E4M3, WEIGHT_TYPES, find_weight_type

Q8_0, F16 = map(find_weight_type, ("q8_0", "f16"))
PRECISION_F32, PRECISION_F16, PRECISION_Q8 = 10, 20, 30


def described(host, setting="on", **settings):
    card = str(CARDS["h100"])
    child = Child(host, CPU, GGML_SSD_EXPLAIN=card, GGML_SSD_PROJECTION=setting, GGML_SSD_LOG="1", **settings)
    return lambda build, kind, *arguments: child(graphs.run, build, kind, arguments, 0)


@pytest.mark.parametrize("name", SCENES)
@pytest.mark.parametrize(("path", "kind"), [("wgmma", Q8_0), ("fp8-cublas", F8_E4M3)], ids=["q8_0", "f8"])
def test_what_is_folded_in(host, path, kind, name):
    scene = SCENES[name]
    run = described(host)(scene.build, kind, scene.n_token)
    assert (run.counts.paths, run.counts.declined, run.folds) == ({path: len(scene.folds)}, {}, scene.folds)


@pytest.mark.parametrize(("kind", "path"), [(F16, None), (BF16, None), (F8_E4M3, None), (Q8_0, "wgmma")], ids=str)
def test_a_node_that_asks_for_f32(host, kind, path):
    counts = described(host, "fp8-mma")(with_precision, kind, {"sums": PRECISION_F32}).counts
    assert (counts.paths, counts.declined) == (({path: 1}, {}) if path else ({}, {"the node asks for F32": 1}))


@pytest.mark.parametrize(("least", "path"), [(PRECISION_F16, "wgmma"), (PRECISION_Q8, "int8")])
def test_int8_gives_way_to_a_node_that_asks_for_finer_activations(host, least, path):
    assert described(host, "int8")(with_precision, Q8_0, {"activations": least}).counts.paths == {path: 1}


def test_the_types_with_an_int8_kernel_are_those_that_python_lists(host):
    counts = {kind: described(host, "int8")(graphs.one_product, kind, 16, 256, 130).counts for kind in WEIGHT_TYPES}
    assert [kind for kind in counts if "int8" in counts[kind].paths] == [kind for kind in counts if kind.suits_int8]
    assert counts[find_weight_type("q4_1")].declined == {"the int8 path has no kernel for its type of weights": 1}


@pytest.mark.parametrize(("value", "is_taken"), [("f32", False), ("FP32", False), ("f16", True)])
def test_a_user_who_asks_for_f32(host, value, is_taken):
    counts = described(host, GGML_CUDA_CUBLAS_COMPUTE_TYPE=value)(graphs.one_product, F16, 256, 512, 100).counts
    assert counts.paths.total() == is_taken
    assert ["GGML_CUDA_CUBLAS_COMPUTE_TYPE" in reason for reason in counts.declined] == [True] * (not is_taken)
