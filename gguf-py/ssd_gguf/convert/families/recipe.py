"""What the families share: how a config becomes a spec, and where each of the spec's tensors comes from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from ...errors import ModelError
from ...layout import EMBEDDING, OUTPUT, Tensor
from ...spec import ATTENTION, EXPERTS, MAMBA, MLP, Attention, Experts, Family, ModelSpec, Ssm
from ..config import Config
from ..inventory import EMBEDDING_NAMES, OUTPUT_NAME, Inventory
from ..quantization_config import Quantization
from ..report import Report
from ..runs import Run, rows, whole
from ..stored import StoredTensor
from ..unread_settings import check_unread
from .limits import check_aborts, check_ignored_settings, check_sizes

_MAX_LAYERS = 512  # llama.cpp's
_LAYER_KINDS = {
    "mamba": MAMBA,
    "linear_attention": MAMBA,
    "attention": ATTENTION,
    "full_attention": ATTENTION,
    "mlp": MLP,
    "moe": EXPERTS,
}


class Recipe(ABC):
    title: ClassVar[str]
    names: ClassVar[Mapping[str, str]]  # the checkpoint's name for each role, after "layers.N."
    default_n_ctx: ClassVar[int]  # of a family with attention
    is_wrapped = False  # whether the checkpoint holds other models too
    quantization = Quantization()

    def __init__(self, config: Config, report: Report) -> None:
        self.config = config
        self.spec = self.read_spec()
        # Only the tensors can tell whether the output is tied: transformers 4 leaves the key out if it is.
        self.may_tie = config.flag("tie_word_embeddings", default=config.flag("tie_embeddings", default=True))
        settings = (config, config.section("ssm_cfg"))
        self._has_conv_bias = all(
            part.flag("use_conv_bias", "mamba_conv_bias", "conv_bias", default=True) for part in settings
        )
        check_sizes(config, self.spec)
        check_ignored_settings(config, self.spec, report)
        check_aborts(self.spec, report)

    def check_unread(self, report: Report) -> None:
        """For when all that the config decides has been read."""
        config = self.config
        parts = [config, config.section("ssm_cfg"), *config.sections("block_configs")]
        if self.spec.attention and self.spec.attention.rope_base:
            parts += map(config.section, ("rope_parameters", "rope_scaling"))
        for part in parts:
            check_unread(part, "the config", report)

    @abstractmethod
    def read_spec(self) -> ModelSpec: ...

    def with_draft_head(self) -> ModelSpec:
        """The spec with the multi-token prediction head as its last layer. It raises if llama.cpp cannot run that."""
        raise ModelError(f"llama.cpp runs none for {self.title}")

    def runs(self, tensor: Tensor, inventory: Inventory, spec: ModelSpec) -> list[Run]:
        """Where a tensor's values lie. `spec` is the recipe's, with `tied_output` settled."""
        if tensor.role == "ssm_conv1d.bias" and not self._has_conv_bias:
            return [Run(None, 0, tensor.size)]  # llama.cpp always adds one
        # llama.cpp's converter reorders these even without RoPE, and the LoRAs that it converts rely on that.
        if tensor.role in ("attn_q.weight", "attn_k.weight") and spec.family is not Family.FALCON_H1:
            assert spec.attention
            return _interleaved(self.source(tensor, inventory), spec.attention)
        return whole(self.source(tensor, inventory))

    def source(self, tensor: Tensor, inventory: Inventory) -> StoredTensor:
        """The checkpoint's tensor of the same size."""
        if tensor.role in (EMBEDDING, OUTPUT):
            return inventory.take(EMBEDDING_NAMES if tensor.role == EMBEDDING else OUTPUT_NAME, tensor.shape)
        is_flat = tensor.role in ("ssm_a", "ssm_d", "ssm_norm.weight")
        return inventory.take(self.spellings(tensor), (tensor.size,) if is_flat else tensor.shape)

    def spellings(self, tensor: Tensor) -> tuple[str, ...]:
        """The names that a checkpoint may have for the tensor."""
        return (in_layer(tensor, self.names[tensor.role]),)

    def read_hybrid(self, family: Family, layers: str, ssm: Ssm, attention: Attention, **parts: Any) -> ModelSpec:
        """With the settings that every family with attention has. `parts` are further fields of the spec."""
        config = self.config
        n_embd, n_vocab = config.size("hidden_size"), config.size("vocab_size")
        n_ctx = config.size("max_position_embeddings", default=self.default_n_ctx)
        return ModelSpec(family, layers, n_embd, n_vocab, ssm, attention, n_ctx=n_ctx, **parts)

    def read_layer_count(self, *keys: str) -> int:
        return self.check_layer_count(self.config.size(*keys))

    def read_layer_list(self, kinds: str) -> str:
        """The letters for `layers_block_type`, which may name only the given kinds."""
        return self.layer_letters(self.config.texts("layers_block_type", "layer_types"), kinds)

    def layer_letters(self, names: list[str], kinds: str) -> str:
        allowed = [name for name, kind in _LAYER_KINDS.items() if kind in kinds]
        if unknown := [name for name in names if name not in allowed]:
            raise self.config.error(f"unknown layer type {unknown[0]!r}; expected one of {', '.join(allowed)}")
        return "".join(_LAYER_KINDS[name] for name in names)

    def check_layers(self, layers: str) -> None:
        config = self.config
        if MAMBA not in layers:
            raise config.error("the model has no Mamba-2 layer; llama.cpp's own converter handles such models")
        if (count := config.size("num_hidden_layers", default=len(layers))) != len(layers):
            raise config.error(f"num_hidden_layers is {count}, but {len(layers)} layers are listed")
        self.check_layer_count(len(layers))

    def read_attention(self, *, has_rope: bool) -> Attention:
        config = self.config
        config.require(attention_bias=False)
        n_head = config.size("num_attention_heads")
        n_head_kv = config.size("num_key_value_heads", default=n_head)
        if n_head % n_head_kv:
            raise config.error(f"num_key_value_heads ({n_head_kv}) does not divide num_attention_heads ({n_head})")
        head_dim = config.size("head_dim", "attention_head_dim", default=config.size("hidden_size") // n_head)
        if not has_rope:
            return Attention(n_head, n_head_kv, head_dim)
        for part in (config, config.section("rope_parameters"), config.section("rope_scaling")):
            part.require(partial_rotary_factor=1)
        return Attention(n_head, n_head_kv, head_dim, self.read_rope_base())

    def read_prefixed_ssm(self, d_inner: int, *, has_norm: bool = True) -> Ssm:
        """The mamba_* keys of Granite and Falcon-H1."""
        config = self.config
        config.require(mamba_proj_bias=False, hidden_act="silu")
        n_head = config.size("mamba_n_heads")
        head_dim = d_inner // n_head
        if config.raw("mamba_d_head") != "auto":
            head_dim = config.size("mamba_d_head", default=head_dim)
        if n_head * head_dim != d_inner:
            raise config.error(
                f"mamba_n_heads x mamba_d_head is {n_head} x {head_dim}, but the inner size is {d_inner}"
            )
        d_state, n_group = config.size("mamba_d_state"), config.size("mamba_n_groups", default=1)
        return Ssm(n_head, head_dim, d_state, n_group, config.size("mamba_d_conv", default=4), has_norm)

    def check_layer_count(self, n_layer: int) -> int:
        if n_layer > _MAX_LAYERS:
            raise self.config.error(f"llama.cpp runs at most {_MAX_LAYERS} layers, not {n_layer}")
        return n_layer

    def read_rope_base(self) -> float:
        config = self.config
        for key in ("rope_parameters", "rope_scaling"):
            config.section(key).require(rope_type="default", type="default")
        stated = config.section("rope_parameters").over(config.section("rope_scaling")).over(config)
        return stated.number("rope_theta", default=1e4)


def in_layer(tensor: Tensor, name: str) -> str:
    return name if tensor.layer is None else f"layers.{tensor.layer}.{name}"


def one_by_one(tensor: Tensor, inventory: Inventory, module: str) -> list[Run]:
    """The runs of a stack of experts that are stored as MODULE.0, MODULE.1 and so on. Empty if they are not."""
    matrix = tensor.role.removeprefix("ffn_").replace("_exps", "_proj")
    if f"{module}.0.{matrix}" not in inventory:
        return []
    return whole(*(inventory.take(f"{module}.{index}.{matrix}", tensor.shape[1:]) for index in range(tensor.shape[0])))


def ssm_names(module: str) -> dict[str, str]:
    return {
        "ssm_in.weight": f"{module}.in_proj.weight",
        "ssm_conv1d.weight": f"{module}.conv1d.weight",
        "ssm_conv1d.bias": f"{module}.conv1d.bias",
        "ssm_dt.bias": f"{module}.dt_bias",
        "ssm_a": f"{module}.A_log",
        "ssm_d": f"{module}.D",
        "ssm_norm.weight": f"{module}.norm.weight",
        "ssm_out.weight": f"{module}.out_proj.weight",
    }


def attention_names(module: str) -> dict[str, str]:
    return {f"attn_{role}.weight": f"{module}.{role[0]}_proj.weight" for role in ("q", "k", "v", "output")}


def feed_forward_names(module: str) -> dict[str, str]:
    return {f"ffn_{part}.weight": f"{module}.{part}_proj.weight" for part in ("gate", "up", "down")}


def check_experts(config: Config, experts: Experts) -> Experts:
    if experts.n_used > experts.n_expert:
        raise config.error(f"num_experts_per_tok is {experts.n_used}, but there are {experts.n_expert} experts")
    if experts.n_expert % experts.n_group or experts.n_expert < 2 * experts.n_group:
        raise config.error(f"{experts.n_expert} experts do not make {experts.n_group} groups of two or more")
    return experts


def _interleaved(source: StoredTensor, attention: Attention) -> list[Run]:
    """RoPE pairs each row with the one half its span away in transformers, and with its neighbour in llama.cpp."""
    head_dim = attention.head_dim
    half = (attention.n_rotated or head_dim) // 2
    order = [*(index + offset for index in range(half) for offset in (0, half)), *range(2 * half, head_dim)]
    return [rows(source, head + index, 1) for head in range(0, source.shape[0], head_dim) for index in order]
