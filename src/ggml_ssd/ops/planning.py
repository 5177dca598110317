"""Which path a scan would take on a device, and with how much scratch. Nothing here needs arrays or a GPU."""

import functools
import os
from dataclasses import dataclass
from numbers import Integral

from ggml_ssd.ops import capi

_INT32_MAX = 2**31 - 1
UNREAD_POINTER = 16  # for a field of which a plan asks only whether it is set


def check_count(name: str, value: object, least: int = 1, most: int = _INT32_MAX) -> None:
    """ctypes would wrap a size that does not fit its field, without a word."""
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise capi.ArgumentError(f"{name}: expected an integer from {least} to {most}, got {value!r}")


@dataclass(frozen=True)
class Shape:
    """The sizes of a scan. `n_token` counts each sequence's tokens, or in a ragged batch all of them together."""

    n_head: int
    head_dim: int
    n_group: int
    d_state: int
    n_token: int
    n_seq: int = 1
    n_snapshot: int = 1
    ragged: bool = False

    def __post_init__(self) -> None:
        for name in ("n_head", "head_dim", "n_group", "d_state", "n_seq", "n_snapshot"):
            check_count(name, getattr(self, name))
        check_count("n_token", self.n_token, least=0)

    @property
    def token_axes(self) -> tuple[int, ...]:
        """The leading axes of x, dt, B, C and y."""
        return (self.n_token,) if self.ragged else (self.n_seq, self.n_token)

    @property
    def state_axes(self) -> tuple[int, int, int]:
        """The axes of one sequence's state."""
        return (self.n_head, self.head_dim, self.d_state)

    def params(self) -> capi.ScanParams:
        """The C struct with these sizes and no tensors."""
        return capi.ScanParams(
            n_head=self.n_head,
            head_dim=self.head_dim,
            n_group=self.n_group,
            d_state=self.d_state,
            n_seq=self.n_seq,
            n_token=self.n_token,
            n_snapshot=self.n_snapshot,
            cu_seqlens=UNREAD_POINTER if self.ragged else None,
        )


@dataclass(frozen=True)
class Device:
    """What a plan knows of a device. Fill one in to plan for a card that is not there."""

    compute_capability: int  # 90 for 9.0; 0 for the CPU
    n_processor: int  # SMs, or CPU threads
    shared_bytes: int = 0  # the most shared memory that one block may ask for

    @staticmethod
    def cpu(n_thread: int | None = None) -> "Device":
        """The CPU with `n_thread` threads; by default, one for each core that this process may use."""
        if n_thread is None:
            n_thread = len(os.sched_getaffinity(0))
        check_count("n_thread", n_thread)
        return Device(0, n_thread)

    @staticmethod
    @functools.cache
    def cuda(ordinal: int = 0) -> "Device":
        facts = capi.DeviceFacts()
        capi.library().ggml_ssd_cuda_device(ordinal, facts)
        return Device(facts.compute_capability, facts.n_processor, facts.shared_bytes)

    def facts(self) -> capi.DeviceFacts:
        """The C struct."""
        return capi.DeviceFacts(self.compute_capability, self.n_processor, self.shared_bytes)


@dataclass(frozen=True)
class Plan:
    path: str
    scratch_bytes: int
    text: str

    def __str__(self) -> str:
        return self.text


def plan(shape: Shape, device: Device, *, path: str = "auto", precision: str = "fast") -> Plan:
    """Plans a scan of `shape` on `device`, or raises UnsupportedError with the reason why `path` cannot run it."""
    return plan_params(shape.params(), capi.options(path, precision), device)


def plan_params(params: capi.ScanParams, options: capi.ScanOptions, device: Device) -> Plan:
    """The tensors' types and strides can change the kernel, but not the path or the scratch."""
    chosen = capi.ScanPlan()
    capi.library().ggml_ssd_scan_plan(params, options, device.facts(), chosen)
    return Plan(capi.PATHS[chosen.path], chosen.scratch_bytes, chosen.text.decode())
