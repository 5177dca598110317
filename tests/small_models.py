"""A small model with random F32 weights for each architecture, and a LoRA for it."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from gguf import GGUFWriter
from host_process import CPU

from ssd_gguf.file_types import find_file_type
from ssd_gguf.layout import tensors_of
from ssd_gguf.spec import DELTA, MAMBA, PARALLEL, Attention, Experts, Family, Indexer, ModelSpec, Scales, Ssm
from ssd_gguf.synth.tokenizer import letter_vocabulary
from ssd_gguf.synth.weights import RandomWeights
from ssd_gguf.writer import Model, write_model

_ATTENTION = Attention(n_head=2, n_head_kv=1, head_dim=64)
_ROTARY = Attention(n_head=2, n_head_kv=1, head_dim=64, rope_base=1e4)
# Every expert is used: a choice among them could flip on the last bit.
_EXPERTS = Experts(n_expert=2, n_used=2, n_ff=64, n_ff_shared=128)
_SCALES = Scales(embedding=2.0, residual=0.5, attention=0.125, logit_divisor=1.0)


def _spec(family, layers, ssm, *rest, **more):
    return ModelSpec(family, layers, 128, 1024, ssm, *rest, n_ctx=8192, **more)


SPECS = {
    "nemotron-h": _spec(Family.NEMOTRON_H, "M-MM*-", Ssm(8, 80, 128, 2), _ATTENTION, n_ff=256),
    "nemotron-h-moe": _spec(Family.NEMOTRON_H, "MEM*EM", Ssm(8, 64, 128, 4), _ATTENTION, experts=_EXPERTS),
    "mamba2": _spec(Family.MAMBA2, "MMM", Ssm(4, 64, 128, 1)),
    "granite": _spec(Family.GRANITE, "MM*M", Ssm(4, 64, 128, 1), _ATTENTION, experts=_EXPERTS, scales=_SCALES),
    "falcon-h1": _spec(Family.FALCON_H1, "PPP", Ssm(4, 128, 128, 1), _ROTARY, n_ff=256),
    "falcon-h1-no-norm": _spec(Family.FALCON_H1, "PPP", Ssm(8, 32, 64, 1, has_norm=False), _ROTARY, n_ff=256),
}

# It has no mixer. From the fourth page on, its selection leaves pages out.
MINIMAX = _spec(
    Family.MINIMAX_M3,
    "*SS",
    None,
    Attention(n_head=4, n_head_kv=2, head_dim=128, rope_base=1e4, n_rotated=64),
    n_ff=128,
    experts=Experts(n_expert=2, n_used=2, n_ff=64, n_ff_shared=64),
    indexer=Indexer(head_dim=128, page_size=128, n_selected=3, n_local=1),
)

_DELTA_NET = Ssm(n_head=4, head_dim=128, d_state=128, n_group=2)
_QWEN_ATTENTION = Attention(n_head=2, n_head_kv=1, head_dim=256, rope_base=1e7, n_rotated=64)

# These have no Mamba-2 mixer. `ssd_gguf.synth.with_draft_layer` gives a Qwen its multi-token prediction.
OTHER_SPECS = {
    "qwen35": _spec(Family.QWEN35, "GGG*", _DELTA_NET, _QWEN_ATTENTION, n_ff=256),
    "qwen35moe": _spec(Family.QWEN35, "GGG*", _DELTA_NET, _QWEN_ATTENTION, experts=_EXPERTS),
    "qwen3next": _spec(Family.QWEN3_NEXT, "GGG*", _DELTA_NET, _QWEN_ATTENTION, experts=_EXPERTS),
    "kimi-linear": _spec(
        Family.KIMI_LINEAR,
        "GG*G",
        Ssm(n_head=4, head_dim=128, d_state=128, n_group=4),
        Attention(n_head=4, n_head_kv=1, head_dim=128, n_rotated=64, kv_rank=512),
        n_ff=256,
        experts=replace(_EXPERTS, n_ff_shared=64),
    ),
    "gpt-oss": _spec(
        Family.GPT_OSS, "****", None, replace(_ROTARY, window=32), experts=replace(_EXPERTS, n_ff_shared=0)
    ),
    "mamba": _spec(Family.MAMBA1, "MMM", Ssm(256, 1, 16, 1, has_norm=False, dt_rank=32)),
}


@dataclass(frozen=True)
class SmallModel:
    spec: ModelSpec
    path: Path

    @property
    def n_mixer(self):
        return sum(map(self.spec.layers.count, (MAMBA, PARALLEL, DELTA)))


def write_small_model(spec, path, file_type="f32", gains=None):
    """`gains` multiply the tensors of some roles. Random attention averages its values away, unless it gets one."""
    weights = RandomWeights(spec, seed=0, n_muted=0)

    def data(tensor, ggml_type):
        gain, pieces = (gains or {}).get(tensor.role), weights.data(tensor, ggml_type)
        return (gain * piece.view(np.float32) for piece in pieces) if gain else pieces

    model = Model("small", spec, letter_vocabulary(spec.n_vocab), data)
    write_model(model, path, find_file_type(file_type), force=False, progress=False)
    return SmallModel(spec, path)


def widen(host, source, path):
    """A file that holds the same weights as F32."""
    host.run(
        "llama-quantize", "--allow-requantize", source, path, "F32", 2, environment=host.environment() | CPU.settings
    )
    return path


def write_lora(spec, path, rank=8, roles=("ssm_in.weight", "ssm_out.weight")):
    """By default for both projections of each mixer."""
    rng, writer = np.random.default_rng(0), GGUFWriter(path, spec.architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", rank)
    for tensor in tensors_of(spec):
        if tensor.role in roles:
            *stack, n_out, n_in = tensor.shape
            writer.add_tensor(
                f"{tensor.name}.lora_a", rng.normal(0, n_in**-0.5, (*stack, rank, n_in)).astype(np.float32)
            )
            writer.add_tensor(f"{tensor.name}.lora_b", rng.normal(0, 0.1, (*stack, n_out, rank)).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
