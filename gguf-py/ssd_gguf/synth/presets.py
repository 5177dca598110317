"""The shapes of published models."""

import re
from dataclasses import dataclass, replace

from ..errors import ModelError
from ..spec import (
    ATTENTION,
    DELTA,
    MAMBA,
    PARALLEL,
    SPARSE,
    Attention,
    Experts,
    Family,
    Indexer,
    ModelSpec,
    Scales,
    Ssm,
)


@dataclass(frozen=True)
class Preset:
    title: str  # the published model's name
    spec: ModelSpec
    file_type: str = "q4_k_m"  # unless another is asked for


def _nemotron(
    layers: str, n_embd: int, ssm: Ssm, attention: Attention, *, n_ff: int = 0, experts: Experts | None = None
) -> ModelSpec:
    return ModelSpec(Family.NEMOTRON_H, layers, n_embd, 131072, ssm, attention, n_ff, experts, n_ctx=131072)


def _mamba2(n_layer: int, n_embd: int, n_vocab: int, n_group: int, *, tied_output: bool) -> ModelSpec:
    ssm = Ssm(n_head=2 * n_embd // 64, head_dim=64, d_state=128, n_group=n_group)
    return ModelSpec(Family.MAMBA2, MAMBA * n_layer, n_embd, n_vocab, ssm, tied_output=tied_output)


def _qwen(
    family: Family,
    n_layer: int,
    n_embd: int,
    n_value_head: int,
    n_head: int,
    n_head_kv: int,
    *,
    n_ff: int = 0,
    experts: Experts | None = None,
) -> ModelSpec:
    return ModelSpec(
        family,
        (DELTA * 3 + ATTENTION) * (n_layer // 4),
        n_embd,
        n_vocab=248320 if family is Family.QWEN35 else 151936,
        ssm=Ssm(n_value_head, head_dim=128, d_state=128, n_group=16),
        attention=Attention(n_head, n_head_kv, head_dim=256, rope_base=1e7, n_rotated=64),
        n_ff=n_ff,
        experts=experts,
        norm_eps=1e-6,
        n_ctx=262144,
    )


_SUPER = _nemotron(
    "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*E" + "ME" * 4,
    n_embd=4096,
    ssm=Ssm(n_head=128, head_dim=64, d_state=128, n_group=8),
    attention=Attention(n_head=32, n_head_kv=2, head_dim=128),
    experts=Experts(n_expert=512, n_used=22, n_ff=2688, n_ff_shared=5376, n_latent=1024),
)

PRESETS = {
    "nano-9b": Preset(
        "Nemotron-Nano-9B-v2",
        _nemotron(
            "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-",
            n_embd=4480,
            ssm=Ssm(n_head=128, head_dim=80, d_state=128, n_group=8),
            attention=Attention(n_head=40, n_head_kv=8, head_dim=128),
            n_ff=15680,
        ),
    ),
    "nano-4b": Preset(
        "Nemotron-3-Nano-4B",
        _nemotron(
            "M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-",
            n_embd=3136,
            ssm=Ssm(n_head=96, head_dim=80, d_state=128, n_group=8),
            attention=Attention(n_head=40, n_head_kv=8, head_dim=128),
            n_ff=12544,
        ),
    ),
    "nano-30b": Preset(
        "Nemotron-3-Nano-30B-A3B",
        _nemotron(
            "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
            n_embd=2688,
            ssm=Ssm(n_head=64, head_dim=64, d_state=128, n_group=8),
            attention=Attention(n_head=32, n_head_kv=2, head_dim=128),
            experts=Experts(n_expert=128, n_used=6, n_ff=1856, n_ff_shared=3712),
        ),
    ),
    "super-120b": Preset("Nemotron-3-Super-120B-A12B", _SUPER),
    "super-small": Preset("super-small", replace(_SUPER, layers=_SUPER.layers[:22])),  # it fits one card
    "mamba2-130m": Preset("mamba2-130m", _mamba2(n_layer=24, n_embd=768, n_vocab=50288, n_group=1, tied_output=True)),
    "mamba2-2.7b": Preset("mamba2-2.7B", _mamba2(n_layer=64, n_embd=2560, n_vocab=50288, n_group=1, tied_output=True)),
    "codestral-7b": Preset(
        "Mamba-Codestral-7B-v0.1", _mamba2(n_layer=64, n_embd=4096, n_vocab=32768, n_group=8, tied_output=False)
    ),
    "granite-h-small": Preset(
        "Granite-4.0-H-Small",
        ModelSpec(
            Family.GRANITE,
            "MMMMM*MMMM" * 4,
            n_embd=4096,
            n_vocab=100352,
            ssm=Ssm(n_head=128, head_dim=64, d_state=128, n_group=1),
            attention=Attention(n_head=32, n_head_kv=8, head_dim=128),
            experts=Experts(n_expert=72, n_used=10, n_ff=768, n_ff_shared=1536),
            # Any values give the real model's graph; these suit the random weights.
            scales=Scales(embedding=12.0, residual=0.5, attention=128**-0.5, logit_divisor=1.0),
            tied_output=True,
            n_ctx=131072,
        ),
    ),
    "falcon-h1-7b": Preset(
        "Falcon-H1-7B",
        ModelSpec(
            Family.FALCON_H1,
            PARALLEL * 44,
            n_embd=3072,
            n_vocab=130048,
            ssm=Ssm(n_head=24, head_dim=128, d_state=256, n_group=1),
            attention=Attention(n_head=12, n_head_kv=2, head_dim=128, rope_base=1e11),
            n_ff=12288,
            n_ctx=131072,
        ),
    ),
    "llama-8b": Preset(
        "Llama-3.1-8B",
        ModelSpec(
            Family.LLAMA,
            ATTENTION * 32,
            n_embd=4096,
            n_vocab=128256,
            ssm=None,
            attention=Attention(n_head=32, n_head_kv=8, head_dim=128, rope_base=5e5),
            n_ff=14336,
            n_ctx=131072,
        ),
    ),
    "qwen3.5-35b": Preset(
        "Qwen3.5-35B-A3B",
        _qwen(
            Family.QWEN35,
            n_layer=40,
            n_embd=2048,
            n_value_head=32,
            n_head=16,
            n_head_kv=2,
            experts=Experts(n_expert=256, n_used=8, n_ff=512, n_ff_shared=512),
        ),
    ),
    "qwen3.5-27b": Preset(
        "Qwen3.5-27B",
        _qwen(Family.QWEN35, n_layer=64, n_embd=5120, n_value_head=48, n_head=24, n_head_kv=4, n_ff=17408),
    ),
    "qwen3-next-small": Preset(  # the first 12 of Qwen3-Next-80B-A3B's 48 layers
        "qwen3-next-small",
        _qwen(
            Family.QWEN3_NEXT,
            n_layer=12,
            n_embd=2048,
            n_value_head=32,
            n_head=16,
            n_head_kv=2,
            experts=Experts(n_expert=512, n_used=10, n_ff=512, n_ff_shared=512),
        ),
    ),
    "kimi-linear-small": Preset(  # the first 12 of Kimi-Linear-48B-A3B's 27 layers
        "kimi-linear-small",
        ModelSpec(
            Family.KIMI_LINEAR,
            (DELTA * 3 + ATTENTION) * 3,
            n_embd=2304,
            n_vocab=163840,
            ssm=Ssm(n_head=32, head_dim=128, d_state=128, n_group=32),
            attention=Attention(n_head=32, n_head_kv=1, head_dim=128, n_rotated=64, kv_rank=512),
            n_ff=9216,
            experts=Experts(n_expert=256, n_used=8, n_ff=1024, n_ff_shared=1024, weights_scale=2.446),
        ),
    ),
    "gpt-oss-20b": Preset(
        "gpt-oss-20b",
        ModelSpec(
            Family.GPT_OSS,
            ATTENTION * 24,
            n_embd=2880,
            n_vocab=201088,
            ssm=None,
            attention=Attention(n_head=64, n_head_kv=8, head_dim=64, rope_base=1.5e5, window=128),
            experts=Experts(n_expert=32, n_used=4, n_ff=2880, n_ff_shared=0),
            n_ctx=131072,
        ),
        "mxfp4_moe",
    ),
    "mamba-370m": Preset(
        "mamba-370m",
        ModelSpec(
            Family.MAMBA1,
            MAMBA * 48,
            n_embd=1024,
            n_vocab=50280,
            ssm=Ssm(n_head=2048, head_dim=1, d_state=16, n_group=1, has_norm=False, dt_rank=64),
            tied_output=True,
        ),
        "q8_0",
    ),
    # MiniMax-M3's graph and indexer, in a model so narrow that the indexer is a large part of a long prefill.
    "minimax-m3-small": Preset(
        "minimax-m3-small",
        ModelSpec(
            Family.MINIMAX_M3,
            ATTENTION + SPARSE * 23,
            n_embd=1024,
            n_vocab=8192,
            ssm=None,
            attention=Attention(n_head=16, n_head_kv=4, head_dim=128, rope_base=5e6, n_rotated=64),
            n_ff=2048,
            experts=Experts(n_expert=16, n_used=2, n_ff=512, n_ff_shared=512),
            n_ctx=131072,
            indexer=Indexer(head_dim=128, page_size=128, n_selected=16, n_local=1),
        ),
    ),
    "tiny": Preset(
        "tiny",
        ModelSpec(
            Family.NEMOTRON_H,
            "M-M*-M",
            n_embd=256,
            n_vocab=1024,
            ssm=Ssm(n_head=8, head_dim=80, d_state=128, n_group=2),
            attention=Attention(n_head=4, n_head_kv=2, head_dim=64),
            n_ff=512,
            n_ctx=32768,
        ),
    ),
}


def find_preset(name: str) -> Preset:
    """Finds a preset by its key or its model's name, in any case, with any punctuation, with or without a publisher."""
    wanted = _canonical(name)
    for key, preset in PRESETS.items():
        if wanted in (_canonical(key), _canonical(preset.title)):
            return preset
    raise ModelError(f"unknown preset {name!r}; choose one of {', '.join(PRESETS)}")


def _canonical(name: str) -> str:
    model = name.lower().rpartition("/")[2]
    return re.sub(r"^nvidia|-v[\d.]+|-(bf16|base|instruct)\b|[^a-z0-9]", "", model)
