"""A model's architecture and sizes, whatever file or preset they came from."""

from dataclasses import dataclass
from enum import Enum

# The letters of `ModelSpec.layers`. The first four are Nemotron-H's own.
MAMBA = "M"
ATTENTION = "*"
MLP = "-"
EXPERTS = "E"
PARALLEL = "P"  # attention beside the SSM
SPARSE = "S"  # attention to the pages that an indexer picks, and then experts
DELTA = "G"  # a gated delta net
DRAFT = "D"  # a multi-token prediction head: attention, then experts or an MLP. It comes last.


class Family(Enum):
    """Decides what a layer holds besides its mixer. The values are llama.cpp's architecture names."""

    MAMBA2 = "mamba2"
    NEMOTRON_H = "nemotron_h"
    GRANITE = "granitehybrid"
    FALCON_H1 = "falcon-h1"
    LLAMA = "llama"
    MINIMAX_M3 = "minimax-m3"  # its ATTENTION layers come first, and have a dense MLP
    MAMBA1 = "mamba"
    QWEN35 = "qwen35"
    QWEN3_NEXT = "qwen3next"
    KIMI_LINEAR = "kimi-linear"  # its first layer has a dense MLP, and its delta nets a gate for each channel
    GPT_OSS = "gpt-oss"


QWENS = (Family.QWEN35, Family.QWEN3_NEXT)


@dataclass(frozen=True)
class Ssm:
    """In Mamba-1 each channel is a head. In a delta net the heads are those of v, and the groups those of q and k."""

    n_head: int
    head_dim: int
    d_state: int
    n_group: int
    d_conv: int = 4
    has_norm: bool = True
    dt_rank: int = 0  # Mamba-1's; 0: the input projection gives dt

    @property
    def d_inner(self) -> int:
        return self.n_head * self.head_dim

    @property
    def conv_channels(self) -> int:
        return self.d_inner + 2 * self.n_group * self.d_state

    @property
    def projection_sizes(self) -> tuple[int, ...]:
        """The rows of the input projection that give z, x, B, C and dt."""
        d_bc = self.n_group * self.d_state
        return self.d_inner, self.d_inner, d_bc, d_bc, self.n_head


@dataclass(frozen=True)
class Attention:
    n_head: int
    n_head_kv: int
    head_dim: int
    rope_base: float | None = None  # None: no positional embedding
    n_rotated: int = 0  # of a head's dimensions; 0: all
    window: int = 0  # of every other layer; 0: none
    kv_rank: int = 0  # of latent attention, whose keys have `n_rotated` dimensions beside `head_dim`


@dataclass(frozen=True)
class Indexer:
    """It has one head for each key-value head of the attention."""

    head_dim: int
    page_size: int
    n_selected: int  # pages, with the local ones
    n_local: int


@dataclass(frozen=True)
class Experts:
    n_expert: int
    n_used: int
    n_ff: int
    n_ff_shared: int
    n_latent: int = 0  # the width that routed experts work at; 0: the model's
    # Only for routers that score with a sigmoid:
    normalize_weights: bool = True
    weights_scale: float = 1.0
    n_group: int = 1
    n_group_used: int = 1


@dataclass(frozen=True)
class Scales:
    """Granite's multipliers, which llama.cpp applies at run time."""

    embedding: float
    residual: float
    attention: float
    logit_divisor: float


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    layers: str  # a letter for each layer
    n_embd: int
    n_vocab: int
    ssm: Ssm | None
    attention: Attention | None = None
    n_ff: int = 0  # of a dense MLP
    experts: Experts | None = None
    scales: Scales | None = None
    tied_output: bool = False
    norm_eps: float = 1e-5
    n_ctx: int = 1 << 20  # a pure SSM has no limit, but the key is required
    indexer: Indexer | None = None
    layer_experts: tuple[Experts | None, ...] = ()  # by layer, if they differ. `experts` then has the largest count.

    @property
    def architecture(self) -> str:
        """The value of `general.architecture`."""
        if self.family is Family.NEMOTRON_H and self.experts:
            return "nemotron_h_moe"
        if self.family is Family.QWEN35 and self.experts:
            return "qwen35moe"
        return self.family.value

    @property
    def has_sigmoid_router(self) -> bool:
        """Such a router also has a bias on its scores."""
        return self.family in (Family.NEMOTRON_H, Family.MINIMAX_M3, Family.KIMI_LINEAR)

    @property
    def kv_heads(self) -> list[int]:
        """The key-value heads that the file states for each layer. Qwen's states them for its delta nets too."""
        attending = (ATTENTION, PARALLEL, SPARSE, DRAFT, *([DELTA] if self.family in QWENS else []))
        return [self.attention.n_head_kv if self.attention and kind in attending else 0 for kind in self.layers]
