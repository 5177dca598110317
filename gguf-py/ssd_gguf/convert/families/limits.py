"""The sizes that are refused, and the shapes and settings that llama.cpp mishandles."""

import math

import numpy as np

from ...spec import ATTENTION, PARALLEL, Family, ModelSpec
from ..config import Config
from ..report import Report

_MAX_EXPERTS = 1024  # llama.cpp's
# These are many times any published model's. They bound the time and memory that a damaged config can cost.
_MAX_VOCABULARY = 1 << 22
_MAX_WIDTH = 1 << 20
_MAX_HEADS = _MAX_HEAD_DIM = 1 << 12
_MAX_CONVOLUTION = 64

_CUDA_CONVOLUTIONS = (2, 3, 4, 5, 7, 9, 15)
_F32_MAX = float(np.finfo(np.float32).max)


def check_sizes(config: Config, spec: ModelSpec) -> None:
    assert spec.ssm
    ssm, attention = spec.ssm, spec.attention
    sizes = [
        ("vocab_size", spec.n_vocab, _MAX_VOCABULARY),
        ("hidden_size", spec.n_embd, _MAX_WIDTH),
        ("the MLP's width", spec.n_ff, _MAX_WIDTH),
        ("the SSM's number of heads", ssm.n_head, _MAX_HEADS),
        ("the SSM's head dim", ssm.head_dim, _MAX_HEAD_DIM),
        ("the SSM's state size", ssm.d_state, _MAX_HEAD_DIM),
        ("the convolution's width", ssm.d_conv, _MAX_CONVOLUTION),
    ]
    if attention:
        sizes.append(("num_attention_heads", attention.n_head, _MAX_HEADS))
        sizes.append(("attention's head dim", attention.head_dim, _MAX_HEAD_DIM))
    for experts in filter(None, (spec.experts, *spec.layer_experts)):
        sizes.append(("the number of experts", experts.n_expert, _MAX_EXPERTS))
        sizes.append(("an expert's width", max(experts.n_ff, experts.n_ff_shared, experts.n_latent), _MAX_WIDTH))
    for what, size, limit in sizes:
        if size > limit:
            raise config.error(f"{what} is {size:,}, and the limit is {limit:,}")
    if ssm.n_head % ssm.n_group:
        raise config.error(f"the SSM's {ssm.n_group} groups do not divide its {ssm.n_head} heads")
    if attention and attention.rope_base and (n_rotated := attention.n_rotated or attention.head_dim) % 2:
        raise config.error(f"RoPE rotates pairs, so it cannot cover {n_rotated} dimensions")


def check_aborts(spec: ModelSpec, report: Report) -> None:
    """Each warning names the builds, as a file is often run by another llama.cpp than the one at hand."""
    assert spec.ssm
    ssm, remedy = spec.ssm, "the llama.cpp of llama-cpp-python 0.3.38 does not"
    if spec.attention and not {ATTENTION, PARALLEL} & set(spec.layers):
        report.differ("the model has no attention layer; llama.cpp, up to llama-cpp-python 0.3.38's, aborts on that")
    if spec.family is Family.MAMBA2 and ssm.d_inner != 2 * spec.n_embd:
        shape = f"an inner size ({ssm.d_inner}) that is not twice the hidden size"
        report.warn(f"llama.cpp builds 7700 and 9222 abort on {shape}; {remedy}")
    if ssm.d_inner % ssm.d_state:
        shape = f"a state size ({ssm.d_state}) that does not divide the inner size ({ssm.d_inner})"
        report.warn(f"llama.cpp build 9222 aborts on {shape}; {remedy}")
    if ssm.d_conv not in _CUDA_CONVOLUTIONS and ssm.conv_channels % 128 == 0:  # or the CPU takes it
        report.warn(f"llama.cpp's CUDA backend aborts on a convolution that is {ssm.d_conv} wide")


def check_ignored_settings(config: Config, spec: ModelSpec, report: Report) -> None:
    for part in (config, config.section("ssm_cfg")):
        _check_dt_limit(part, report)
    if config.raw("sliding_window") not in (None, False, -1) and config.flag("use_sliding_window", default=True):
        window = config.size("sliding_window")
        if spec.attention and window < spec.n_ctx:
            report.differ(f"llama.cpp ignores sliding_window, so attention also sees over {window} tokens back")


def _check_dt_limit(config: Config, report: Report) -> None:
    for key in filter(config.__contains__, ("time_step_limit", "mamba_dt_limit", "dt_limit")):
        try:
            low, high = config.raw(key)
            low, high = float(low or 0), math.inf if high is None else float(high)
        except (TypeError, ValueError, OverflowError) as error:
            raise config.error(f"{key} should be a list of two numbers") from error
        if not (low <= 0 and high >= _F32_MAX):
            report.differ(f"llama.cpp ignores {key} ({low:g} to {high:g}), so logits differ wherever dt is outside it")
