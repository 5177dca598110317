"""A GGUF tensor as a list of runs of a checkpoint's values.

That one form covers splitting a fused matrix, stacking experts, reordering rows and folding in a multiplier.
"""

from dataclasses import dataclass

from .stored import StoredTensor


@dataclass(frozen=True)
class Run:
    source: StoredTensor | None  # None: zeros
    start: int
    count: int
    scale: float = 1.0


def whole(*sources: StoredTensor) -> list[Run]:
    return [Run(source, 0, source.size) for source in sources]


def rows(source: StoredTensor, first: int, n_row: int, scale: float = 1.0) -> Run:
    """Rows are counted through all the leading axes."""
    return Run(source, first * source.shape[-1], n_row * source.shape[-1], scale)
