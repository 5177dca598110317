"""Refuses an array that means more than its memory holds, as the kernels see nothing else."""

import sys
from types import ModuleType

from ggml_ssd.interop.frameworks import Array


def _torch_of(array: Array) -> ModuleType | None:
    torch = sys.modules.get("torch")
    return torch if torch and isinstance(array, torch.Tensor) else None


def check_plain(array: Array, op: str) -> None:
    """Before any other library views it, because DLPack drops most of these flags."""
    if (masked := sys.modules.get("numpy.ma")) and isinstance(array, masked.MaskedArray) and masked.is_masked(array):
        raise ValueError("has masked values; pass .filled()")
    if not getattr(getattr(array, "dtype", None), "isnative", True):
        raise ValueError(f"expected this machine's byte order, got {array.dtype}")
    if not (torch := _torch_of(array)):
        return
    if array.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{op} has no backward pass; detach the tensor or use torch.no_grad()")
    if torch.autograd.forward_ad.unpack_dual(array).tangent is not None:
        raise ValueError(f"{op} has no forward derivative; pass the primal tensor")
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if torch.jit.is_tracing() or (proxies and proxies.get_proxy_mode()):
        raise ValueError(f"is being traced, and a trace cannot record {op}")
    if array.is_neg():
        raise ValueError("is a negated view; pass .resolve_neg()")
    if array.layout != torch.strided or (array.numel() and not array.data_ptr()):
        raise ValueError("has no dense memory of its own, as with a sparse, fake or wrapped tensor")


def mark_written(array: Array) -> None:
    """Autograd then refuses a backward pass that needs the old values."""
    if torch := _torch_of(array):
        torch.autograd.graph.increment_version(array)
