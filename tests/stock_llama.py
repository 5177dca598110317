"""Logits and tokens from a host's own libllama."""

import json
import subprocess
from pathlib import Path

import numpy as np

from ggml_ssd.hosts.programs import compile_program

KL_LIMIT = 1e-5  # of an F32 file


class StockLlama:
    def __init__(self, host, folder):
        self._host = host
        self._program = compile_program(host, Path(__file__).with_name("llama_probe.c"), folder)

    def logits(self, model, tokens, environment=None, lora=None):
        output = self._run("logits", model, np.asarray(tokens, np.int32).tobytes(), environment, lora)
        return np.frombuffer(output, np.float32).reshape(len(tokens), -1)

    def logits_with_backend(self, model, tokens):
        """The logits, and the backend's counters."""
        stats = model.with_suffix(".stats.json")
        return self.logits(model, tokens, self._host.backend_environment(stats)), json.loads(stats.read_text())

    def tokenize(self, model, texts):
        output = self._run("tokenize", model, b"".join(text.encode() + b"\0" for text in texts))
        return [list(map(int, line.split())) for line in output.splitlines()]

    def _run(self, mode, model, data, environment=None, lora=None):
        environment = environment or self._host.environment()
        command = [self._program, mode, model, *([lora] if lora else [])]
        done = subprocess.run(command, input=data, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
        return done.stdout


def worst_kl(expected, actual):
    """The largest KL divergence at any position, or NaN."""
    return float(kl_divergences(expected, actual).max())


def kl_divergences(expected, actual):
    p, q = (log_softmax(logits) for logits in (expected, actual))
    return (np.exp(p) * (p - q)).sum(-1)


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
