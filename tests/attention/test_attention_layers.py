"""Attention with its neighbours: the reference and the graphs of real models, beside stock."""

import functools
import os
import re
import tempfile
from dataclasses import replace

import numpy as np
import pytest
from host_process import EMULATED, GPU, Child
from llama_script import Script
from small_models import OTHER_SPECS, SPECS, write_lora, write_small_model

from ggml_ssd.ggml import Graph, count_by_rule
from ggml_ssd.ops.attention.layer import MODELS, Layer
from ggml_ssd.ops.attention.rope import Rope
from ggml_ssd.ops.registry import specs
from ggml_ssd.spec import Card
from ssd_gguf.spec import Attention, Family

DECODE, PREFILL = "decode_attention", "prefill_attention"
ON = {"GGML_SSD_DECODE_ATTENTION": "on", "GGML_SSD_PREFILL_ATTENTION": "on", "GGML_SSD_LOG": "1"}
LAYER = "prepare+split-kv"
HOST_BOUND = 5e-4  # the NMSE that llama.cpp allows between two backends' attention

# tests/check runs all the spec's cases on our kernels.
ONE_OF_EACH_DESIGN = {
    case.name: case.run.args[-1]
    for job in specs()["attention"].jobs_on(Card("H100", 90))
    for case in job.cases
    if "layer, 1 x 2 queries" in case.name
}


@pytest.fixture(params=[EMULATED.param(), GPU.param()])
def variant(request):
    return request.param


@pytest.fixture
def child(host, variant):
    return Child(host, variant, **ON)


SMALL_QWEN = replace(MODELS["qwen-35b"], n_head=2, n_kv_head=1)


def run_layer(device, layer):
    with device.ours() as backend, Graph(backend) as graph:
        tensors = layer.add_to(graph)
        graph.allocate()
        paths = count_by_rule(lambda: graph.compute(backend))[DECODE].paths
        return paths, layer.error([graph.read(each) for each in tensors], HOST_BOUND)


def logged_plans(device, layer, rewritten):
    """The host first copies that input over itself."""
    with tempfile.TemporaryFile() as log, device.ours() as backend, Graph(backend) as graph:
        given = layer._add_inputs(graph)
        if rewritten:
            graph.expand(graph.op("cpy", graph.input(layer._inputs[rewritten]), given[rewritten]))
        out = layer._add_layer(graph, given)
        graph.allocate()
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            graph.compute(backend)
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        layer.error([graph.read(out)], layer.bound(LAYER))
        log.seek(0)
        return re.findall("decode_attention split-kv: .*", log.read().decode())


@pytest.mark.parametrize(
    ("n_key", "rewritten"), list(enumerate([None, "mask", "kv_rows", "positions", "k_cache", "v_cache"], 200))
)
def test_keys_are_resident_unless_the_graph_writes_what_that_reads_early(child, n_key, rewritten):
    """The log has each line once, so the cases differ in their keys."""
    (plan,) = child(logged_plans, Layer(SMALL_QWEN, 1, n_key, has_rows=True), rewritten)
    assert "the cache's writes" in plan
    assert ("resident keys" in plan) == (not rewritten)


def test_a_rope_that_the_kernels_do_not_know_stays_with_the_host(child):
    """The norms before it do too, but not the cache's writes or the gate."""
    assert child(run_layer, Layer(replace(SMALL_QWEN, rope=Rope(20)), 1, 256))[0] == {LAYER: 1}


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    path = tmp_path_factory.mktemp("kimi") / "model.gguf"
    return write_small_model(OTHER_SPECS["kimi-linear"], path, gains={"attn_output.weight": 32})


@pytest.mark.parametrize("has_lora", [False, True], ids=["callback", "lora"])
def test_a_prompt_with_latent_heads(play, kimi, tmp_path, has_lora):
    lora = write_lora(kimi.spec, tmp_path / "lora.gguf", roles=("attn_q.weight", "attn_output.weight"))
    options = {"lora": lora} if has_lora else {"cut_after": "FLASH_ATTN_EXT"}
    playback = play(kimi, steps([40], [1], [30]), **options)
    assert (playback.paths(PREFILL), playback.paths(DECODE)) == ({"classify+wgmma": 2}, {})
    assert "4/1 latent heads of 576" in playback.log


def test_latent_heads_on_a_full_card(play, kimi, variant, faulty_library):
    on_gpu = {"GGML_SSD_LIBRARY": str(faulty_library), "GGML_SSD_FAULT": "scratch"}
    playback = play(kimi, steps([40]), on_gpu if variant.on_gpu else {"GGML_SSD_FAULT": "always-full"})
    assert (playback.paths(PREFILL), list(playback.declined(PREFILL))) == ({}, ["there is no memory for scratch"])


def run_stock(device, layer):
    with Graph(device.stock) as graph:
        tensors = layer.add_to(graph)
        graph.allocate()
        graph.compute(device.stock)
        return layer.error([graph.read(each) for each in tensors], layer.peer_bound), graph.read(tensors[1])


@pytest.mark.parametrize("name", ONE_OF_EACH_DESIGN)
def test_the_host_means_the_same_by_these_nodes(child, name):
    layer = ONE_OF_EACH_DESIGN[name]
    error, keys = child(run_stock, layer)
    assert error < HOST_BOUND
    assert np.allclose(keys, layer._exact[2].ravel(), rtol=1e-3, atol=1e-3)


_LLAMA = replace(SPECS["falcon-h1"], family=Family.LLAMA, layers="**", ssm=None, attention=Attention(4, 2, 128, 5e5))
SMALL_MODELS = {
    "qwen35": replace(OTHER_SPECS["qwen35"], layers="G*G*"),
    "qwen35moe": replace(OTHER_SPECS["qwen35moe"], layers="G*G*"),
    "qwen3next": replace(OTHER_SPECS["qwen3next"], layers="G*G*"),
    "gpt-oss": replace(OTHER_SPECS["gpt-oss"], layers="**"),
    "llama": _LLAMA,
    "falcon-h1": replace(SPECS["falcon-h1"], layers="PP"),
}
N_LAYER = 2
NEIGHBOURS = dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), "the norms, RoPE, the gate")


@pytest.fixture(scope="module")
def model_named(tmp_path_factory):
    @functools.cache
    def write(name, file_type="f32"):
        path = tmp_path_factory.mktemp(name) / "model.gguf"
        gains = {"attn_output.weight": 32} if file_type == "f32" else None
        return write_small_model(SMALL_MODELS[name], path, file_type, gains)

    return write


@pytest.fixture
def play(player_for, host, variant, measured):
    def play(model, script, more=None, bound=HOST_BOUND, host=host, **options):
        options |= {"flash_attention": 1, "n_gpu_layer": 99 * variant.on_gpu}
        playback = player_for(host).play(model, script, variant.settings | ON | (more or {}), **options)
        measured(f"NMSE {playback.worst_nmse():.1e}")
        assert playback.first_mismatch(bound) is None
        return playback

    return play


def steps(*batches):
    script = Script(saves_states=False)
    for lengths in batches:
        script.decode(*lengths)
    return script


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_a_prompt_and_then_generation(play, model_named, name):
    """The host replays the later steps of one token, with new positions and rows. gpt-oss's window moves on."""
    playback = play(model_named(name), steps([40], [1], [1], [1], [1], [4], [9]))
    assert playback.paths(DECODE) == {LAYER: 6 * N_LAYER}
    assert {path.startswith("prepare+") for path in playback.paths(PREFILL)} == {True}
    neighbours = re.findall(r"decode_attention .*; with (.*), the cache's writes", playback.log)
    assert set(neighbours) == {NEIGHBOURS.get(name, "RoPE")}
    assert re.search(f"prefill_attention .*; with {neighbours[0]}, the", playback.log)
    assert "prepared inline, with resident keys" in playback.log


@pytest.mark.parametrize("name", ["qwen35", "gpt-oss"])
@pytest.mark.parametrize("unified", [0, 1], ids=["caches", "slots"])
def test_sequences_that_join_and_leave(play, model_named, name, unified):
    script = steps([3, 3, 3], [1, 1, 1], [1, 1, 1], [1, 1, 1], [0, 1, 1], [2, 2, 0]).clear(0).decode(1, 1, 1)
    playback = play(model_named(name), script, n_seq=3, kv_unified=unified)
    assert (playback.paths(DECODE), playback.declined(DECODE)) == ({LAYER: 7 * N_LAYER}, {})


def test_a_layer_needs_no_waypoint_of_its_own(play, model_named):
    """The three products come together, and so fold in the norm before them."""
    more, script = {"GGML_SSD_SKINNY": "on"}, steps([1], [1], [1])
    playback = play(model_named("llama", "q8_0"), script, more, 10 * HOST_BOUND)  # the host has 8-bit activations
    assert playback.paths(DECODE) == {LAYER: 3 * N_LAYER}
    assert max(map(int, re.findall(r"steps of ours, in (\d+) runs", playback.log))) <= 3  # the host has a graph's ends


def test_layers_with_a_window_and_without_each_classify_their_mask_once(play, tmp_path):
    model = write_small_model(OTHER_SPECS["gpt-oss"], tmp_path / "model.gguf", gains={"attn_output.weight": 32})
    assert play(model, steps([100])).paths(PREFILL) == {"prepare+classify+wgmma": 2, "prepare+wgmma": 2}


@pytest.mark.parametrize("variant", [EMULATED.param()])
def test_the_host_keeps_a_gate_whose_result_lies_over_the_mask(play, model_named):
    """The mask is free after the last layer. A prompt with no splits reads it and writes the result in one launch."""
    playback = play(model_named("qwen3next"), steps([40]))
    assert "RoPE, the cache's writes; the host keeps its gate, as its output overlaps" in playback.log


def test_a_lora(play, model_named, tmp_path):
    model, roles = model_named("qwen35"), [f"attn_{name}.weight" for name in ("q", "k", "v", "output")]
    playback = play(model, steps([3], [1]), lora=write_lora(model.spec, tmp_path / "lora.gguf", roles=roles))
    assert playback.paths(DECODE) == {LAYER: 2 * N_LAYER}


@pytest.mark.parametrize(("op", "path"), [("MUL_MAT", LAYER), ("ROPE", LAYER), ("SET_ROWS", "split-kv")])
def test_a_callback_sees_the_operands_of_its_nodes(play, model_named, op, path):
    playback = play(model_named("qwen35"), steps([3], [1]), cut_after=op)
    assert playback.paths(DECODE) == {path: 2 * N_LAYER}
    assert ("the host keeps its neighbours, as the writes" in playback.log) == (path != LAYER)
    stock, ours = playback.seen()
    assert ours == pytest.approx(stock, rel=1e-2)


@pytest.mark.parametrize("variant", [EMULATED.param()])
def test_older_hosts(play, model_named, conda_host):
    """They cast the mask between the cache's writes and the first layer's attention."""
    playback = play(model_named("llama"), steps([3], [1]), host=conda_host)
    assert playback.paths(DECODE) == {LAYER: 2 * N_LAYER}
    assert "resident keys" not in playback.log  # the cast may still be running


@pytest.mark.parametrize("variant", [EMULATED.param()])
def test_a_wrong_kernel_fails_its_proof(play, model_named):
    playback = play(model_named("qwen35"), steps([20], [1]), {"GGML_SSD_FAULT": "scale"})
    for rule in (DECODE, PREFILL):
        assert (playback.paths(rule), ["self-check" in each for each in playback.declined(rule)]) == ({}, [True])
