"""The bundled model is a trained Nemotron-H, and the script that makes it trains what llama.cpp then runs."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from gguf import GGUFReader
from stock_llama import log_softmax, worst_kl

import ggml_ssd
from ssd_gguf.convert import convert

DATA = Path(ggml_ssd.__file__).with_name("data")
MODEL = DATA / "demo.gguf"
TEXT = (DATA / "demo.txt").read_text(encoding="utf-8")
SCRIPTS = Path(__file__).parents[2] / "scripts"


def test_it_is_small_and_has_the_shape_of_the_real_ones():
    reader = GGUFReader(MODEL)
    d_inner, n_head, n_group = (
        reader.get_field(f"nemotron_h.ssm.{key}").contents() for key in ("inner_size", "time_step_rank", "group_count")
    )
    assert d_inner == 80 * n_head
    assert n_group > 1
    assert {"ssm_in", "ffn_up", "attn_q"} <= {tensor.name.split(".")[-2] for tensor in reader.tensors}
    assert MODEL.stat().st_size < 6e6


def test_it_predicts_text_that_it_has_not_seen(stock, measured):
    tokens = stock.tokenize(MODEL, [TEXT])[0][:512]
    log_p = log_softmax(stock.logits(MODEL, tokens))
    perplexity = np.exp(-log_p[np.arange(len(tokens) - 1), tokens[1:]].mean())
    measured(f"perplexity {perplexity:.1f} on the first {len(tokens)} tokens")
    assert perplexity < 30  # an untrained model has the vocabulary's size, 1024


def test_llama_cpp_runs_the_network_that_the_script_trains(stock, tmp_path):
    import torch
    from demo_model.network import SPEC, NemotronH
    from safetensors.torch import load_file

    novels, folder = tmp_path / "novels.txt", tmp_path / "checkpoint"
    novels.write_text(f"PRIDE AND PREJUDICE\n\n{TEXT}\nChapter 6\n\n{TEXT[:2000]}\n\nChapter 9\n\n{TEXT}")
    arguments = [novels, folder, "--steps", "2", "--length", "512"]
    subprocess.run([sys.executable, SCRIPTS / "train-demo-model", *arguments], check=True)
    assert (folder / "demo.txt").read_text() == TEXT
    convert(folder, tmp_path / "model.gguf", "f32")

    network = NemotronH(SPEC, dropout=0)
    weights = load_file(folder / "model.safetensors")
    network.load_state_dict({name.removeprefix("backbone."): weight for name, weight in weights.items()})
    tokens = stock.tokenize(tmp_path / "model.gguf", [TEXT])[0][:384]
    with torch.no_grad():
        expected = network(torch.tensor([tokens]))[0].numpy()
    assert worst_kl(expected, stock.logits(tmp_path / "model.gguf", tokens)) < 1e-9
