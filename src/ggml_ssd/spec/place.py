"""The device that a workload runs on: through a framework's arrays, or inside the host."""

import ctypes
import importlib.util
import math
from dataclasses import dataclass
from functools import cached_property

from ggml_ssd.errors import UserError
from ggml_ssd.ggml import Backend, Ggml, Graph, count_by_rule
from ggml_ssd.hosts import Host, find_host
from ggml_ssd.interop.frameworks import CuPy, Framework, Torch, framework_for

# The sets together are several times the last-level cache. A GPU gets more, to hide the launch of its graph.
_ROTATED_BYTES = 256 << 20
_SETS = {"cuda": (4, 32), "cpu": (2, 8)}


@dataclass
class Place:
    """It starts only what is asked for. Until then it can be pickled."""

    device: str  # "cuda" or "cpu"
    host: Host | None = None  # None: the default one
    n_thread: int | None = 2
    ordinal: int = 0  # of the host's CUDA device
    sanitized: bool = False
    quiet: bool = False  # the host logs only its errors

    @cached_property
    def framework(self) -> Framework:
        """Under a sanitizer each array is an allocation of its own, of its exact size, so a stray access shows."""
        if not self.sanitized:
            return framework_for(self.device)
        framework = CuPy(0)
        framework.module.cuda.set_allocator(None)
        return framework

    @cached_property
    def torch(self) -> Torch:
        if not importlib.util.find_spec("torch"):
            raise UserError("PyTorch is not installed; it is the extra ggml-ssd[torch]")
        framework = Torch(0 if self.device == "cuda" else None)
        if self.device == "cuda" and not framework.module.cuda.is_available():
            raise UserError("this PyTorch cannot use CUDA")
        framework.module.set_num_threads(self.n_thread)
        return framework

    @cached_property
    def _started(self) -> tuple[Ggml, str, Backend]:
        ggml, name = Ggml(self.host or find_host()), f"CUDA{self.ordinal}" if self.device == "cuda" else "CPU"
        if self.quiet:
            ggml.log_only_errors()
        self.host = ggml.host
        return ggml, name, ggml.stock(name, self.n_thread)

    @cached_property
    def stock(self) -> Backend:
        """The host's device, as it is."""
        return self._started[2]

    @cached_property
    def backend(self) -> Backend:
        """The host's device, with ours attached."""
        return self.new_backend()

    def new_backend(self) -> Backend:
        """Another such instance, which is the caller's to close."""
        ggml, name, _ = self._started
        return ggml.ours(name, self.n_thread)

    @property
    def api(self) -> ctypes.CDLL:
        return self.stock.api

    def count_sets(self, n_byte: int) -> int:
        """The copies of inputs to rotate through, so that no call finds its own in the cache."""
        fewest, most = _SETS[self.device]
        return min(max(math.ceil(_ROTATED_BYTES / n_byte), fewest), most)

    def compute(self, graph: Graph, rule: str, path: str, n_take: int = 1) -> None:
        """Computes an allocated graph, and shows by the counters that `rule` took it, `n_take` times on `path`."""
        backend = self.backend
        counts = count_by_rule(lambda: graph.compute(backend))[rule]
        if counts.paths != {path: n_take}:
            reasons = "".join(f"; it declined because {reason}" for reason in counts.declined)
            raise UserError(f"the rule {rule} took {dict(counts.paths) or 'nothing'}, not {n_take} on {path}{reasons}")

    def empty_cache(self) -> None:
        """PyTorch keeps the memory of tensors that are gone, which the host may need."""
        if "torch" in vars(self):
            self.torch.module.cuda.empty_cache()

    def close(self) -> None:
        for name in ("stock", "backend"):
            if backend := vars(self).get(name):
                backend.close()
