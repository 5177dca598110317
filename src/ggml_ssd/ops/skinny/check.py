"""The skinny products' cases for tools/gpu-check and tools/sanitize."""

from ggml_ssd.check.jobs import AMPERE, Card, Case, Check, Job, Timing
from ggml_ssd.ops.projection.check import FOLDS, Sizes, product_case
from ggml_ssd.weight_types import WEIGHT_TYPES, WeightType, find_weight_type

SKINNY_TYPES = tuple(kind for kind in WEIGHT_TYPES if kind.is_quantized)

# On tensor cores a block has 128 rows and 8 to 64 tokens, and its steps have 128 columns.
_EACH_TYPE = [Sizes(37, 288, 1), Sizes(37, 1312, 9)]
_ONE_TYPE = [Sizes(20, 8224, 3), Sizes(20, 4128, 33), Sizes(300, 32, 8), Sizes(300, 672, 127), Sizes(5, 31744, 1)]
_LARGE = [Sizes(10304, 2688, 1), Sizes(4480, 15680, 4), Sizes(131072, 256, 32)]
_FOLDED = [Sizes(48, 768, 5), Sizes(48, 768, 1)]
_Q5_0 = find_weight_type("q5_0")


def _case(kind: WeightType, sizes: Sizes, fold: str = "", large: bool = False) -> Case:
    return product_case("skinny", "matvec" if sizes.n_token == 1 else "mma", kind, sizes, fold, large)


def for_card(card: Card) -> Check:
    if card.compute_capability < AMPERE:
        return Check()
    cases = [_case(kind, sizes) for sizes in _EACH_TYPE for kind in SKINNY_TYPES]
    cases += [_case(_Q5_0, sizes) for sizes in _ONE_TYPE]
    cases += [_case(_Q5_0, sizes, fold) for sizes in _FOLDED for fold in FOLDS]
    cases += [_case(_Q5_0, sizes, large=True) for sizes in _LARGE]
    job = Job("skinny", cases, {"GGML_SSD_SKINNY": "on"}, in_host=True)
    label = "{type} {n_row}x{n_column}, {n_token} tokens"
    return Check([job], [job], Timing("--skinny --types q4_K q5_0 --tokens 1 8 32", label, ours="on"))
