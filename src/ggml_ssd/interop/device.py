"""What a plan knows of a device, and the check of the sizes that it is given."""

import functools
import os
from ctypes import Structure
from dataclasses import dataclass
from numbers import Integral

from ggml_ssd.interop import capi
from ggml_ssd.interop.header import struct

_INT32_MAX = 2**31 - 1
UNREAD_POINTER = 16  # for a field of which a plan asks only whether it is set

# The most shared memory for a block, by compute capability, as in cuda::arch_traits of NVIDIA's CCCL.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 110: 227, 120: 99, 121: 99}


def check_count(name: str, value: object, least: int = 1, most: int = _INT32_MAX) -> None:
    """ctypes would wrap a size that does not fit its field, without a word."""
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise capi.ArgumentError(f"{name}: expected an integer from {least} to {most}, got {value!r}")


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
        facts = struct("device")
        capi.library().ggml_ssd_cuda_device(ordinal, facts)
        return Device(facts.compute_capability, facts.n_processor, facts.shared_bytes)

    def facts(self) -> Structure:
        """The C struct."""
        for name, value in vars(self).items():
            check_count(name, value, least=0)
        return struct("device", self)
