"""transformers' Qwen3.5 with the trained weights, before and after the example of docs/api.md."""

import inspect
import subprocess
import sys

import pytest
from api_examples import ROOT, examples
from small_models import widen
from stock_llama import worst_kl
from tool_runner import TEXT
from trained_model import TRAINED

from ggml_ssd.ops.delta_net import bounds
from ggml_ssd.precision.compare import nmse

torch = pytest.importorskip("torch")
pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")


def load(path):
    from demo_model.qwen import Qwen35

    model = Qwen35().eval().requires_grad_(False)
    model.read_gguf(path)
    return model


def all_logits(network, text):
    """Of a whole batch, and of the same in cached pieces. Each of those three calls runs the chunked rule."""
    from transformers import DynamicCache

    tokens = torch.tensor(text[:400], device=network.device).view(2, -1)
    # Its name depends on transformers' version, and an unknown one is ignored.
    name = "cache" if "cache" in inspect.signature(network.forward).parameters else "past_key_values"
    cache = {name: DynamicCache(config=network.config)}
    pieces = [network(piece, **cache, use_cache=True).logits for piece in tokens.split([130, 69, 1], dim=1)]
    return [each.double().cpu().numpy() for each in (network(tokens, use_cache=False).logits, *pieces)]


@pytest.fixture
def follow_the_manual(device, modeling, monkeypatch):
    """A function that runs the example. It returns a list, which gets the plan of each call of our kernels."""
    from ggml_ssd.ops.delta_net import torch_op

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    plans, delta_rule = [], torch_op.delta_rule
    monkeypatch.setattr(torch_op, "delta_rule", lambda *rows, **more: plans.append(delta_rule(*rows, **more).plan))

    def follow():
        (example,) = (each for each in examples("python") if "modeling_qwen3_5" in each)
        exec(example, {})
        return plans

    return follow


def test_the_logits_are_the_same(device, text, modeling, follow_the_manual, monkeypatch, measured):
    network = load(TRAINED.path).network.to(device)
    theirs = all_logits(network, text)
    plans = follow_the_manual()
    ours = all_logits(network, text)
    error = max(map(nmse, ours, theirs))
    measured(
        f"worst NMSE of the logits {error:.1e}, worst KL {max(map(worst_kl, theirs, ours)):.1e}; {len(plans)} calls"
    )
    assert len(plans) == 3 * TRAINED.n_mixer
    assert error <= TRAINED.n_mixer * bounds.CHUNKED

    # These logits do show a fault: here each call forgets the state that it is given.
    rule = modeling.torch_chunk_gated_delta_rule
    monkeypatch.setattr(
        modeling, "torch_chunk_gated_delta_rule", lambda *rows, **more: rule(*rows, **more | {"initial_state": None})
    )
    assert nmse(all_logits(network, text)[2], theirs[2]) > 1e-4


def test_in_bf16_the_logits_are_as_near_to_those_of_f32(device, text, follow_the_manual, measured):
    network = load(TRAINED.path).network.bfloat16().to(device)
    exact = all_logits(network.float(), text)
    theirs = max(map(nmse, all_logits(network.bfloat16(), text), exact))
    plans = follow_the_manual()
    ours = max(map(nmse, all_logits(network, text), exact))
    measured(f"worst NMSE of the logits {ours:.1e}, and with transformers' own function {theirs:.1e}")
    assert len(plans) == 3 * TRAINED.n_mixer
    assert ours <= 2 * theirs < 1e-2


def test_llama_cpp_runs_the_network_that_the_script_trains(host, stock, tmp_path):
    novels, text = tmp_path / "novels.txt", TEXT.read_text()
    novels.write_text(f"PRIDE AND PREJUDICE\n\n{text}\nChapter 6\n\n{text[:2000]}\n\nChapter 9\n\n{text}")
    arguments = [novels, tmp_path / "new", "--delta-net", "--steps", "1", "--length", "128"]
    subprocess.run([sys.executable, ROOT / "scripts/train-demo-model", *arguments], check=True)
    for path in (tmp_path / "new/model.gguf", TRAINED.path):
        tokens = stock.tokenize(path, [text])[0][:200]
        expected = load(path)(torch.tensor([tokens]))[0].numpy()
        assert worst_kl(expected, stock.logits(widen(host, path, tmp_path / "f32.gguf"), tokens)) < 1e-9
