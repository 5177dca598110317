"""Runs a host's tools on the demo model, as stock or through `ggml-ssd run`, on one of the backend's paths."""

import contextlib
import functools
import itertools
import re
import socket
import subprocess
import sys
import time
from dataclasses import dataclass

from ggml_ssd import library
from ggml_ssd.commands.demo import MODEL, TEXT

N_MAMBA_LAYER = 3
PERPLEXITY_TOLERANCE = 2e-4
TIMEOUT = 300

# llama-perplexity's flags. LONG has several ubatches of two sequences each; SHORT is one ubatch of one.
LONG = ("-c", 2048, "-b", 4096, "-ub", 1024, "--chunks", 4)
SHORT = ("-c", 256, "-b", 256, "--chunks", 1)


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    counters: dict | None  # None if the backend wrote none
    n_run: int = 1  # this one included, as a server has counted them all

    @property
    def n_taken(self):
        return self.counters["taken"].get("scan", 0) if self.counters else 0

    @property
    def declined(self):
        return self.counters["declined"].get("scan", {})

    @property
    def paths(self):
        return library.paths_taken(self.counters or {})

    @property
    def mixers(self):
        return library.paths_taken(self.counters or {}, "mixer")

    @property
    def backend_lines(self):
        # The host's logger writes from a thread of its own, so a line of ours may begin after half of one of its.
        return re.findall(r"ggml-ssd: .*", self.stderr)

    @property
    def perplexity(self):
        found = re.search(r"Final estimate: PPL = (\d+\.\d+)", self.stdout + self.stderr)
        assert found, self.stderr[-2000:]
        return float(found[1])


class Runner:
    """`form` is "cpu" or a value of GGML_SSD_SCAN. Keyword arguments in capitals are environment variables."""

    def __init__(self, host, form, folder, model=MODEL):
        self.host = host
        self.form = form
        self.path = form.removesuffix("-mma")  # as the counters name it
        self.on_gpu = form != "cpu"
        self.model_flags = ("-m", model, "-t", 2, "-ngl", 99 if self.on_gpu else 0)
        self._files = (folder / str(number) for number in itertools.count())

    def environment(self, **variables):
        # Unless a test turns projections on, any difference from stock is the scan's or the mixer's.
        gpu = {"GGML_SSD_SCAN": self.form, "GGML_SSD_PROJECTION": "off"}
        place = gpu if self.on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
        return self.host.environment() | place | {name: str(value) for name, value in variables.items()}

    def expected_mixers(self, outcome):
        """Each scan of the demo model comes with its mixer, on a path that has one."""
        return {} if self.path == "gemm" else outcome.paths

    def _command(self, tool, arguments, stock):
        launcher = [sys.executable, "-m", "ggml_ssd", "run", "--host", self.host.bin_dir, "--", tool]
        return [*map(str, [self.host.tool(tool)] if stock else launcher), *map(str, arguments)]

    def run(self, tool, *arguments, stock=False, check=True, **variables):
        stats_file = next(self._files)
        done = subprocess.run(
            self._command(tool, arguments, stock),
            env=self.environment(**{"GGML_SSD_STATS": stats_file} | variables),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT,
        )
        assert not (check and done.returncode), f"{tool}: {done.returncode}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
        return Outcome(done.returncode, done.stdout, done.stderr, library.read_stats(stats_file))

    def perplexity(self, *flags, **options):
        """The tool exits without waiting for its logger's thread, so a run that lost its result is repeated."""
        for n_run in range(1, 21):
            # The warm-up would be counted among the declined scans.
            outcome = self.run("llama-perplexity", *self.model_flags, "-f", TEXT, "--no-warmup", *flags, **options)
            outcome.n_run = n_run
            if outcome.status or "Final estimate" in outcome.stdout + outcome.stderr:
                break
        return outcome

    @functools.cache  # noqa: B019  (runners last for the session)
    def stock_perplexity(self, *flags):
        outcome = self.perplexity(*flags, stock=True)
        assert outcome.counters is None
        return outcome.perplexity

    @contextlib.contextmanager
    def serve(self, tool, *arguments, stock=False, **variables):
        """Runs a server on loopback. Yields its port, and an outcome that is filled in once it has stopped."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        stats_file, log_file = next(self._files), next(self._files)
        outcome = Outcome(0, "", "", None)
        with log_file.open("w") as log:
            server = subprocess.Popen(
                self._command(tool, (*arguments, "--host", "127.0.0.1", "--port", port), stock),
                env=self.environment(GGML_SSD_STATS=stats_file, **variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            wait_until(lambda: server.poll() is not None or _is_listening(port))
            assert server.poll() is None, log_file.read_text(errors="replace")[-3000:]
            yield port, outcome
        finally:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(30)
            server.kill()
            outcome.status, outcome.stderr = server.wait(), log_file.read_text(errors="replace")
            outcome.counters = library.read_stats(stats_file)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the server did not come up"
        time.sleep(0.1)


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
