"""How a rule is described, once, for the three drivers: `ggml-ssd bench`, tools/gpu-check and `ggml-ssd tune`.

A `workload` has the rule's inputs, graph, reference, bound, bytes and FLOPs, and runs on a `place`. The rule's `Spec`
says which workloads each driver gets: the rows of a `benchmark`, the cases of `jobs`, and the sizes of `trials`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from ggml_ssd.console import parse_shape
from ggml_ssd.errors import require
from ggml_ssd.spec.benchmark import HOST, STOCK, Column, Option, Row
from ggml_ssd.spec.jobs import AMPERE, Card, Case, Job, in_host
from ggml_ssd.spec.trials import STOCK_TOLERANCE, Build, Rank, Trial
from ggml_ssd.spec.workload import Workload
from ggml_ssd.weight_types import WeightType

__all__ = ["Card", "Case", "Column", "Job", "Option", "Row", "Spec", "Trial", "require"]


class Spec(ABC):
    rule: str  # as the counters name it
    on = "on"  # the value of GGML_SSD_RULE with which it takes all that it can, if it needs one
    rival = ""  # a rule that takes the same nodes at other sizes
    inner_rules: tuple[str, ...] = ()  # that count within it, and may hold its reason for declining
    least_capability = AMPERE  # 0 includes the CPU
    has_few_tokens = False

    subject: str  # what a row of the benchmark computes, with its article
    columns: Mapping[str, Column] = {"stock": STOCK, "host": HOST}
    shape_form: str  # of a value of --shapes, like HEADSxQUERIES[xSEQUENCES]
    models: Mapping[str, Sequence[int]] = {}  # the shapes that have names
    shapes: tuple[str, ...]  # the default
    unit = "tokens"  # what --tokens counts
    sizes: Mapping[str, Sequence[int]]  # its default, for a shape or else for a device
    options: Sequence[Option] = ()
    example: str  # arguments after the rule's flag: the help shows them, and tools/gpu-check times them
    cpu_example = ""  # those that it times on the CPU

    def __init__(self, name: str) -> None:
        self.name = name  # on the command line

    @abstractmethod
    def workload(self, row: Row) -> Workload:
        """What the benchmark times. It raises `UserError` for a row that makes no sense."""

    @abstractmethod
    def jobs(self, card: Card, sanitized: bool) -> list[Job]:
        """For tools/gpu-check, on a card that the rule runs on. A sanitized job runs under each sanitizer."""

    @abstractmethod
    def trials(self, card: Card) -> list[Trial]:
        """For the tuner."""

    def runs_on(self, card: Card) -> bool:
        return card.compute_capability >= self.least_capability

    @property
    def forced(self) -> dict[str, str]:
        return {f"GGML_SSD_{self.rule.upper()}": self.on} if self.on else {}

    def alone(self, value: str) -> dict[str, str]:
        """The settings that give the rule's own this value, and keep its rival away."""
        return dict.fromkeys(self.forced, value) | ({f"GGML_SSD_{self.rival.upper()}": "off"} if self.rival else {})

    def default_sizes(self, shape: str, device: str) -> Sequence[int]:
        return self.sizes.get(shape) or self.sizes[device]

    def parse(self, shape: str) -> Sequence[int]:
        return parse_shape(shape, self.shape_form, self.models)

    def jobs_on(self, card: Card, sanitized: bool = False) -> list[Job]:
        return self.jobs(card, sanitized) if self.runs_on(card) else []

    def job(self, cases: Sequence[Case], suffix: str = "") -> Job:
        return Job(self.name + suffix, cases, self.forced, in_host=True)

    def case(self, path: str, name: str, workload: Workload, large: bool = False, n_run: int = 1) -> Case:
        """The rule must take the workload on `path`, inside the host."""
        return Case(name, partial(in_host, self.rule, path, n_run, workload), large)

    def trial(
        self,
        builds: Sequence[Build],
        sizes: Sequence[int],
        case: str = "",
        common: bool = True,
        tolerance: float = STOCK_TOLERANCE,
    ) -> Trial:
        ranks = (Rank.OTHER_FEW_TOKENS, Rank.COMMON_FEW_TOKENS) if self.has_few_tokens else (Rank.OTHER, Rank.COMMON)
        return Trial(self.rule, builds, sizes, ranks[common], case, self.forced, self.has_few_tokens, tolerance)

    def trial_of_type(
        self,
        kind: WeightType,
        builds: Sequence[Build],
        sizes: Sequence[int],
        part: str = "",
        engines: Sequence[str] = (),
    ) -> Trial:
        """The common types are those of a Q4_K_M or Q8_0 file. With no engines to choose among, the plan chooses."""
        # On Blackwell, stock rounds the activations of FP4 weights to 4 bits.
        tolerance = 20 * STOCK_TOLERANCE if kind.name.endswith("fp4") else STOCK_TOLERANCE
        trial = self.trial(builds, sizes, kind.name + part, kind.name in ("q4_K", "q5_0", "q6_K", "q8_0"), tolerance)
        return replace(trial, engines=engines) if engines else trial
