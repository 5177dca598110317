"""The cases of tools/gpu-check: on a GPU, and with the host's CPU in the rule's place, which tests the references."""

import experts_graphs as graphs
import pytest
from host_process import CPU, Child, Variant

from ggml_ssd.check.command import find_card
from ggml_ssd.check.worker import PASSED
from ggml_ssd.ggml.glu import GATE
from ggml_ssd.ops.moe.bounds import experts_bound, int8_experts_bound
from ggml_ssd.ops.moe.samples import EXPERT_TYPES, GROUPS, TYPES, out_of_range
from ggml_ssd.ops.moe.shapes import ALONE, SQUARED_RELU
from ggml_ssd.ops.moe.spec import SETTINGS
from ggml_ssd.ops.registry import specs
from ggml_ssd.spec.jobs import HOPPER, Card
from ggml_ssd.weight_types import BF16, F32, find_weight_type

SPEC = specs()["experts"]
H100 = Card("H100", HOPPER)
ON_CPU = 2e-3  # the host rounds activations to 8 bits, for some types with one scale for 256 of them
SAMPLES = [(group, name, sample) for group, samples in GROUPS.items() for name, sample in samples.items()]


def find_case(card, path, group, name):
    for job in SPEC.jobs_on(card):
        for case in job.cases:
            if (job.name, case.name) == (f"experts {path} {group}", name):
                return job, case
    return pytest.skip(f"{card.name} cannot run it on the {path} path")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("path", "group", "name"),
    [
        pytest.param(path, group, name, id=f"{path}-{name}", marks=pytest.mark.xdist_group(f"experts-{path}-{group}"))
        for path in SETTINGS
        for group, name, _ in SAMPLES
    ],
)
def test_on_the_gpu(host, path, group, name, measured):
    job, case = find_case(find_card("cuda"), path, group, name)
    result = Child(host, Variant("auto"), **job.settings)(graphs.run, case)
    assert result.status == PASSED, result.detail
    if name in TYPES:
        measured(f"NMSE {result.nmse:.1e} on {result.detail}")


@pytest.mark.parametrize(
    ("group", "name"),
    [
        pytest.param(group, name, id=name)
        for group, name, sample in SAMPLES
        if not sample.large and sample.routing is not out_of_range
    ],
)
def test_the_references_are_what_the_hosts_cpu_computes(host, group, name):
    result = Child(host, CPU)(graphs.run_on_stock, find_case(H100, "mma", group, name)[1], ON_CPU)
    assert result.status == PASSED, result.detail


def test_a_layer_that_stock_computed_does_not_pass(host):
    result = Child(host, CPU)(graphs.run, find_case(H100, "wgmma", "forms", "gate")[1], "cpu")
    assert (result.status, result.detail) == ("failed", "the rule experts took nothing, not 3 on wgmma")


def test_stocks_error_is_over_the_bound(host):
    case = find_case(H100, "mma", "types", "q5_0")[1]
    result = Child(host, CPU)(graphs.run_on_stock, case, experts_bound(TYPES["q5_0"].kind))
    assert (result.status, "out NMSE" in result.detail) == ("failed", True)


def test_every_type_is_sanitized_on_each_path():
    jobs = [job for job in SPEC.jobs_on(H100, sanitized=True) if "blocks" not in job.name]
    assert [job.settings["GGML_SSD_EXPERTS"] for job in jobs] == ["on", "mma", "int8"]
    kinds = [{case.run.args[-1].sample.kind for case in job.cases} for job in jobs]
    assert kinds == [{*EXPERT_TYPES, F32}] * 2 + [{kind for kind in EXPERT_TYPES if kind.suits_int8}]
    assert [sum(not case.large for case in job.cases) for job in jobs] == [8, 8, 6]


@pytest.mark.parametrize(
    ("capability", "paths"), [(0, set()), (75, set()), (80, {"mma", "int8"}), (120, {"mma", "int8"})]
)
def test_a_card_gets_only_the_paths_that_it_has(capability, paths):
    assert {job.name.split()[1] for job in SPEC.jobs_on(Card("", capability))} == paths


def test_the_bounds_are_the_documented_ones():
    kinds = (*map(find_weight_type, ("q5_0", "q4_K", "f8_e4m3")), BF16)
    bounds = [[experts_bound(kind, activation) for activation in (ALONE, SQUARED_RELU, GATE)] for kind in kinds]
    assert bounds == [[2e-5, 5e-5, 6e-5], [5e-5, 2e-4, 2e-4], [6e-6, 2e-5, 3e-5], [6e-6, 2e-5, 3e-5]]
    assert [int8_experts_bound(activation) for activation in (ALONE, SQUARED_RELU, GATE)] == [2e-4, 4e-4, 6e-4]
