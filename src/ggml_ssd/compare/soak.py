"""Keeps a server generating, and reads its memory along the way."""

import random
import re
from pathlib import Path
from typing import NamedTuple

from ggml_ssd.compare.client import Client, NoAnswerError
from ggml_ssd.compare.workload import Workload
from ggml_ssd.errors import require, say
from ggml_ssd.hosts import gpus

_N_READING = 10


class Reading(NamedTuple):
    n_token: int
    resident_mib: int
    gpu_mib: list[int]  # in use by all processes

    def __str__(self) -> str:
        on_gpus = "".join(f", {used} MiB on a GPU" for used in self.gpu_mib)
        return f"after {self.n_token} tokens: {self.resident_mib} MiB resident{on_gpus}"


def _resident_mib(pid: int) -> int:
    if not (found := re.search(rb"^VmRSS:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_bytes(), re.MULTILINE)):
        raise NoAnswerError  # it has just ended
    return int(found[1]) >> 10


def soak(client: Client, workload: Workload, n_wanted: int) -> list[Reading]:
    """Lengths are random, up to the last round's, so that slots come and go and the graphs keep changing."""
    rng, n_done, readings = random.Random(0), 0, []
    for reading in range(1, _N_READING + 1):
        while n_done * _N_READING < reading * n_wanted:
            prompts = workload.prompts([rng.randint(1, length) for length in workload.rounds[-1]], n_done)
            slots = client.complete_all(prompts, [rng.randint(1, workload.n_token) for _ in prompts], n_done)
            require(all(slot[-1][1] for slot in slots), "an answer had no tokens")
            n_done += sum(slot[-1][1] for slot in slots)
        readings.append(Reading(n_done, _resident_mib(client.pid), gpus.used_mebibytes()))
        say(f"soak, {readings[-1]}")
    return readings
