"""Talks to llama_session.c."""

import json
import subprocess
import tempfile
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from ggml_ssd.hosts.programs import compile_program

NOTHING = "^$"  # as a pattern of tensors' names


def build(host, folder):
    return compile_program(host, Path(__file__).with_suffix(".c"), folder)


@dataclass
class TimeLimit:
    """For all the sessions of one test."""

    test: str
    seconds: float
    start: float = field(default_factory=time.monotonic)

    def left(self) -> float:
        return self.start + self.seconds - time.monotonic()


class Session:
    def __init__(self, limit, program, environment, backend="-", n_posed_card=0):
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [program, backend, str(n_posed_card)],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        self._counted = defaultdict(Counter)
        self._limit = limit
        self._watchdog = threading.Timer(limit.left(), self._process.kill)
        self._watchdog.start()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        with self._log:
            if kind:
                self._process.kill()
            self._process.communicate()
            self._watchdog.cancel()
            assert kind or self._process.returncode == 0, self._ending("exit")

    def _ending(self, *words: object) -> str:
        status, limit = self._process.wait(), self._limit
        what = f"ended with {status}" if limit.left() > 0 else f"ran past its {limit.seconds} s"
        return f"{limit.test} {what} at `{' '.join(map(str, words))}`: {self.log()[-3000:]}"

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def warnings(self):
        return [line.partition("ggml-ssd: ")[2] for line in self.log().splitlines() if "ggml-ssd: " in line]

    def ask(self, *words):
        print(*words, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer.endswith("\n"), self._ending(*words)
        return json.loads(answer)

    def load(self, path, on_cpu=NOTHING, *, model=0, n_gpu_layer=999, maps=True):
        self.ask("load", model, path, n_gpu_layer, on_cpu, int(maps))

    def open(self, n_ubatch, *, context=0, model=0, n_ctx=1024, cache_mib=0, cut=False, lora="-"):
        self.ask("open", context, model, n_ctx, n_ubatch, cache_mib, int(cut), lora)

    def unload(self):
        self.ask("close", 0)
        self.ask("unload", 0)

    def time(self, n_prompt, n_generated=1, context=0):
        return self.ask("run", 1, context, n_prompt, n_generated)[0]

    def run(self, *arguments, **keywords):
        """A hash of the logits."""
        return self.time(*arguments, **keywords)["hash"]

    def free_mib(self):
        return self.ask("stats")[1]

    def counts(self, group="uploads"):
        """What those counters have gained since this was last called."""
        before, self._counted[group] = self._counted[group], Counter(self.ask("stats")[0].get(group, {}))
        return self._counted[group] - before
