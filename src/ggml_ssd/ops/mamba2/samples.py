"""The sizes, layouts and kernels on which the scan and the mixers are checked."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ggml_ssd.ops.mamba2.hard_inputs import HardInput
from ggml_ssd.ops.mamba2.planning import Shape
from ggml_ssd.ops.mamba2.problems import ROW_INPUTS, draw
from ggml_ssd.spec.jobs import AMPERE, Card

FUSED = ("fused", "fused-mma")
PATHS = (*FUSED, "gemm")


class Variant(NamedTuple):
    path: str
    precision: str = "fast"

    def __str__(self) -> str:
        return f"{self.path} {self.precision}"

    @property
    def counted_as(self) -> str:
        """The path in a plan, and in the counters."""
        return self.path.removesuffix("-mma")

    @property
    def settings(self) -> dict[str, str]:
        return {"GGML_SSD_SCAN": "auto" if self.path == "cpu" else self.path, "GGML_SSD_PRECISION": self.precision}


def variants(card: Card, paths: tuple[str, ...] = PATHS) -> list[Variant]:
    if not card.is_gpu:
        return [Variant("cpu")]
    present = [path for path in paths if path not in FUSED or card.compute_capability >= AMPERE]
    return [Variant(path, each) for path in present for each in ("fast", "strict")]


@dataclass(frozen=True)
class Sample:
    """Sizes and layouts that reach some part of a kernel."""

    sizes: tuple[Any, ...]  # n_head, head_dim, n_group, d_state, n_token, n_seq, n_snapshot
    draw: dict[str, Any] = field(default_factory=dict, hash=False)
    dtype: str = "float32"
    offset: int = 0  # elements before each array's first
    paths: tuple[str, ...] = PATHS
    large: bool = False

    def __str__(self) -> str:
        details = {**self.draw, "dtype": self.dtype != "float32" and self.dtype, "offset": self.offset}
        shown = (f" {name}={value}" for name, value in details.items() if value or name in self.draw)
        return "x".join(map(str, self.sizes)) + "".join(shown)

    def suits(self, variant: Variant) -> bool:
        has_no_kernel = variant.path in FUSED and variant.precision == "strict" and self.sizes[3] == 256
        return variant.path in (*self.paths, "cpu") and not has_no_kernel

    def drawn(self) -> HardInput:
        problem = draw(Shape(*self.sizes), **self.draw)
        return HardInput(replace(problem, **{name: getattr(problem, name).astype(self.dtype) for name in ROW_INPUTS}))


SCANS = [
    *(Sample((2, head_dim, 1, d_state, 200)) for head_dim, d_state in [(80, 128), (64, 64), (48, 96), (128, 256)]),
    Sample((2, 16, 2, 128, 129, 2, 3), {"ids": (1, -1)}),
    Sample((2, 64, 1, 128, 0), {"lengths": (65, 0, 1, 130), "ids": (2, 0, -1, 2), "n_slot": 3}),
    Sample((2, 64, 1, 128, 0, 1, 2), {"lengths": (65, 2, 130)}),
    Sample((2, 80, 1, 128, 130), offset=1),
    Sample((2, 32, 1, 64, 130), dtype="float16"),
    Sample((2, 32, 1, 64, 130), dtype="float16", offset=1),
    Sample((3, 7, 1, 3, 130), paths=("gemm",)),
    Sample((2, 33, 2, 300, 130), paths=("gemm",)),
    # With a head for each SM, a plan no longer splits the head dimension.
    Sample((128, 80, 8, 128, 70), paths=FUSED),
    Sample((64, 64, 8, 128, 200), paths=FUSED),
    Sample((16, 80, 8, 128, 600), paths=FUSED),  # B and C are prepared beside the scan
    Sample((4, 64, 2, 128, 0), {"lengths": (900, 70, 0, 800)}, paths=FUSED),  # relays
    Sample((24, 128, 1, 256, 70), paths=FUSED, large=True),
    Sample((128, 80, 8, 128, 1100), large=True),
]

MIXERS = [
    *(Sample((8, head_dim, 2, d_state, 70)) for head_dim, d_state in [(80, 128), (64, 64), (48, 96), (128, 256)]),
    Sample((4, 64, 2, 64, 2), {"norm": False}),
    Sample((4, 64, 2, 64, 129, 2), {"ids": (1, 0)}),
    Sample((4, 64, 2, 64, 65, 1, 3), {"ids": (2,)}),
    Sample((4, 64, 2, 64, 66, 2, 3), {"ids": (5, 1), "first_cell": 1}),
    Sample((64, 80, 8, 128, 130)),
    Sample((80, 64, 1, 128, 200)),  # warp-specialised, for more chunks than it has stages
    Sample((80, 64, 1, 64, 66, 1, 3), {"ids": (2,)}),
    Sample((16, 80, 8, 128, 1100), large=True),
    Sample((128, 80, 8, 128, 300), large=True),
]

SHORT_MIXERS = [
    *(
        Sample((8, head_dim, 2, d_state, n_token))
        for head_dim, d_state in [(80, 128), (64, 64), (96, 96), (256, 256)]
        for n_token in (4, 7, 19)  # each has a tile of its own
    ),
    Sample((4, 64, 2, 64, 1), {"norm": False}),
    Sample((4, 64, 2, 64, 1, 3), {"ids": (1, 0, 2)}),
    Sample((4, 64, 2, 64, 64, 1, 3), {"ids": (2,)}),
    Sample((4, 64, 2, 64, 2, 2, 3), {"ids": (5, 1), "first_cell": 1}),
    Sample((128, 80, 8, 128, 1, 8), {"ids": (7, 1, 2, 3, 4, 4, 6, 0)}, large=True),
    Sample((80, 64, 1, 128, 32), large=True),
]

# These get each range of values. The norm would magnify a row whose terms cancelled, with its error.
HARD_MIXER = Sample((8, 80, 2, 128, 512), {"norm": False})
HARD_SHORT_MIXER = Sample((4, 64, 2, 64, 64), {"norm": False})
