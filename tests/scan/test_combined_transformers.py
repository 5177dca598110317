"""transformers' Mamba-2 and Nemotron-H, with random weights, before and after the example of docs/api.md."""

import inspect
from typing import NamedTuple

import pytest
import torch
from api_examples import examples
from combined_harness import wide

from ggml_ssd.ops.mamba2 import bounds, torch_op
from ggml_ssd.precision.compare import nmse

N_SCAN_LAYER = 2
# Of the logits' NMSE. On a GPU, transformers' own scan may be mamba_ssm's, whose products are in TF32.
LIMITS = {"cpu": bounds.STRICT, "cuda": 1e-5}
PATHS = {"cpu": "cpu", "cuda": "fused"}

each_family = pytest.mark.parametrize("family", ["mamba2", "nemotron_h"])


class Scan(NamedTuple):
    path: str
    is_gated: bool  # whether the kernel itself applied dt_bias and D


def small_model(family, device, d_state=64, **settings):
    import transformers

    settings |= {"vocab_size": 64, "hidden_size": 32, "n_groups": 2, "chunk_size": 16, "initializer_range": 0.2}
    if family == "mamba2":
        config = transformers.Mamba2Config(
            num_hidden_layers=N_SCAN_LAYER, num_heads=4, head_dim=16, state_size=d_state, **settings
        )
    else:
        config = transformers.NemotronHConfig(
            layers_block_type=["linear_attention", "full_attention", "linear_attention", "mlp"],
            **{"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": d_state, "intermediate_size": 32},
            **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16},
            **settings,
        )
    torch.manual_seed(0)
    model = (transformers.Mamba2ForCausalLM if family == "mamba2" else transformers.NemotronHForCausalLM)(config)
    for name, parameter in model.requires_grad_(False).named_parameters():
        if name.endswith((".D", ".dt_bias", ".A_log", ".conv1d.weight")):  # so that the state counts as much as D x
            parameter.normal_(-2 if name.endswith(("dt_bias", "A_log")) else 0, 0.7)
    return model.eval().to(device)


def all_logits(model):
    """Of a whole batch, of one padded on the left, and of one in cached pieces of 40, 29 and 1 tokens."""
    from transformers import DynamicCache

    tokens = torch.randint(64, (2, 70), generator=torch.Generator().manual_seed(0)).to(model.device)
    mask = torch.ones_like(tokens)
    mask[0, :9] = 0
    # Its name depends on the family and on transformers' version, and an unknown one is ignored.
    known = inspect.signature(model.forward).parameters
    name = next(each for each in ("cache", "cache_params", "past_key_values") if each in known)
    cache = {name: DynamicCache(config=model.config)}
    results = [
        model(tokens, use_cache=False, output_hidden_states=True).logits,
        # A padding token attends to nothing, and PyTorch's attention kernels differ in what they give it.
        model(tokens, attention_mask=mask, use_cache=False).logits[mask.bool()],
        *(model(piece, **cache, use_cache=True).logits for piece in tokens.split([40, 29, 1], dim=1)),
    ]
    return list(map(wide, results))


@pytest.fixture
def follow_the_manual(monkeypatch):
    """A function that runs the example. It returns a list, which gets a `Scan` for each that the library runs."""
    from transformers.models.mamba2 import modeling_mamba2
    from transformers.models.nemotron_h import modeling_nemotron_h

    for module in (modeling_mamba2, modeling_nemotron_h):
        monkeypatch.setattr(module, "mamba2_chunk_scan", module.mamba2_chunk_scan)  # to be put back afterwards
    scans, scan = [], torch_op.scan

    def recorded(**arguments):
        result = scan(**arguments)
        scans.append(Scan(result.plan.path, is_gated=arguments["gate"] is not None))
        return result

    def follow():
        (example,) = (each for each in examples("python") if "modeling_mamba2" in each)
        exec(example, {})
        monkeypatch.setattr(torch_op, "scan", recorded)
        return scans

    return follow


@each_family
@pytest.mark.parametrize("settings", [{}, {"time_step_limit": (0.1, 0.2)}], ids=["unlimited", "limited"])
def test_the_logits_are_the_same(torch_device, family, settings, follow_the_manual, monkeypatch, measured):
    model = small_model(family, torch_device, **settings)
    theirs = all_logits(model)
    scans = follow_the_manual()
    errors = list(map(nmse, all_logits(model), theirs))
    measured(f"worst NMSE of the logits {max(errors):.1e}")
    assert max(errors) <= LIMITS[torch_device]
    assert scans == [Scan(PATHS[torch_device], is_gated=False)] * 4 * N_SCAN_LAYER

    # These logits do show a fault: here the scan forgets each token at once.
    scan = torch_op.scan
    monkeypatch.setattr(torch_op, "scan", lambda A, **others: scan(A=1e6 * A, **others))
    assert min(map(nmse, all_logits(model), theirs)) > 1e-2


@each_family
@pytest.mark.parametrize("d_state", [64, 128])
def test_in_bf16_the_logits_are_as_near_to_those_of_f32(torch_device, family, d_state, follow_the_manual, measured):
    model = small_model(family, torch_device, d_state).bfloat16()
    exact = all_logits(model.float())
    theirs = max(map(nmse, all_logits(model.bfloat16()), exact))
    scans = follow_the_manual()
    ours = max(map(nmse, all_logits(model), exact))
    measured(f"worst NMSE of the logits {ours:.1e}, and with transformers' own scan {theirs:.1e}")
    is_gated = torch_device == "cuda" and d_state == 128  # as in the published Nemotron models
    assert scans == [Scan(PATHS[torch_device], is_gated)] * 4 * N_SCAN_LAYER
    assert ours <= 2 * theirs < 1e-2
