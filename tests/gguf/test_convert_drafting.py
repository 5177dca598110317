"""The multi-token prediction head is kept where llama.cpp can draft with it, and otherwise left out with a warning."""

import http.client
import json
import socket
import subprocess
import time
from contextlib import closing, contextmanager

import pytest
import torch
from gguf import GGUFReader
from nemotron_variants import add_draft_head, make_puzzle
from quantized_checkpoints import quantize
from small_checkpoints import TOKENS

from ggml_ssd.commands.convert import describe_host

N_PREDICT = 48


class UnixConnection(http.client.HTTPConnection):
    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(self.host)


@contextmanager
def serving(host, model, *flags):
    """Yields a function that asks the server, which listens on a socket in the working folder."""

    def ask(route, body=None):
        with closing(UnixConnection("server.sock")) as connection:
            connection.request("POST" if body else "GET", route, body and json.dumps(body))
            return json.load(connection.getresponse())

    def is_ready():
        try:
            return ask("/health").get("status") == "ok"
        except OSError:
            return False

    log, address = model.with_suffix(".log"), model.with_name("server.sock")
    command = [host.tool("llama-server"), "-m", model, "--host", address.name, "-t", "1", "-c", "256", "-np", "1"]
    with log.open("w") as file:
        server = subprocess.Popen([*command, "-ngl", "0", *flags], env=host.environment(), stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 60
        while not is_ready():
            assert server.poll() is None, log.read_text(errors="replace")[-3000:]
            assert time.monotonic() < deadline
            time.sleep(0.05)
        yield ask
    finally:
        server.kill()
        server.wait()
        address.unlink(missing_ok=True)


@pytest.mark.parametrize("kind", ["latent", "puzzle", "fp8"])
def test_the_server_drafts_and_gives_the_same_text(kind, editable, warned, host, tmp_path, monkeypatch, measured):
    checkpoint = editable("nemotron-latent-moe" if kind == "latent" else "nemotron-moe")
    if kind == "puzzle":
        make_puzzle(checkpoint)
    add_draft_head(checkpoint)
    if kind == "fp8":
        quantize(checkpoint, "modelopt-fp8")
        scales = {f"mtp.layers.0.mixer.{part}_proj.{part}_scale": torch.tensor(0.25) for part in "kv"}
        checkpoint.save_tensors(checkpoint.tensors() | scales)
    path, warnings = warned(checkpoint, None if kind == "fp8" else "f32", llama_cpp=describe_host(host))
    assert ["only when it drafts" in warning for warning in warnings] == ([True] if kind == "fp8" else [])
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    body = {"prompt": TOKENS[:16].tolist(), "n_predict": N_PREDICT, "temperature": 0}
    answers = []
    for flags in ((), ("--spec-type", "draft-mtp", "--spec-draft-p-min", "0")):
        with serving(host, path, *flags) as ask:
            answers.append(ask("/completion", body | {"ignore_eos": True, "return_tokens": True}))
    plain, drafted = answers
    n_drafted, n_accepted = drafted["timings"]["draft_n"], drafted["timings"]["draft_n_accepted"]
    measured(f"{n_accepted} of {n_drafted} drafted tokens accepted, {len(set(plain['tokens']))} distinct")
    assert len(plain["tokens"]) == N_PREDICT
    assert (drafted["tokens"], drafted["content"]) == (plain["tokens"], plain["content"])
    assert N_PREDICT // 4 < n_accepted < n_drafted  # by chance, one in several hundred would be


def test_each_tensor_of_the_head_has_its_place(editable, converted):
    checkpoint = editable("nemotron-moe")
    add_draft_head(checkpoint)
    stored, written = checkpoint.tensors(), {t.name: t.data for t in GGUFReader(converted(checkpoint)).tensors}
    places = {
        "nextn.enorm": "0.enorm",
        "nextn.hnorm": "0.hnorm",
        "nextn.eh_proj": "0.eh_proj",
        "attn_norm": "0.norm",
        "attn_v": "0.mixer.v_proj",
        "post_attention_norm": "1.norm",
        "ffn_gate_inp": "1.mixer.gate",
        "ffn_up_shexp": "1.mixer.shared_experts.up_proj",
        "nextn.shared_head_norm": "1.final_layernorm",
    }
    for ours, theirs in places.items():
        assert (written[f"blk.5.{ours}.weight"] == stored[f"mtp.layers.{theirs}.weight"].numpy()).all(), ours


def without_head(checkpoint):
    checkpoint.save_tensors({key: value for key, value in checkpoint.tensors().items() if not key.startswith("mtp.")})
    return checkpoint


@pytest.mark.parametrize(
    ("changes", "missing", "cause"),
    [
        ({"num_nextn_predict_layers": 0}, "", "num_nextn_predict_layers"),
        ({"mtp_layers_block_type": ["mamba", "moe"]}, "", "its layers are ME"),
        ({}, "mtp.layers.1.final_layernorm.weight", "final_layernorm.weight, which the checkpoint lacks"),
    ],
)
def test_a_head_that_cannot_run_is_left_out(changes, missing, cause, editable, warned, converted):
    checkpoint = editable("nemotron-moe")
    add_draft_head(checkpoint)
    checkpoint.edit(**changes)
    checkpoint.save_tensors({key: value for key, value in checkpoint.tensors().items() if key != missing})
    path, (warning,) = warned(checkpoint)
    assert "(mtp.*) is left out" in warning
    assert cause in warning
    assert path.read_bytes() == converted(without_head(checkpoint)).read_bytes()


def test_an_older_build_gets_no_head(editable, warned, converted, conda_host):
    checkpoint = editable("nemotron-moe")
    add_draft_head(checkpoint)
    path, (*_, warning) = warned(checkpoint, llama_cpp=describe_host(conda_host))
    assert f"{conda_host.bin_dir} does not load one" in warning
    assert path.read_bytes() == converted(without_head(checkpoint)).read_bytes()
