"""What `doctor -m` and `explain` say of a model: who runs each part of some work, and the memory that it needs."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggml_ssd.explain import CPU_WORK, USUAL_WORK, Card, bytes_to_leave_free, explain, table
from ggml_ssd.explain.flags import Work, read_work
from ggml_ssd.hosts import Host

_UNTUNED = "it is not known to be faster on this card"  # how a rule's reason begins
_PLACES = {"gpu": "the card", "cpu": "the CPU"}
_UPLOADS = {
    "pinned_bytes": "This machine has the memory to pin them.",
    "staged_bytes": "Threads stage them: too little memory is available to pin them, or a setting forbids it.",
    "host_bytes": "llama.cpp copies them itself: they are few, or larger than memory, or GGML_SSD_UPLOADS is off.",
}


@dataclass(frozen=True)
class Findings:
    card: Card | None
    work: Work
    counters: dict[str, Any]
    host_ops: dict[str, dict[str, int]]  # the nodes that no rule takes, by place and op; empty with no card
    tuned_scratch_bytes: int  # the most that it can come to, whatever tuning finds

    @property
    def leave_free_bytes(self) -> int | None:
        return bytes_to_leave_free(self.tuned_scratch_bytes) if self.card else None

    def text(self, title: str) -> str:
        notes = [f"Any other rule found no node of its kind{'' if self.card else ', or needs a GPU: try --card'}."]
        for place, counts in self.host_ops.items():
            ops = ", ".join(f"{count} {op}" for op, count in sorted(counts.items(), key=lambda each: -each[1]))
            notes += (
                textwrap.wrap(f"The host runs on {_PLACES[place]}: {ops}.", 120, subsequent_indent="  ") if ops else []
            )
        if self.work.ignored:
            notes.append(f"These flags were not followed: {' '.join(self.work.ignored)}.")
        return table(self.counters, [title], [*notes, *self._uploads(), self._memory()]).terminal()

    def _uploads(self) -> list[str]:
        counts = self.counters.get("uploads", {})
        texts = (
            f"Uploads: up to {_mib(counts[key] // counts['passes'])} MiB of weights for each ubatch. {words}"
            for key, words in _UPLOADS.items()
            if key in counts
        )
        return [line for text in texts for line in textwrap.wrap(text, 120, subsequent_indent="  ")]

    def _memory(self) -> str:
        now, tuned = _mib(self.counters["scratch_bytes"]), _mib(self.tuned_scratch_bytes)
        text = f"Scratch: {now} MiB" + (f", and up to {tuned} MiB after `ggml-ssd tune`." if tuned > now else ".")
        if free := _mib(self.leave_free_bytes or 0):
            text += f" Leave {free} MiB of the card free: llama.cpp's --fit-target must be at least that."
        return text


def examine(host: Host, model: Path, card: Card | None, flags: Sequence[str]) -> Findings:
    work = read_work(host, flags, USUAL_WORK if card else CPU_WORK)
    placement = {"GGML_SSD_EXPLAIN_PLACEMENT": work.placement}

    def count(flags: Sequence[str], settings: Mapping[str, str]) -> dict[str, Any]:
        return explain(host, model.absolute(), card, flags, {**placement, **settings})

    counters = count(work.bench_flags(), {})
    scratch = counters["scratch_bytes"]
    untuned = [rule for rule, why in counters["declined"].items() if any(each.startswith(_UNTUNED) for each in why)]
    if untuned:
        forced = {f"GGML_SSD_{rule.upper()}": "on" for rule in untuned}
        scratch = max(scratch, count(work.bench_flags(), forced)["scratch_bytes"])
    if work.depth > 0:  # llama-bench fills the cache once, as it would read a prompt, and restores it for a second test
        filling = work.bench_flags({"-p": str(work.depth), "-n": "0", "-pg": "0,0", "-d": "0"})
        counters = _without(counters, count(filling, {}))
    host_ops = {place: counters["declined"].pop(f"host/{place}", {}) for place in _PLACES if card}
    return Findings(card, work, counters, host_ops, scratch)


def _without(counters: dict[str, Any], part: dict[str, Any]) -> dict[str, Any]:
    """The counters less those of a part of the same run. Scratch stays, as that part needs it too."""
    rest = counters | {"uncut_graphs": counters["uncut_graphs"] - part["uncut_graphs"]}
    for field in ("paths", "declined"):
        rest[field] = {}
        for rule, counts in counters[field].items():
            before = part[field].get(rule, {})
            left = {key: count - before.get(key, 0) for key, count in counts.items() if count > before.get(key, 0)}
            if left or rule == "scan":  # which counters always name
                rest[field][rule] = left
    return rest | {"taken": {rule: sum(counts.values()) for rule, counts in rest["paths"].items()}}


def _mib(n_byte: int) -> int:
    return math.ceil(n_byte / 2**20)
