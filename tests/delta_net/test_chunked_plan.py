"""The chunked delta rule's plan, and what its C API refuses."""

import numpy as np
import pytest
from chunked_harness import ROWS

from ggml_ssd.interop import capi
from ggml_ssd.interop.header import struct
from ggml_ssd.ops import ArgumentError, Device, UnsupportedError
from ggml_ssd.ops.delta_net.launch import delta_rule
from ggml_ssd.ops.delta_net.problems import Shape, draw

H100, A100, RTX_3090 = Device(90, 132, 227 << 10), Device(80, 108, 163 << 10), Device(86, 82, 99 << 10)
RTX_5090 = Device(120, 170, 99 << 10)
QWEN = Shape(16, 32, 2048)


def plan(shape=QWEN, device=H100, mixer=None, n_warp=0, **fields):
    chosen = struct("delta_plan")
    capi.library().ggml_ssd_plan_delta(struct("delta_params", shape, **fields), mixer, n_warp, device.facts(), chosen)
    return chosen


@pytest.mark.parametrize(
    ("shape", "device", "words"),
    [
        (QWEN, H100, "64 chunks in 1 segments, 128 blocks of 32 channels on mma.sync, 4 stages by TMA"),
        (Shape(16, 48, 2048), H100, "96 blocks of 64 channels on wgmma"),
        (QWEN, RTX_3090, "64 blocks of 64 channels on mma.sync, 2 stages by cp.async"),
        (QWEN, RTX_5090, "128 blocks of 32 channels on mma.sync, 2 stages by TMA"),
        (Shape(4, 8, 2048), A100, "64 blocks of 16 channels on mma.sync"),
        (Shape(16, 48, 2048), H100, "in 1 segments"),
        (Shape(32, 32, 2048, gates_channels=True), H100, "in 1 segments"),
    ],
)
def test_choices(shape, device, words):
    assert words in plan(shape, device).text.decode()


@pytest.mark.parametrize("shape", [Shape(16, 48, 2048), Shape(16, 48, 1 << 20), Shape(32, 32, 4096, 8, True)], ids=str)
def test_scratch_is_bounded(shape):
    assert 30e6 < plan(shape, mixer=struct("delta_mixer")).scratch_bytes < 80e6


BF16 = dict.fromkeys(("q", "k", "v", "out"), struct("heads", type=capi.TYPES.index("bfloat16")))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"device": Device(75, 40, 64 << 10)}, UnsupportedError, "Ampere"),
        ({"v": struct("heads", stride_head=129)}, UnsupportedError, "aligned to 16 bytes"),
        ({"n_token": 2, "mixer": struct("delta_mixer")}, UnsupportedError, "history must lie within the new tokens"),
        ({"n_token": 1 << 30}, UnsupportedError, "too many tokens"),
        (BF16 | {"gates_channels": 1}, UnsupportedError, "needs F32"),
        ({"q": BF16["q"]}, ArgumentError, "k: its type"),
        ({"n_key_head": 3}, ArgumentError, "n_key_head: 3 does not divide"),
        ({"n_key_head": 0}, ArgumentError, "n_key_head: 0 is not positive"),
        ({"n_snapshot": -1}, ArgumentError, "n_snapshot"),
        ({"n_warp": 3}, ArgumentError, "n_warp"),
        ({"state_in": 16}, ArgumentError, "state: has 0 rows for 1 sequences"),
    ],
)
def test_refusals(arguments, error, words):
    with pytest.raises(error, match=words):
        plan(**arguments)


def test_a_call_needs_its_tensors_and_scratch(emulated_target):
    with pytest.raises(ArgumentError, match="q: it is NULL"):
        capi.library().ggml_ssd_delta_cuda(struct("delta_params", QWEN), None, 0, None, 0, 0, None)
    rows = [emulated_target.upload(getattr(draw(Shape(1, 1, 5)), name)) for name in ROWS]
    with pytest.raises(ArgumentError, match="scratch: the plan needs"):
        delta_rule(*rows, scratch=emulated_target.upload(np.zeros(100, np.uint8)))
