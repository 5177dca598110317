"""Faster Mamba-2 and Nemotron-H for an unmodified llama.cpp."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ggml_ssd.hosts.in_process import enable
from ggml_ssd.library import library_path

if TYPE_CHECKING:
    from ggml_ssd.ops import decode_attention, index_pages, plan, plan_attention, plan_index, scan
    from ggml_ssd.ops.delta_net.fla import chunk_gated_delta_rule as chunk_gated_delta_rule
    from ggml_ssd.ops.mamba2.combined import mamba_chunk_scan_combined as mamba_chunk_scan_combined

_NEED_TORCH = {"chunk_gated_delta_rule": "delta_net.fla", "mamba_chunk_scan_combined": "mamba2.combined"}

# Without those, so that a star import does not need PyTorch.
__all__ = ["decode_attention", "enable", "index_pages", "library_path", "plan", "plan_attention", "plan_index", "scan"]


def __getattr__(name: str) -> Any:
    # The ops bring in NumPy, which `ggml-ssd run` should not wait for.
    if name in __all__:
        return getattr(import_module("ggml_ssd.ops"), name)
    if name in _NEED_TORCH:
        if not find_spec("torch"):
            raise ModuleNotFoundError(f"{name} needs PyTorch; it is the extra ggml-ssd[torch]", name="torch")
        return getattr(import_module(f"ggml_ssd.ops.{_NEED_TORCH[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
