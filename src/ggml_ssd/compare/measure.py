"""Starts the servers in turn, one at a time, and shares the time among them."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ggml_ssd import library
from ggml_ssd.compare import agreement, server, trials
from ggml_ssd.compare.client import Client
from ggml_ssd.compare.flags import hidden, scrubbed
from ggml_ssd.compare.results import Comparison, Side, Trial
from ggml_ssd.compare.soak import soak
from ggml_ssd.compare.workload import Timing, Workload, fit
from ggml_ssd.errors import UserError, require, say
from ggml_ssd.hosts import Host, gpus
from ggml_ssd.hosts.host import run_captured

STOCK, OURS = "stock", "ggml-ssd"

# Shares of the whole time. They leave room for four starts to compare, and about as many to try flags.
_REQUEST_SHARE, _TURN_SHARE = 1 / 80, 1 / 16
_FEWEST_REPETITIONS, _MOST_REPETITIONS = 2, 8


@dataclass(frozen=True)
class Plan:
    host: Host
    model: Path
    flags: list[str]
    seconds: float
    rounds: list[list[int]]  # empty to have one chosen
    n_token: int | None
    n_soak_token: int | None


@contextlib.contextmanager
def _turn(plan: Plan, name: str, side: Side, more_flags: Sequence[str] = ()) -> Iterator[Client]:
    """Stock is asked for counters too: any would show that the backend is loaded there as well."""
    label = " ".join([name, *more_flags])
    say(f"running {label}")
    with tempfile.TemporaryDirectory() as folder:
        stats_file = Path(folder, "stats.json")
        environment = plan.host.environment() if name == STOCK else plan.host.backend_environment()
        environment["GGML_SSD_STATS"] = str(stats_file)
        with server.serving(plan.host, plan.model, [*plan.flags, *more_flags], environment, label) as client:
            yield client
        if (stats := library.read_stats(stats_file)) is not None:
            side.attached = True
            side.taken += stats.get("taken", {})
    require(
        name != STOCK or not side.attached, "this llama-server loads the backend by itself: name another with --host"
    )


def _time(client: Client, workload: Workload, side: Side, seconds: float, n_round: int | None = None) -> None:
    """Each repetition has a text of its own, which is the same for every side."""
    turn, first_seed = [], 1 + len(side.turns) * _MOST_REPETITIONS
    for lengths in workload.rounds[:n_round]:
        workload.time(client, lengths, 0)  # memory is allocated, and kernels are loaded and checked
        timings, end = list[Timing](), time.monotonic() + seconds * _TURN_SHARE / len(workload.rounds)
        while len(timings) < _FEWEST_REPETITIONS or (len(timings) < _MOST_REPETITIONS and time.monotonic() < end):
            timings.append(workload.time(client, lengths, first_seed + len(timings)))
        turn.append(timings)
    side.turns.append(turn)


def _try(plan: Plan, workload: Workload, trial: Trial) -> None:
    try:
        with _turn(plan, OURS, trial.side, trial.flags) as client:
            _time(client, workload, trial.side, plan.seconds, n_round=1)
    except UserError as error:  # a larger ubatch may not fit, say
        trial.failure = str(error)


def _environment(plan: Plan, build: object) -> dict[str, str]:
    prefixes = ("GGML_SSD", "GGML_CUDA", "CUDA_VISIBLE", "LLAMA_ARG_")
    settings = [
        f"{name}={text}"
        for name, text in sorted(os.environ.items())
        if name.startswith(prefixes) and "KEY" not in name and name not in ("GGML_SSD_HOST", "GGML_SSD_LIBRARY")
    ]
    return {
        "model": plan.model.name,
        "llama_cpp": str(build),
        "gpus": ", ".join(gpus.names()),
        "variables": scrubbed(" ".join(settings), plan.flags),
    }


def measure(plan: Plan, *, tries_flags: bool) -> Comparison:
    """Each side runs once however long that takes. All else but the soak is done only if there is time for it."""
    plan.host.backend_environment()  # its errors should not wait for stock's turn
    end, stock, ours = time.monotonic() + plan.seconds, Side(), Side()
    with _turn(plan, STOCK, stock) as client:
        properties = client.ask("/props")
        n_context = properties["default_generation_settings"]["n_ctx"]
        workload = fit(client, n_context, plan.rounds, plan.n_token, plan.seconds * _REQUEST_SHARE)
        _time(client, workload, stock, plan.seconds)
        expected = agreement.predict(client, workload)
    began = time.monotonic()
    with _turn(plan, OURS, ours) as client:
        _time(client, workload, ours, plan.seconds)
        found = agreement.predict(client, workload)
    turn_seconds = time.monotonic() - began
    if (began := time.monotonic()) + 2 * turn_seconds < end:
        for name, side in (STOCK, stock), (OURS, ours):
            with _turn(plan, name, side) as client:
                _time(client, workload, side, plan.seconds)
        turn_seconds = (time.monotonic() - began) / 2
    candidates = []
    if tries_flags:
        usage = run_captured([*plan.host.command(server.NAME), "--help"], plan.host.environment()).stdout
        candidates = trials.candidates(plan.flags, usage, sum(workload.rounds[0]))
    for trial in candidates:
        if time.monotonic() + turn_seconds < end:
            _try(plan, workload, trial)
            if trial.is_promising(ours):
                _try(plan, workload, trial)
    readings = []
    if plan.n_soak_token:
        # The prompt cache grows by design, which would hide a leak.
        with _turn(plan, OURS, ours, ["--cache-ram", "0"]) as client:
            readings = soak(client, workload, plan.n_soak_token)
    environment, verdict = _environment(plan, properties.get("build_info", "")), agreement.judge(expected, found)
    return Comparison(environment, hidden(plan.flags), workload, stock, ours, verdict, candidates, readings)
