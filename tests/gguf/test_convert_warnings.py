"""What one llama.cpp cannot run is said, and what is said is so."""

import pytest
import torch
from small_checkpoints import TOKENS

from ggml_ssd.commands.convert import describe_host


def runs(stock, path):
    try:
        return bool(stock.logits(path, TOKENS[:4]).std() > 0)
    except AssertionError:
        return False


@pytest.mark.parametrize(("expand", "d_state"), [(1, 32), (2, 96), (1, 48)])
def test_the_builds_that_are_named_abort_and_no_others(expand, d_state, editable, warned, stock, older_stock, request):
    from transformers import AutoModelForCausalLM

    checkpoint = editable("mamba2")
    checkpoint.edit(expand=expand, num_heads=2 * expand, state_size=d_state)
    torch.manual_seed(0)
    config = type(checkpoint.model.config).from_pretrained(checkpoint.folder)
    AutoModelForCausalLM.from_config(config).save_pretrained(checkpoint.folder)
    path, warnings = warned(checkpoint)
    assert warnings
    assert runs(stock, path)
    build = str(request.node.callspec.params["conda_host"])
    assert runs(older_stock, path) == all(build not in warning for warning in warnings)


def test_latent_experts_are_warned_of_where_they_do_not_load(clean, warned, conda_host, older_stock):
    path, warnings = warned(clean("nemotron-latent-moe"), llama_cpp=describe_host(conda_host))
    assert ["latent experts" in warning for warning in warnings] == ([] if runs(older_stock, path) else [True])
