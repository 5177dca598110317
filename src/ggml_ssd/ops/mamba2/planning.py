"""Which path a scan would take on a device, and with how much scratch. Nothing here needs arrays or a GPU."""

from ctypes import Structure
from dataclasses import dataclass

from ggml_ssd.interop import capi
from ggml_ssd.interop.device import UNREAD_POINTER, Device, check_count
from ggml_ssd.interop.header import STRUCTS, struct

# The enums of the header: a name's position is its value.
PATHS = ("auto", "fused", "gemm", "cpu", "fused-mma")
PRECISIONS = ("fast", "strict")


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

    def params(self) -> Structure:
        """The C struct with these sizes and no tensors."""
        return struct("scan_params", self, cu_seqlens=UNREAD_POINTER if self.ragged else None)


@dataclass(frozen=True)
class Plan:
    path: str
    scratch_bytes: int
    text: str

    def __str__(self) -> str:
        return self.text


def scan_options(path: str, precision: str) -> Structure:
    for argument, value, names in (("path", path, PATHS), ("precision", precision, PRECISIONS)):
        if value not in names:
            raise capi.ArgumentError(f"{argument}: expected one of {', '.join(names)}, got {value!r}")
    return STRUCTS["scan_options"](PATHS.index(path), PRECISIONS.index(precision))


def plan(shape: Shape, device: Device, *, path: str = "auto", precision: str = "fast") -> Plan:
    """Plans a scan of `shape` on `device`, or raises UnsupportedError with the reason why `path` cannot run it."""
    return plan_params(shape.params(), scan_options(path, precision), device)


def plan_params(params: Structure, options: Structure, device: Device) -> Plan:
    """The tensors' types and strides can change the kernel, but not the path or the scratch."""
    chosen = struct("plan")
    capi.library().ggml_ssd_scan_plan(params, options, device.facts(), chosen)
    return Plan(PATHS[chosen.path], chosen.scratch_bytes, chosen.text.decode())
