"""The chains that llama.cpp itself builds."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from host_process import EMULATED, GPU
from server_rounds import request, serve
from small_models import SPECS, write_lora, write_small_model
from tool_runner import MODEL, Runner

# The sampler alone, so that the logits are stock's.
ALONE = {f"GGML_SSD_{rule}": "off" for rule in ("SKINNY", "DECODE_ATTENTION", "PREFILL_ATTENTION")}
N_TOKEN = 12
SETTINGS = [
    {"temperature": 3},
    {"temperature": 0, "ignore_eos": False},
    {"temperature": 2, "top_k": 20, "min_p": 0, "presence_penalty": 1.5},
    {"temperature": 2, "dynatemp_range": 1, "logit_bias": [[101, 3.0], [32, -2.0]]},
]
each_variant = pytest.mark.parametrize("variant", [EMULATED.param(), GPU.param()])


def ask(port, slot, settings):
    body = {"prompt": "The ", "id_slot": slot, "n_predict": N_TOKEN, "seed": 7, "ignore_eos": True}
    status, answer = request(port, "/completion", body | {"return_tokens": True, "cache_prompt": False} | settings)
    assert status == 200, answer
    return answer["tokens"]


def ask_all(port):
    """The last three share their steps. They are greedy, as a batch changes the logits a little."""
    together = [{"temperature": 0, "prompt": prompt} for prompt in ("It was ", "I am ", "There ")]
    with ThreadPoolExecutor() as pool:
        return [ask(port, 0, each) for each in SETTINGS] + list(pool.map(ask, [port] * 3, range(3), together))


def draw_beside_stock(host, variant, folder, *flags, model=MODEL, **variables):
    """Requires stock's tokens. Returns how many there were, and our side's outcome."""
    runner = Runner(host, "fused" if variant.on_gpu else "cpu", folder, model)
    with serve(runner, "-bs", *flags, stock=True, **variables) as (port, _):
        expected = ask_all(port)
    ours = variant.settings | ALONE | {"GGML_SSD_SAMPLER": "on", "GGML_SSD_LOG": 1, "GGML_SSD_TUNE": 0}
    with serve(runner, "-bs", *flags, **ours | variables) as (port, outcome):
        assert ask_all(port) == expected
    assert len({tuple(tokens) for tokens in expected}) > len(SETTINGS)
    return len(expected) * N_TOKEN, outcome


def assert_all_taken(n_token, outcome):
    assert outcome.counters["taken"]["sampler"] >= n_token
    assert "sampler" not in outcome.counters["declined"]
    assert any(line.endswith("logits with biases, and 31 more nodes") for line in outcome.backend_lines)


@each_variant
def test_the_server_draws_stocks_tokens(host, variant, tmp_path):
    assert_all_taken(*draw_beside_stock(host, variant, tmp_path))


@each_variant
def test_with_a_lora_on_the_logits(host, variant, tmp_path):
    """Its sum comes right before the biases'."""
    model = write_small_model(SPECS["nemotron-h"], tmp_path / "model.gguf")
    lora = write_lora(model.spec, tmp_path / "lora.gguf", roles=("output.weight",))
    assert_all_taken(*draw_beside_stock(host, variant, tmp_path, "--lora", lora, model=model.path))


@pytest.mark.gpu
def test_on_two_devices(host, tmp_path):
    assert_all_taken(*draw_beside_stock(host, GPU, tmp_path, GGML_CUDA_DEVICES=2))


def test_on_a_full_card(host, tmp_path):
    _, outcome = draw_beside_stock(host, EMULATED, tmp_path, GGML_SSD_FAULT="always-full")
    assert "sampler" not in outcome.counters["taken"]
    assert list(outcome.counters["declined"]["sampler"]) == ["there is no memory for scratch"]
