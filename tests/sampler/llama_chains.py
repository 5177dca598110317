"""Runs llama_chains.c as stock and with the sampler alone, so that both have the same logits."""

import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggml_ssd import library
from ggml_ssd.hosts.programs import compile_program

_OTHERS = ("SCAN", "PROJECTION", "EXPERTS", "DECODE_ATTENTION", "PREFILL_ATTENTION")  # the rest follow these
ALONE = {f"GGML_SSD_{rule}": "off" for rule in _OTHERS} | {"GGML_SSD_SAMPLER": "on", "GGML_SSD_LOG": "1"}


@dataclass
class Draws:
    stock: dict  # lists of arrays, by the lines' names
    ours: dict
    n_taken: int
    declined: dict
    log: str

    def assert_alike(self):
        """The host leaves the order of a top k open, so each output is put in the order of its ids."""
        assert np.array_equal(self.ours["token"], self.stock["token"])
        for name in ("ids", "logits", "probabilities"):
            for i, pair in enumerate(zip(self.ours[name], self.stock[name], strict=True)):
                orders = (side["ids"][i].argsort() for side in (self.ours, self.stock))
                _assert_close(*(each[order] if len(each) else each for each, order in zip(pair, orders, strict=True)))
        for pair in zip(self.ours["seen"], self.stock["seen"], strict=True):
            _assert_close(*map(np.sort, pair))


def _assert_close(ours, stock):
    np.testing.assert_allclose(ours, stock, rtol=1e-5, atol=1e-5, equal_nan=False)


class Sampler:
    def __init__(self, host, model, folder):
        self._host, self._model, self._stats = host, model, folder / "stats"
        self._program = compile_program(host, Path(__file__).with_suffix(".c"), folder)

    def _run(self, script, settings, *arguments):
        environment = self._host.environment() | settings | {"GGML_SSD_STATS": str(self._stats)}
        command = [self._program, self._model, *map(str, arguments)]
        done = subprocess.run(
            command, input=script, env=environment, capture_output=True, text=True, errors="replace", timeout=300
        )
        assert done.returncode == 0, done.stderr[-2000:]
        lines = defaultdict(list)
        for name, values in (line.split(":") for line in done.stdout.splitlines()):
            lines[name].append(np.array(values.split(), float))
        return lines, done.stderr

    def draw(self, variant, chains, steps, watched=""):
        """`chains` has each sequence's samplers, and a step has each one's tokens. The callback asks for `watched`."""
        script = " ".join([str(len(chains)), *(f"{chain} end" for chain in chains), *map(str, np.ravel(steps))])
        settings, arguments = variant.settings | ALONE, (99 * variant.on_gpu, watched, np.max(steps))
        stock, _ = self._run(script, settings, "", *arguments)
        self._stats.unlink(missing_ok=True)
        ours, log = self._run(script, settings, settings.get("GGML_SSD_LIBRARY", library.library_path()), *arguments)
        assert len(ours["token"]) == np.sum(steps)
        counters = library.read_stats(self._stats)
        return Draws(stock, ours, counters["taken"].get("sampler", 0), counters["declined"].get("sampler", {}), log)
