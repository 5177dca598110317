"""What a rule gives `ggml-ssd tune`. A *trial* holds it to stock's results on one card, and finds where it gains."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from ggml_ssd.spec.workload import Work

# An NMSE. Stock rounds the activations of a quantized product to 8 bits, which gives it up to 1e-3 in a routed block.
STOCK_TOLERANCE = 1e-2


class Rank(IntEnum):
    """Trials run in this order, which counts when there is not time for them all."""

    COMMON_FEW_TOKENS = 0
    COMMON = 1
    OTHER = 2
    OTHER_FEW_TOKENS = 3

    @property
    def has_few_tokens(self) -> bool:
        """Its rule would take nodes of the others' trials, so it needs another process."""
        return self in (Rank.COMMON_FEW_TOKENS, Rank.OTHER_FEW_TOKENS)

    @property
    def is_common(self) -> bool:
        return self <= Rank.COMMON


Build = Callable[[int], Work]  # the work of a size


@dataclass(frozen=True)
class Trial:
    rule: str
    builds: Sequence[Build]  # a size gains if it does in each
    sizes: Sequence[int]  # ascending, in the rule's own measure
    rank: Rank
    case: str = ""  # the part of the rule that it speaks for, such as a type of weights
    settings: Mapping[str, str] = field(default_factory=dict)  # with which the rule takes the work
    has_most: bool = False  # otherwise a gain at the largest size is taken to hold beyond it
    tolerance: float = STOCK_TOLERANCE
    # The paths to choose among, as the rule's setting and its counters name them. The first wins a tie, and one that
    # the backend declines is left out. With an empty name the rule's plan chooses.
    engines: Sequence[str] = ("",)
