"""A small Nemotron-H in plain PyTorch. Its parameters have the names that transformers gives them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ssd_gguf.spec import Attention, Family, ModelSpec, Ssm

CHUNK = 128  # every sequence's length is a multiple of it

SPEC = ModelSpec(
    Family.NEMOTRON_H,
    "M-M*M-",
    n_embd=256,
    n_vocab=1024,
    ssm=Ssm(n_head=8, head_dim=80, d_state=128, n_group=2),
    attention=Attention(n_head=4, n_head_kv=2, head_dim=64),
    n_ff=512,
)


def chunked_scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """y[t] = sum over s <= t of (c[t] . b[s]) exp(a (dt[s+1] + ... + dt[t])) dt[s] x[s].

    x is (batch, token, head, dim), dt is (batch, token, head) in F32, b and c are (batch, token, group, state).
    """
    n_seq, n_token, n_head, head_dim = x.shape
    n_group = b.shape[2]
    # From here on the axes are (batch, group, head of the group, chunk, token of the chunk, ...).
    chunks = (n_seq, n_token // CHUNK, CHUNK, n_group, n_head // n_group, -1)
    inputs = (x * dt.unsqueeze(-1).to(x.dtype)).view(chunks).permute(0, 3, 4, 1, 2, 5).contiguous()
    log_decay = (dt * a).view(chunks).permute(0, 3, 4, 1, 2, 5).squeeze(-1).cumsum(-1)
    b, c = (v.reshape(*chunks[:4], 1, -1).permute(0, 3, 4, 1, 2, 5) for v in (b, c))

    y = ((c @ b.mT) * _causal_decay(log_decay).to(x.dtype)) @ inputs
    to_end = (log_decay[..., -1:] - log_decay).exp().unsqueeze(-1).to(x.dtype)
    added = b.mT @ (inputs * to_end)
    final = (_causal_decay(log_decay[..., -1].cumsum(-1)).to(x.dtype) @ added.flatten(-2)).view_as(added)
    first = torch.cat([torch.zeros_like(final[:, :, :, :1]), final[:, :, :, :-1]], dim=3)
    y = y + (c @ first) * log_decay.exp().unsqueeze(-1).to(x.dtype)
    return y.permute(0, 3, 4, 1, 2, 5).reshape(n_seq, n_token, n_head, head_dim)


def _causal_decay(log_decay: Tensor) -> Tensor:
    """exp(log_decay[i] - log_decay[j]) where j <= i, and 0 elsewhere."""
    index = torch.arange(log_decay.shape[-1], device=log_decay.device)
    return (log_decay.unsqueeze(-1) - log_decay.unsqueeze(-2)).masked_fill(index > index[:, None], -math.inf).exp()


class Norm(nn.Module):
    def __init__(self, width: int, eps: float, n_group: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps, self.n_group = eps, n_group

    def forward(self, x: Tensor) -> Tensor:
        groups = x.float().unflatten(-1, (self.n_group, -1))
        return F.rms_norm(groups, groups.shape[-1:], eps=self.eps).flatten(-2) * self.weight


class Mamba(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.ssm = ssm = spec.ssm
        self.in_proj = nn.Linear(spec.n_embd, sum(ssm.projection_sizes), bias=False)
        self.conv1d = nn.Conv1d(ssm.conv_channels, ssm.conv_channels, ssm.d_conv, groups=ssm.conv_channels)
        # The heads start with memories from about one token to about a thousand.
        self.dt_bias = nn.Parameter(torch.logspace(-3, -1, ssm.n_head).expm1().log())
        self.A_log = nn.Parameter(torch.linspace(1, 12, ssm.n_head).log())
        self.D = nn.Parameter(torch.ones(ssm.n_head))
        self.norm = Norm(ssm.d_inner, spec.norm_eps, ssm.n_group)
        self.out_proj = nn.Linear(ssm.d_inner, spec.n_embd, bias=False)

    def forward(self, u: Tensor) -> Tensor:
        z, xbc, dt = self.in_proj(u).split([self.ssm.d_inner, self.ssm.conv_channels, self.ssm.n_head], dim=-1)
        x, b, c = F.silu(self._convolve(xbc)).split(self.ssm.projection_sizes[1:4], dim=-1)
        x = x.unflatten(-1, (self.ssm.n_head, -1))
        b, c = (v.unflatten(-1, (self.ssm.n_group, -1)) for v in (b, c))
        y = chunked_scan(x, F.softplus(dt.float() + self.dt_bias), -self.A_log.exp(), b, c)
        y = y + x * self.D.unsqueeze(-1).to(x.dtype)
        return self.out_proj(self.norm(y.flatten(-2) * F.silu(z)))

    def _convolve(self, x: Tensor) -> Tensor:
        """As a sum of shifted copies, which needs no transposition."""
        padded = F.pad(x, (0, 0, self.ssm.d_conv - 1, 0))
        total = self.conv1d.bias.to(x.dtype)
        for shift, taps in enumerate(self.conv1d.weight[:, 0].T.contiguous().to(x.dtype)):
            total = total + padded[:, shift : shift + x.shape[1]] * taps
        return total


class SelfAttention(nn.Module):
    """Grouped-query attention with no positional embedding."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.heads = heads = spec.attention
        self.q_proj = nn.Linear(spec.n_embd, heads.n_head * heads.head_dim, bias=False)
        self.k_proj = nn.Linear(spec.n_embd, heads.n_head_kv * heads.head_dim, bias=False)
        self.v_proj = nn.Linear(spec.n_embd, heads.n_head_kv * heads.head_dim, bias=False)
        self.o_proj = nn.Linear(heads.n_head * heads.head_dim, spec.n_embd, bias=False)

    def forward(self, u: Tensor) -> Tensor:
        q, k, v = (
            projection(u).unflatten(-1, (-1, self.heads.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        k, v = (t.repeat_interleave(self.heads.n_head // self.heads.n_head_kv, dim=1) for t in (k, v))
        # Not cuDNN's, which compiles a kernel for each shape.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.o_proj(y.transpose(1, 2).flatten(-2))


class Mlp(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.up_proj = nn.Linear(spec.n_embd, spec.n_ff, bias=False)
        self.down_proj = nn.Linear(spec.n_ff, spec.n_embd, bias=False)

    def forward(self, u: Tensor) -> Tensor:
        hidden = F.relu(self.up_proj(u))
        return self.down_proj(hidden * hidden)


class NemotronH(nn.Module):
    """The output matrix is the embedding."""

    def __init__(self, spec: ModelSpec, dropout: float) -> None:
        super().__init__()
        mixers = {"M": Mamba, "*": SelfAttention, "-": Mlp}
        self.embeddings = nn.Embedding(spec.n_vocab, spec.n_embd)
        self.layers = nn.ModuleList(
            nn.ModuleDict({"norm": Norm(spec.n_embd, spec.norm_eps), "mixer": mixers[kind](spec)})
            for kind in spec.layers
        )
        self.norm_f = Norm(spec.n_embd, spec.norm_eps)
        self.dropout = nn.Dropout(dropout)
        nn.init.normal_(self.embeddings.weight, std=0.05)
        for name, weight in self.named_parameters():
            if name.endswith(("out_proj.weight", "o_proj.weight", "down_proj.weight")):
                nn.init.normal_(weight, std=0.005)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.dropout(self.embeddings(tokens))
        for layer in self.layers:
            x = x + self.dropout(layer["mixer"](layer["norm"](x)))
        return F.linear(self.norm_f(x), self.embeddings.weight)
