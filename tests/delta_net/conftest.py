"""The places that the delta rule runs on: in a host, and on PyTorch's tensors. And a text for the trained model."""

import inspect

import numpy as np
import pytest
from host_process import EMULATED, GPU
from tool_runner import TEXT
from trained_model import TRAINED

from ggml_ssd.interop.frameworks import numpy_dtype
from ggml_ssd.ops.delta_net.launch import delta_rule


@pytest.fixture(params=[EMULATED.param(), GPU.param()])
def variant(request):
    return request.param


@pytest.fixture
def device(target, monkeypatch):
    """Where to put tensors. The emulated card reads the CPU's in place."""
    torch = pytest.importorskip("torch")
    if not target.emulated:
        return "cuda" if torch.cuda.is_available() else pytest.skip("PyTorch has no CUDA")
    array_type = type(target.upload(np.zeros(1)))

    def view(each):
        if not isinstance(each, torch.Tensor):
            return each
        bits = each.detach().view(torch.int16) if each.dtype == torch.bfloat16 else each.detach()
        return bits.numpy().view(numpy_dtype(str(each.dtype).removeprefix("torch."))).view(array_type)

    def emulated(*rows, **options):
        return delta_rule(*map(view, rows), **{name: view(each) for name, each in options.items()})

    monkeypatch.setattr("ggml_ssd.ops.delta_net.torch_op.delta_rule", emulated)
    return "cpu"


@pytest.fixture
def modeling(monkeypatch):
    """transformers' Qwen3.5, with its own PyTorch functions. It would prefer fla's, which use TF32."""
    module = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
        monkeypatch.setattr(module, name, inspect.unwrap(getattr(module, name)))
    return module


@pytest.fixture(scope="session")
def text(stock):
    """Tokens that had no part in the training."""
    return stock.tokenize(TRAINED.path, [TEXT.read_text()])[0]
