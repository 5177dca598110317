"""What the rule folds into a product, what it must leave alone, and which products it declines."""

import projection_graphs as graphs
import pytest
from projection_harness import each, refuse
from projection_neighbours import SCENES, with_precision

from ggml_ssd.precision.products import PEER_PROJECTION, projection_bound
from ggml_ssd.weight_types import BF16, F8_E4M3, find_weight_type

Q5_0, Q8_0, Q5_K, F16 = map(find_weight_type, ("q5_0", "q8_0", "q5_K", "f16"))
PRECISIONS = {"f32": 10, "bf16": 15, "f16": 20, "q8": 30, "q4": 40}  # ggml_prec


@pytest.mark.parametrize("name", SCENES)
@each(
    ("cpu", F8_E4M3),
    ("cpu", Q8_0),
    ("wgmma", Q5_0),
    ("wgmma", Q5_K),
    ("int8", Q5_K),
    ("cublas", Q8_0),
    ("cublas", BF16),
    ("fp8-cublas", F8_E4M3),
    ("fp8-mma", F8_E4M3),
    ("fp8-mma", Q8_0),
)
def test_neighbours(child, kind, name):
    scene = SCENES[name]
    run = child.check(scene.build, kind, scene.n_token, n_product=len(scene.folds), gain=scene.gain)
    assert run.folds == (scene.folds if child.on_gpu else [])


def assert_left_to_the_host(child, reason, build, kind, *arguments):
    run = child(graphs.run, build, kind, arguments, PEER_PROJECTION, with_stock=True)
    assert not run.counts.paths
    assert [reason in each for each in run.counts.declined] == ([True] if child.on_gpu and reason else [])
    assert run.digests == [run.stock_digest]
    refuse(run.fault)


FINEST = {Q8_0: "f16", F16: "f16", BF16: "bf16", F8_E4M3: "q8"}  # that the default operands serve


@pytest.mark.parametrize("asked", ["f16", "q8", "q4"])  # the host gives a GPU no node that asks for more
@each(("cpu", Q8_0), ("wgmma", Q8_0), ("cublas", F16), ("cublas", BF16), ("fp8-mma", F8_E4M3))
def test_the_precision_that_a_node_asks_of_its_activations(child, kind, asked):
    precisions = {"activations": PRECISIONS[asked]}
    if PRECISIONS[asked] < PRECISIONS[FINEST[kind]]:
        assert_left_to_the_host(child, "more precise activations", with_precision, kind, precisions)
    else:
        run = child.run(with_precision, kind, precisions)
        assert run.counts.paths.total() == child.on_gpu
        refuse(run.fault)


@each(("fp8-mma", Q8_0))
def test_fp8_is_not_forced_on_a_node_that_asks_for_more(child, kind):
    run = child.run(with_precision, kind, {"activations": PRECISIONS["q8"]})
    assert list(run.counts.paths) in (["wgmma"], ["cublas"])
    assert run.nmse <= projection_bound(kind, "cublas")
    child.check(with_precision, kind, {"activations": PRECISIONS["q4"]})


@each(("cpu", Q8_0), ("wgmma", Q8_0))
def test_f32_sums_are_what_it_makes(child, kind):
    child.check(with_precision, kind, {"sums": PRECISIONS["f32"]})


@each(("cpu", F16), ("cublas", F16), ("cublas", BF16))
def test_f32_sums_of_16_bit_weights_are_left_to_the_host(child, kind):
    assert_left_to_the_host(child, "asks for F32", with_precision, kind, {"sums": PRECISIONS["f32"]})


@pytest.mark.parametrize(
    ("shape", "reason"),
    [((256, 512, 8), None), ((258, 512, 100), "multiples of 4"), ((64, 32800, 20), "longer than 32768")],
    ids=["decoding", "odd-rows", "long-rows"],
)
@each(("cpu", Q8_0), ("cublas", Q8_0))
def test_other_shapes_are_left_to_the_host(child, kind, shape, reason):
    assert_left_to_the_host(child, reason, graphs.one_product, kind, *shape)
