"""The specs of the rules for products. The size of their trials is the tokens."""

from dataclasses import replace
from functools import partial
from itertools import cycle

from ggml_ssd.ggml.glu import GLUS
from ggml_ssd.ops.linear.humming import HUMMING
from ggml_ssd.ops.linear.workload import (
    FOLDS,
    BesideStock,
    FeedForwards,
    GatedProducts,
    HandedOver,
    Product,
    Siblings,
    Sizes,
    named_product,
)
from ggml_ssd.spec import Card, Case, Column, Job, Row, Spec, Trial, require
from ggml_ssd.spec.benchmark import GPU, STOCK, types_option
from ggml_ssd.spec.jobs import ADA, AMPERE, HOPPER
from ggml_ssd.weight_types import (
    BF16,
    EXACT_TYPES,
    F8_E4M3,
    F32,
    PATHS,
    SKINNY_TYPES,
    WEIGHT_TYPES,
    WeightType,
    find_weight_type,
)

# The wgmma kernel's tiles have 256 rows and 128 or 256 tokens, and its steps 128 columns.
_RAGGED = Sizes(516, 288, 129)
_STREAM_K = Sizes(132, 4096, 129)  # so few tiles, of so many steps, that several blocks share each
_LONG_STREAM_K = Sizes(132, 16416, 129)
_SEVERAL_WAVES = Sizes(9220, 544, 900)
_FOLDED = Sizes(512, 768, 131)
_BESIDE_STOCK = Sizes(128, 1024, 96)
_HANDED_OVER = Sizes(132, 544, 301)

# A type only decides how blocks are decoded, which small products show. So the large ones are for these types alone.
_COMMON = ("q4_0", "q5_0", "q5_1", "q8_0", "q4_K", "q5_K", "q6_K", "iq4_nl", "iq4_xs", "f16", "bf16", "f8_e4m3")
COMMON_TYPES = tuple(map(find_weight_type, _COMMON))
_Q4_K, _Q5_0, _Q6_K, _Q8_0, _F16 = map(find_weight_type, ("q4_K", "q5_0", "q6_K", "q8_0", "f16"))

_MIXED = ((_Q6_K, 300), (_Q4_K, 132), (_Q8_0, 4))

_TUNED_TOKENS = (16, 32, 64, 128, 256, 512, 1024, 2048)
_CHECKED_ROWS = 64


def _tuned(kind: WeightType, n_row: int, n_token: int) -> Product:
    return Product(kind, Sizes(n_row, 4096, n_token))


def _engines(kind: WeightType, card: Card) -> list[str]:
    """That the tuner chooses among. Each is a value of GGML_SSD_PROJECTION, and the first wins a tie."""
    is_hopper = card.compute_capability == HOPPER
    needs_mma = card.compute_capability >= AMPERE and not is_hopper
    usable = {"wgmma": is_hopper, "mma": needs_mma, "cublas": True, "int8": needs_mma}
    return [path for path in usable if usable[path] and path in kind.paths]


class _ProductSpec(Spec):
    shape_form = "ROWSxCOLUMNS"
    shapes = ("10240x5120",)

    def workload(self, row: Row) -> Product:
        kind, (n_row, n_column) = find_weight_type(row.choices["type"]), self.parse(row.shape)
        unit, n_value = kind.column_unit, max(n_row * n_column, n_row * row.size, n_column * row.size)
        require(n_column % unit == 0, f"{kind.name} needs columns in multiples of {unit}, not {n_column}")
        require(n_value < 1 << 31, f"{row.shape} at {row.size} tokens is too large: a matrix has under 2^31 values")
        return Product(kind, Sizes(n_row, n_column, row.size), n_row // _CHECKED_ROWS | 1)  # odd, to meet all of a tile


class ProjectionSpec(_ProductSpec):
    rule, rival = "projection", "skinny"
    least_capability = 1
    subject = "one product, with the conversion of its operands"
    columns = {
        "stock": STOCK,
        **{path: Column("ours on that path", usual_on=GPU, setting=path, path=path) for path in PATHS},
        **{each: Column("ours with that setting", usual_on=(), setting=each) for each in ("auto", "on", "fp8")},
        "humming": HUMMING,
    }
    sizes = {"cuda": (128, 512, 2048), "cpu": (32,)}
    options = (types_option("q4_K", "q8_0", "f16", "f8_e4m3"),)
    example = "--types q4_K q8_0 f16 --shapes 10240x5120 --tokens 2048"

    def _case(self, path: str, kind: WeightType, sizes: Sizes, fold: str = "") -> Case:
        """cuBLAS's FP8, which stock uses too, needs rows in multiples of 16."""
        row_unit = 16 if path == "fp8-cublas" or kind == F8_E4M3 else 4
        fitted = sizes._replace(n_row=sizes.n_row + -sizes.n_row % row_unit)
        return self.case(path, *named_product(kind, fitted, fold), large=sizes == _SEVERAL_WAVES)

    def _job(self, path: str, sanitized: bool) -> Job:
        others = [(_STREAM_K, WEIGHT_TYPES), (_LONG_STREAM_K, COMMON_TYPES), (_SEVERAL_WAVES, COMMON_TYPES)]
        chosen = [(_RAGGED, WEIGHT_TYPES), *([] if sanitized else others)]
        cases = [self._case(path, kind, sizes) for sizes, kinds in chosen for kind in kinds if path in kind.paths]
        cases += [self._case(path, _Q8_0, _FOLDED, fold) for fold in FOLDS]
        if "fp8" not in path:
            cases.append(self.case(path, "q6_K and two more types, with biases", Siblings(_MIXED, 512, 131)))
        if sanitized and path in ("wgmma", "mma", "int8"):
            cases += [self._case(path, _Q8_0, sizes) for sizes in (_SEVERAL_WAVES, _STREAM_K)]
        if path == "int8" and not sanitized:
            cases += [
                self.case(path, f"{kind.name} beside stock, {name}", BesideStock(kind, _BESIDE_STOCK, outliers=size))
                for kind in WEIGHT_TYPES
                for name, size in (("normal", 1), ("with outliers", 30), ("with huge outliers", 3000))
                if kind.suits_int8
            ]
        if path == "wgmma":
            cases.append(self.case(path, "q8_0 handed over", HandedOver(_Q8_0, _HANDED_OVER)))
        settings = {"GGML_SSD_PROJECTION": path}
        return Job(f"projection {path}", cases, settings, in_host=True, uses_cublas="cublas" in path)

    def jobs(self, card: Card, sanitized: bool) -> list[Job]:
        is_hopper, has_fp8 = card.compute_capability == HOPPER, card.compute_capability >= ADA
        usable = {"wgmma": is_hopper, "cublas": True, "fp8-cublas": is_hopper, "fp8-mma": has_fp8}
        usable |= dict.fromkeys(("mma", "int8"), card.compute_capability >= AMPERE)
        return [self._job(path, sanitized) for path in usable if usable[path]]

    def trials(self, card: Card) -> list[Trial]:
        """The shapes are those of a model of 8B parameters. Hopper's defaults for the unquantized types count the
        neighbours that are folded in, which are not timed here."""
        return [
            self.trial_of_type(
                kind,
                [partial(_tuned, kind, n_row) for n_row in (4096, 12288)],
                _TUNED_TOKENS,
                engines=_engines(kind, card),
            )
            for kind in WEIGHT_TYPES
            if kind.is_quantized or card.compute_capability != HOPPER
        ]


# On tensor cores a block has 128 rows and 8 to 64 tokens, and its steps have 128 columns.
_EACH_TYPE = [Sizes(37, 288, 1), Sizes(37, 1312, 9)]
_ONE_TYPE = [Sizes(20, 8224, 3), Sizes(20, 4128, 33), Sizes(300, 32, 8), Sizes(300, 672, 127), Sizes(5, 31744, 1)]
# Up to 8 tokens, a warp has 256 columns and a tile 16 rows. Long rows take several blocks.
_EACH_TYPE += [Sizes(37, 1344, 7)]
_FEW = [Sizes(5, 256, 2), Sizes(100, 4480, 3), Sizes(20, 15680, 8), Sizes(9, 32768, 6), Sizes(2500, 576, 4)]
# From 9 on, a tile has up to 256 rows and a step 256 columns. Rows in multiples of 4 come by a tensor map.
_EACH_TYPE += [Sizes(36, 1984, 10)]
_BATCH = [Sizes(5, 256, 16), Sizes(270, 832, 17), Sizes(20, 9536, 33), Sizes(200, 1024, 127), Sizes(2500, 512, 9)]
_EXACT = [Sizes(300, 320, 1), Sizes(37, 1344, 8), Sizes(20, 15680, 2)]
_LARGE = [Sizes(10304, 2688, 1), Sizes(4480, 15680, 4), Sizes(131072, 256, 32), Sizes(131072, 2048, 8)]
_LARGE += [Sizes(4480, 15680, 32), Sizes(22656, 4480, 100)]
_FEW_FOLDED = [Sizes(48, 768, 9), Sizes(48, 3136, 5), Sizes(48, 768, 1)]
_SIBLINGS = {
    "three types": [Siblings(_MIXED, 512, n_token) for n_token in (1, 5, 33)],
    "seven products": [Siblings([(_Q5_0, 12 * n) for n in range(1, 8)], 288, n_token) for n_token in (1, 2)],
    "seven of long rows": [Siblings([(_Q5_0, 4 * n) for n in range(1, 8)], 3136, n_token) for n_token in (2, 11)],
    "exact weights among them": [Siblings(((_Q5_0, 132), (F32, 48), (_F16, 4), (BF16, 36)), n, 1) for n in (96, 2080)],
}
_LARGE_SIBLINGS = [
    Siblings(((_Q6_K, 10240), (_Q4_K, 6144), (F32, 48), (BF16, 48)), 5120, 1),
    Siblings(((_Q6_K, 8192), (_Q4_K, 4096), (_Q8_0, 32), (_Q8_0, 32)), 2048, 32),
    Siblings(((_Q4_K, 4096), (_Q4_K, 1024), (_Q6_K, 1024)), 4096, 8),
]


def skinny_path(card: Card, n_column: int, n_token: int) -> str:
    """For quantized weights, with the rule on."""
    is_regular = n_column % 64 == 0 and n_column >= 256 and (n_token <= 32 or card.compute_capability == HOPPER)
    return "matvec" if n_token == 1 else "mma" if not is_regular else "few" if n_token <= 8 else "batch"


class SkinnySpec(_ProductSpec):
    rule, rival = "skinny", "projection"
    has_few_tokens = True
    subject = "one product of few tokens"
    columns = {
        "stock": STOCK,
        "on": Column("ours", usual_on=GPU, setting="on"),
        "auto": Column("ours only where it is on by default", usual_on=(), setting="auto"),
        "humming": HUMMING,
    }
    sizes = {"cuda": (1, 4, 8, 32, 64, 127), "cpu": (1,)}
    options = (types_option("q4_K", "q5_0", "q8_0"),)
    example = "--types q4_K q5_0 --tokens 1 8 32"

    def _case(self, card: Card, kind: WeightType, sizes: Sizes, fold: str = "") -> Case:
        name, work = named_product(kind, sizes, fold)
        path = skinny_path(card, *work.sizes[1:]) if kind.is_quantized else "few"
        return self.case(path, name, work, sizes in _LARGE)

    def _gated(self, card: Card, work: GatedProducts, large: bool = False) -> Case:
        path = skinny_path(card, *work.sizes[1:]) if work.kind.is_quantized else "few"
        return self.case(
            path, "a {} of {}, {}x{}, {} tokens".format(work.glu, work.kind.name, *work.sizes), work, large
        )

    def jobs(self, card: Card, sanitized: bool) -> list[Job]:
        cases = [self._case(card, kind, sizes) for sizes in _EACH_TYPE for kind in SKINNY_TYPES]
        cases += [self._case(card, _Q5_0, sizes) for sizes in _ONE_TYPE]
        cases += [self._case(card, kind, sizes) for sizes in _FEW + _BATCH for kind in (_Q4_K, _Q6_K, _Q5_0)]
        cases += [self._gated(card, GatedProducts(_Q6_K, Sizes(44, 3072, n), glu=glu)) for glu in GLUS for n in (1, 3)]
        cases += [self._case(card, kind, sizes) for sizes in _EXACT for kind in EXACT_TYPES]
        cases += [self._case(card, kind, Sizes(48, 1344, 3), fold) for kind, fold in zip(cycle(EXACT_TYPES), FOLDS)]
        cases += [self._gated(card, GatedProducts(BF16, Sizes(44, 1344, 1)))]
        cases += [self._gated(card, GatedProducts(_Q5_0, Sizes(1204, 320, n))) for n in (1, 8)]
        cases += [self._gated(card, GatedProducts(_Q4_K, Sizes(14336, 4096, n)), large=True) for n in (1, 4, 16, 64)]
        cases += [self._gated(card, GatedProducts(_Q5_0, Sizes(n_row, 576, 19))) for n_row in (130, 132)]
        cases += [self._case(card, _Q5_0, sizes, fold) for sizes in _FEW_FOLDED for fold in FOLDS]
        cases += [self._siblings(card, name, each) for name, works in _SIBLINGS.items() for each in works]
        cases += [self._siblings(card, "a mixer's inputs", each, large=True) for each in _LARGE_SIBLINGS]
        return [self.job(cases + [self._case(card, _Q5_0, sizes) for sizes in _LARGE])]

    def _siblings(self, card: Card, name: str, work: Siblings, large: bool = False) -> Case:
        name = f"{name}, rows of {work.n_column}, {work.n_token} tokens"
        return self.case(skinny_path(card, work.n_column, work.n_token), name, replace(work), large)

    def trials(self, card: Card) -> list[Trial]:
        """One token has a kernel of its own, and so a case of its own."""
        return [
            self.trial_of_type(kind, [partial(FeedForwards, kind)], tokens, part)
            for kinds, several in ((SKINNY_TYPES, (2, 5, 9, 32, 127)), (EXACT_TYPES, (2, 5, 8)))
            for tokens, part in (((1,), "/1"), (several, ""))
            for kind in kinds
        ]
