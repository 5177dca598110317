"""The matrices to which llama-quantize gives another type than that of their file."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gguf import GGMLQuantizationType as Type

from .layout import Tensor
from .spec import ModelSpec

_VALUES = r"attn_(v|qkv)\."
_QUERIES_AND_KEYS = (r"attn_q\.", r"attn_k\.")


@dataclass(frozen=True)
class Site:
    """Where a matrix lies in its model."""

    spec: ModelSpec
    layer: int
    index: int  # among the matrices that an override names
    count: int  # of those

    @property
    def n_layer(self) -> int:
        return len(self.spec.layers)

    @property
    def depth(self) -> int:
        """A dense model's ffn_down are counted off against the number of layers, even if only some layers have one."""
        return self.layer if self.spec.experts else self.index


@dataclass(frozen=True)
class Override:
    part: str  # a pattern that is found in the roles that it is for
    type: Type
    holds: Callable[[Site], bool] = lambda _: True


Mix = tuple[Override, ...]  # the first that holds decides


def overridden(spec: ModelSpec, tensors: Sequence[Tensor], mix: Mix) -> dict[Tensor, Type]:
    types: dict[Tensor, Type] = {}
    for override in mix:
        named = [tensor for tensor in tensors if re.search(override.part, tensor.role)]
        for index, tensor in enumerate(named):
            if override.holds(Site(spec, tensor.layer or 0, index, len(named))):
                types.setdefault(tensor, override.type)
    return types


def _is_sensitive(position: int, count: int) -> bool:
    """The first and last eighth of a sequence, and every third one between."""
    middle = range(count // 8, 7 * count // 8)
    return position not in middle or position in middle[2::3]


def _shares_values(site: Site) -> bool:
    """Whether four heads or more share their values. llama-quantize looks only at the first layer."""
    attention = site.spec.attention
    return attention is not None and 0 < 4 * site.spec.kv_heads[0] <= attention.n_head


def _has_few_values(site: Site) -> bool:
    return _shares_values(site) or (site.spec.experts is not None and site.spec.experts.n_expert >= 4)


def _is_early(site: Site) -> bool:
    return site.depth < site.n_layer // 8


def _is_central(site: Site) -> bool:
    return site.n_layer // 8 <= site.depth < 7 * site.n_layer // 8


def _below_three_bits(better: Type) -> Mix:
    return (
        Override("token_embd", better),
        Override(_VALUES, Type.Q4_K, _has_few_values),
        Override(_VALUES, better),
        Override("ffn_down", better, lambda site: site.index < site.n_layer // 8),
    )


_SHARED_VALUES = Override(_VALUES, Type.Q4_K, _shares_values)

MXFP4_MOE = (Override("_exps", Type.MXFP4),)
K_M = (  # Q4_K_M's and Q5_K_M's: about half the attn_v and ffn_down matrices
    Override(_VALUES, Type.Q6_K, lambda site: _is_sensitive(site.index, site.count)),
    Override("ffn_down", Type.Q6_K, lambda site: _is_sensitive(site.depth, site.n_layer)),
)
Q2_K = (_SHARED_VALUES, *(Override(part, Type.Q3_K) for part in (_VALUES, "attn_output", "ffn_down")))
Q3_K_M = (
    Override(_VALUES, Type.Q5_K, lambda site: site.index < 2),
    Override("ffn_down", Type.Q5_K, lambda site: site.depth < site.n_layer // 16),
    *(Override(part, Type.Q4_K) for part in (_VALUES, "attn_output", "ffn_down")),
)
IQ1 = (*_below_three_bits(Type.Q2_K), Override("attn_output", Type.IQ2_XXS))
IQ2_XS = _below_three_bits(Type.Q2_K)
IQ2_S = (*_below_three_bits(Type.IQ3_S), Override("attn_output", Type.IQ3_S))
IQ3_XXS = (
    _SHARED_VALUES,
    *(Override(part, Type.IQ3_S) for part in ("token_embd", "attn_output")),
    *(Override(part, Type.IQ2_S) for part in _QUERIES_AND_KEYS),
)
IQ3_XS = (
    _SHARED_VALUES,
    *(Override(part, Type.IQ3_XXS) for part in _QUERIES_AND_KEYS),
    *(Override(part, Type.IQ3_XXS, _is_central) for part in ("ffn_up", "ffn_gate")),
)
IQ3_S = (_SHARED_VALUES,)
IQ3_M = (Override(_VALUES, Type.Q4_K), Override("attn_output", Type.Q4_K), Override("ffn_down", Type.Q4_K, _is_early))
IQ4 = (Override(_VALUES, Type.Q5_K, _shares_values), Override("ffn_down", Type.Q5_K, _is_early))
