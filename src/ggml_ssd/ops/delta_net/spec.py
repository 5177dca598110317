"""The specs of the rules for gated delta nets. The size of their trials is a sequence's tokens."""

from functools import partial

from ggml_ssd.console import positive_int
from ggml_ssd.ops.delta_net.in_host import Mixing, Node
from ggml_ssd.ops.delta_net.problems import MODELS, SHAPE_FORM, Shape, parse_heads
from ggml_ssd.ops.delta_net.torch_columns import TORCH_COLUMNS
from ggml_ssd.spec import Card, Case, Job, Option, Row, Spec, Trial
from ggml_ssd.spec.benchmark import ANY_DEVICE, FLOOR, HOST, STOCK
from ggml_ssd.spec.jobs import HOST_RUNS


def _tuned(n_token: int, n_seq: int = 1) -> Mixing:
    return Mixing(Shape(*MODELS["qwen-35b"], n_token, n_seq))


def _mixers(n_token: int) -> dict[str, Mixing]:
    """The ways through the caches, and magnitudes that F16 lacks."""
    one, three = Shape(2, 4, n_token), Shape(1, 2, n_token, 3)
    return {
        "tiled heads": Mixing(Shape(2, 6, n_token)),
        "grouped heads": Mixing(Shape(2, 6, n_token), mapping="grouped"),
        "another cell": Mixing(one, ids=(0,), first_cell=1),
        "own cells": Mixing(three, first_cell=1, n_cell=5),
        "rotated cells": Mixing(three, ids=(1, 2, 0)),
        "a shared source": Mixing(three, ids=(2, 2, 2), first_cell=1),
        "snapshots": Mixing(one, 4, ids=(2,)),
        "snapshots of crossed sequences": Mixing(three, 3, ids=(4, 0, 5)),
        "large values": Mixing(one, v_scale=1e5),
        "steep decays": Mixing(one, g_scale=1e3),
        "no decay": Mixing(one, g_scale=0),
    }


class _AnyDeltaNetSpec(Spec):
    columns = {"stock": STOCK, "host": HOST, "floor": FLOOR}
    shape_form, models = SHAPE_FORM, MODELS
    shapes = tuple(MODELS)

    def workload(self, row: Row) -> Mixing:
        return Mixing(Shape(*parse_heads(row.shape), row.size, row.choices.get("batch", 1)))

    def _cases(self, path: str, usual: tuple[int, ...], lengths: tuple[int, ...]) -> list[Case]:
        named = {f"{name}, {n} tokens": work for n in usual for name, work in _mixers(n).items()}
        named |= {f"{n} tokens": Mixing(Shape(1, 2, n), 4) for n in lengths}
        return [self.case(path, name, work) for name, work in named.items()]

    def _full_cases(self, path: str, *batches: tuple[int, int]) -> list[Case]:
        """Only these fill a card."""
        return [
            self.case(
                path, f"{name}, {n_seq} x {n_token} tokens", Mixing(Shape(*heads, n_token, n_seq)), True, HOST_RUNS
            )
            for name, heads in MODELS.items()
            for n_seq, n_token in batches
        ]


class DeltaNetSpec(_AnyDeltaNetSpec):
    rule, rival = "delta_net", "short_delta_net"
    subject = "one gated delta net mixer: all between a layer's projections"
    columns = {**_AnyDeltaNetSpec.columns, **TORCH_COLUMNS}
    sizes = dict.fromkeys(ANY_DEVICE, (128, 512, 2048))
    example = "--shapes qwen-35b --tokens 512"

    def jobs(self, card: Card, sanitized: bool) -> list[Job]:
        cases = self._cases("mixer", (70,), (65, 128, 200)) + self._full_cases("mixer", (1, 200))
        nodes = {"one sequence": Node(Shape(2, 4, 70)), "snapshots": Node(Shape(1, 2, 70, 2), 3)}
        return [self.job(cases + [self.case("node", f"the node alone, {name}", each) for name, each in nodes.items()])]

    def trials(self, card: Card) -> list[Trial]:
        return [self.trial([_tuned], (65, 256, 1024))]


class ShortDeltaNetSpec(_AnyDeltaNetSpec):
    rule, rival = "short_delta_net", "delta_net"
    least_capability = 75
    has_few_tokens = True
    subject = "one gated delta net mixer of short sequences"
    sizes = dict.fromkeys(ANY_DEVICE, (1, 4, 32))
    options = (
        Option("--batch", "sequences", (1, 4, 32), {"nargs": "+", "type": positive_int, "metavar": "N"}, "batch"),
    )
    example = "--shapes qwen-35b --tokens 1 4 --batch 1 8"

    def jobs(self, card: Card, sanitized: bool) -> list[Job]:
        cases = self._cases("recurrent", (1, 5), (1, 2, 3, 4, 8, 9, 17, 64))
        return [self.job(cases + self._full_cases("recurrent", (1, 1), (1, 4), (8, 1)))]

    def trials(self, card: Card) -> list[Trial]:
        return [self.trial([partial(_tuned, n_seq=n_seq) for n_seq in (1, 8)], (1, 16, 64))]
