"""Writes scripts for llama_script.c, runs them on a host, and compares what stock and the backend recorded."""

import re
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggml_ssd import library
from ggml_ssd.hosts.programs import compile_program
from ggml_ssd.precision.compare import mismatch, nmse


class Script:
    def __init__(self, saves_states=True, text=None):
        """A model with no mixers has no states to compare. `text` has each sequence's tokens, or they are random."""
        self._text = text
        self.lines, self.records, self._saves_states = [], [], saves_states
        self._lengths, self._rng = Counter(), np.random.default_rng(0)

    def decode(self, *lengths):
        """One batch, which gives each sequence that many more tokens."""
        tokens = []
        for seq, length in enumerate(lengths):
            start = self._lengths[seq]
            chosen = self._text[start : start + length] if self._text else self._rng.integers(256, size=length)
            tokens += [f"{seq} {start + i} {token}" for i, token in enumerate(chosen)]
            self._lengths[seq] += length
        self.lines.append(f"decode {len(tokens)} {' '.join(tokens)}")
        self.records.append("logits")
        for seq in np.flatnonzero(lengths) if self._saves_states else ():
            self.lines.append(f"save {seq}")
            self.records.append(f"sequence {seq}")
        return self

    def copy(self, source, target, as_bytes=False):
        self.clear(target).lines.append(f"{'move' if as_bytes else 'copy'} {source} {target}")
        self._lengths[target] = self._lengths[source]
        return self

    def roll_back(self, seq, n_token):
        self._lengths[seq] -= n_token
        self.lines.append(f"forget {seq} {self._lengths[seq]}")
        return self

    def clear(self, seq):
        return self.roll_back(seq, self._lengths[seq])


@dataclass
class Playback:
    stock: dict  # arrays, by what they hold
    ours: dict
    counters: dict
    log: str

    def paths(self, rule):
        return self.counters["paths"].get(rule, {})

    def declined(self, rule):
        return self.counters["declined"].get(rule, {})

    def seen(self):
        """What the callback found in each operand, as stock and with the backend, which may reorder the nodes."""
        sides = np.array(re.findall(r"^the node (.*) reads (\S+)$", self.log, re.MULTILINE)).reshape(2, -1, 2)
        return np.array([side[side[:, 0].argsort(kind="stable"), 1] for side in sides], float)

    def _pairs(self):
        return ((name, self.ours[name], values.astype(np.float64)) for name, values in self.stock.items())

    def worst_nmse(self):
        return max(nmse(ours, stock) for _, ours, stock in self._pairs())

    def first_mismatch(self, bound):
        return next(filter(None, (mismatch(*pair, bound, ("row", "column")) for pair in self._pairs())), None)


def _caches(state, model):
    """A saved state ends with each layer's history and then each layer's state. Before each are its type and size."""
    ssm, end, caches = model.spec.ssm, len(state), {}
    for name, length in (("states", ssm.d_inner * ssm.d_state), ("histories", ssm.conv_channels * (ssm.d_conv - 1))):
        layout = np.dtype([("type", "i4"), ("size", "u8"), ("values", "f4", length)])
        end -= model.n_mixer * layout.itemsize
        layers = np.frombuffer(state, layout, model.n_mixer, end)
        assert (layers["size"] == 4 * length).all()
        caches[name] = layers["values"]
    return caches


def _read_records(stream, script, model):
    arrays, step = {}, 0
    for name in script.records:
        data = stream.read(int.from_bytes(stream.read(8), "little"))
        if name == "logits":
            step += 1
            arrays[f"batch {step}, logits"] = np.frombuffer(data, np.float32).reshape(-1, model.spec.n_vocab)
        else:
            arrays |= {f"batch {step}, {name}, {cache}": values for cache, values in _caches(data, model).items()}
    return arrays


class Player:
    def __init__(self, host, folder):
        self._host, self._folder = host, folder
        self._program = compile_program(host, Path(__file__).with_suffix(".c"), folder)

    def play(self, model, script, settings, **options):
        stats_file, records_file = self._folder / "stats", self._folder / "records"
        stats_file.unlink(missing_ok=True)
        backend = settings.get("GGML_SSD_LIBRARY", library.library_path())
        arguments = [model.path, backend, *(f"{name}={value}" for name, value in options.items())]
        with records_file.open("w+b") as records:
            done = subprocess.run(
                [self._program, *arguments],
                input="\n".join(script.lines).encode(),
                env=self._host.environment() | settings | {"GGML_SSD_STATS": str(stats_file)},
                stdout=records,
                stderr=subprocess.PIPE,
                timeout=300,
            )
            assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
            records.seek(0)
            stock, ours = (_read_records(records, script, model) for _ in range(2))
        return Playback(stock, ours, library.read_stats(stats_file), done.stderr.decode(errors="replace"))


def generation(*lengths):
    """The last steps are replayed."""
    script = Script().decode(*(5 * length for length in lengths))
    for _ in range(4):
        script.decode(*lengths)
    return script
