"""The chains that llama.cpp itself builds."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from host_process import EMULATED, GPU
from server_rounds import request, serve
from tool_runner import Runner

# The sampler alone, so that the logits are stock's.
ALONE = {f"GGML_SSD_{rule}": "off" for rule in ("SKINNY", "DECODE_ATTENTION", "PREFILL_ATTENTION")}
N_TOKEN = 12
SETTINGS = [
    {"temperature": 3},
    {"temperature": 0, "ignore_eos": False},
    {"temperature": 2, "top_k": 20, "min_p": 0, "presence_penalty": 1.5},
    {"temperature": 2, "dynatemp_range": 1, "logit_bias": [[101, 3.0], [32, -2.0]]},
]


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


@pytest.mark.parametrize("variant", [EMULATED.param(), GPU.param()])
def test_the_server_draws_stocks_tokens(host, variant, tmp_path):
    runner = Runner(host, "fused" if variant.on_gpu else "cpu", tmp_path)
    with serve(runner, "-bs", stock=True) as (port, _):
        expected = ask_all(port)
    variables = variant.settings | ALONE | {"GGML_SSD_SAMPLER": "on", "GGML_SSD_LOG": 1, "GGML_SSD_TUNE": 0}
    with serve(runner, "-bs", **variables) as (port, outcome):
        assert ask_all(port) == expected
    assert len({tuple(tokens) for tokens in expected}) > len(SETTINGS)
    assert outcome.counters["taken"]["sampler"] >= len(expected) * N_TOKEN
    assert "sampler" not in outcome.counters["declined"]
    assert any(line.endswith("logits with biases, and 31 more nodes") for line in outcome.backend_lines)
