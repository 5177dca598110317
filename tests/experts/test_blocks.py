"""Whole blocks of experts, with their router, shared expert and residual: the cases of tools/gpu-check."""

from dataclasses import replace

import experts_graphs as graphs
import pytest
from host_process import CPU, EMULATED, GPU, Child

from ggml_ssd.check.worker import PASSED
from ggml_ssd.ops.moe.block import BLOCKS, LARGE_BLOCKS, PARTED_BLOCKS, WIDE_BLOCKS, Block, SkinnyBlock
from ggml_ssd.ops.registry import specs
from ggml_ssd.spec.jobs import HOPPER, Card

ROUTER, SHARED, RESIDUAL = "router", "shared", "residual"
NOT_FOLDED = {
    "a reader of the rows": {ROUTER},
    "a reader of the order": {ROUTER},
    "a reader of the shared": {ROUTER, SHARED, RESIDUAL},
    "a reader of the sum": {RESIDUAL},
    "a softmax with a bias": {ROUTER},
    "600 experts": {ROUTER},
}
# A process prints no line twice, so each has a number of experts of its own.
DESIGNS = {
    name: replace(design, shape=design.shape._replace(n_expert=design.shape.n_expert + i))
    for i, (name, design) in enumerate((BLOCKS | PARTED_BLOCKS).items())
}


def foldable(name, has_router):
    parts = {RESIDUAL, *[SHARED] * bool(DESIGNS[name].shared), *[ROUTER] * has_router}
    return parts - NOT_FOLDED.get(name, set())


@pytest.fixture(params=[EMULATED.param(), GPU.param()])
def folded(request, host):
    """Holds a block to float64, and gives what its take had besides the routed experts."""

    def folded(rule, path, block):
        spec = specs()[rule]
        (job,) = (job for job in spec.jobs_on(Card("H100", HOPPER)) if job.name.endswith("blocks"))
        child = Child(host, request.param, GGML_SSD_LOG="1", **job.settings)
        result, log = child(graphs.run_with_log, spec.case(path, "", block, n_run=3))
        assert result.status == PASSED, result.detail
        words = {ROUTER: "with its experts", SHARED: "a shared expert", RESIDUAL: "then the sum, "}
        return {part for part in words if any(words[part] in line for line in log)}

    return folded


@pytest.mark.parametrize(("path", "n_token"), [("matvec", 1), ("matvec", 3), ("mma", 9)])
@pytest.mark.parametrize("name", DESIGNS)
def test_few_tokens(folded, name, path, n_token):
    assert folded("skinny-experts", path, SkinnyBlock(DESIGNS[name], n_token)) == foldable(name, path == "matvec")


@pytest.mark.parametrize(("n_token", "name"), [*enumerate(WIDE_BLOCKS, 9), (4, "Qwen's, wide"), (2, "gpt-oss's, wide")])
def test_long_rows_take_the_path_few(folded, name, n_token):
    design = WIDE_BLOCKS[name]
    assert folded("skinny-experts", "few", SkinnyBlock(design, n_token)) == {RESIDUAL, *[SHARED] * bool(design.shared)}


@pytest.mark.parametrize(("n_token", "path"), [(2, "matvec"), (3, "few")])
def test_a_large_shared_expert_is_read_once_from_three_tokens_on(folded, n_token, path):
    design = replace(LARGE_BLOCKS["the 30B's"], shape=WIDE_BLOCKS["Nemotron's, wide"].shape._replace(n_embd=2688))
    assert folded("skinny-experts", path, SkinnyBlock(design, n_token)) == {SHARED, RESIDUAL}


@pytest.mark.parametrize("name", DESIGNS)
def test_a_prompt(folded, name):
    assert folded("experts", "wgmma", Block(DESIGNS[name], 20)) == foldable(name, has_router=False)


@pytest.mark.parametrize("variant", [EMULATED.param(), GPU.param()])
@pytest.mark.parametrize("name", ["Qwen's", "Kimi's"])
def test_ties_go_to_the_lower_experts_and_a_token_of_nan_spoils_no_other(host, variant, name):
    child = Child(host, variant, GGML_SSD_SKINNY_EXPERTS="on", GGML_SSD_ROUTER="on")
    result = child(graphs.run, specs()["skinny-experts"].case("matvec", "", graphs.AwkwardBlock(BLOCKS[name], 2)))
    assert result.status == PASSED, result.detail


@pytest.mark.parametrize("name", BLOCKS)
def test_the_references_are_what_the_hosts_cpu_computes(host, name):
    result = Child(host, CPU)(graphs.run_on_stock, specs()["experts"].case("", "", Block(BLOCKS[name], 9)), 2e-3)
    assert result.status == PASSED, result.detail
