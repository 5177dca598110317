"""What the rules would take of a model's graphs on a card that need not be there."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggml_ssd.errors import UserError
from ggml_ssd.hosts import Host
from ggml_ssd.interop.device import SHARED_KIB
from ggml_ssd.sweep import llama_bench
from ggml_ssd.sweep.table import Table


@dataclass(frozen=True)
class Card:
    name: str  # as the driver gives it, which names its tuning record
    compute_capability: int
    n_processor: int
    shared_bytes: int  # the most that a block may ask for

    def __str__(self) -> str:
        """The value of GGML_SSD_EXPLAIN."""
        return f"{self.compute_capability} {self.n_processor} {self.shared_bytes} {self.name}"


CARDS = {
    key: Card(name, capability, n_processor, SHARED_KIB[capability] << 10)
    for key, name, capability, n_processor in (
        ("t4", "Tesla T4", 75, 40),
        ("rtx-2060", "NVIDIA GeForce RTX 2060", 75, 30),
        ("rtx-2080-ti", "NVIDIA GeForce RTX 2080 Ti", 75, 68),
        ("a100", "NVIDIA A100-SXM4-80GB", 80, 108),
        ("rtx-3060", "NVIDIA GeForce RTX 3060", 86, 28),
        ("rtx-3080", "NVIDIA GeForce RTX 3080", 86, 68),
        ("rtx-3090", "NVIDIA GeForce RTX 3090", 86, 82),
        ("rtx-4080", "NVIDIA GeForce RTX 4080", 89, 76),
        ("rtx-4090", "NVIDIA GeForce RTX 4090", 89, 128),
        ("h100", "NVIDIA H100 80GB HBM3", 90, 132),
        ("h200", "NVIDIA H200", 90, 132),
        ("b200", "NVIDIA B200", 100, 148),
        ("thor", "NVIDIA Thor", 110, 20),
        ("rtx-5060-ti", "NVIDIA GeForce RTX 5060 Ti", 120, 36),
        ("rtx-5080", "NVIDIA GeForce RTX 5080", 120, 84),
        ("rtx-5090", "NVIDIA GeForce RTX 5090", 120, 170),
        ("dgx-spark", "NVIDIA GB10", 121, 48),
    )
}

USUAL_WORK = ("-p", "2048", "-ub", "2048", "-n", "1")
CPU_WORK = ("-p", "128", "-n", "1")  # which is computed

_HOST_MARGIN = 128 << 20  # that scratch must leave free: HOST_MARGIN in ggml/src/host/executor.cpp


def card_key(text: str) -> str:
    """The key in `CARDS` for a name as people write it, such as "RTX 4090" or "NVIDIA GB10"."""

    def letters(name: str) -> str:
        return re.sub(r"nvidia|geforce|[^a-z0-9]", "", name.lower())

    return next((key for key, card in CARDS.items() if letters(text) in (letters(key), letters(card.name))), text)


def explain(
    host: Host,
    model: Path,
    card: Card | None,
    flags: Sequence[object] = USUAL_WORK,
    variables: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """The counters of one run of llama-bench with these flags, in which no graph is computed.

    With no card they are for this machine's CPU, which does compute them.
    """
    settings, place = {"CUDA_VISIBLE_DEVICES": "", **(variables or {})}, list[object]()
    if card:
        if "--repack" not in host.run("llama-bench", "--help", environment=host.environment() | settings):
            raise UserError(f"the llama-bench in {host.bin_dir} is too old to explain: run `ggml-ssd host install`")
        # The graphs must be those that a GPU would get: with its attention, and with the weights as they are stored.
        place = ["--repack", 0, *(() if {"-fa", "--flash-attn"} & set(flags) else ("-fa", 1))]
        settings["GGML_SSD_EXPLAIN"] = str(card)
    return llama_bench.run_on(host, model, ["-r", 1, "--no-warmup", *place, *flags], settings)[1]


def bytes_to_leave_free(scratch: int) -> int:
    """What a card must have left, once llama.cpp has its own memory, for the backend to get its scratch."""
    return scratch and scratch + _HOST_MARGIN


def table(counters: dict[str, Any], above: list[str], below: list[str]) -> Table:
    """A line for each verdict of each rule that the counters name."""
    rows = [
        [rule, str(count), f"{verdict} {detail}"]
        for rule in sorted({*counters["paths"], *counters["declined"]})
        for field, verdict in (("paths", "taken, on the path"), ("declined", "left to the host:"))
        for detail, count in counters[field].get(rule, {}).items()
    ]
    return Table(above, ["rule", "times", "verdict"], "<><", rows, below)
