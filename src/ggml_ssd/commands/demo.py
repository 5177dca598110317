"""Run a small trained Nemotron-H on a long prompt, stock and with the backend.

It prints both speeds, the paths taken, how well the logits agree, and the text that each generates. The model is
bundled; to measure one of your own, use `ggml-ssd sweep`.
"""

import argparse
import dataclasses
import os
import tempfile
import textwrap
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ggml_ssd import library
from ggml_ssd.console import add_host_argument, print_json
from ggml_ssd.errors import UserError
from ggml_ssd.hosts import Host, find_host, gpus
from ggml_ssd.hosts.probe import has_attached_gpu, probe_attached
from ggml_ssd.precision.model_level import Run, measure
from ggml_ssd.signals import exit_on_termination
from ggml_ssd.sweep import llama_bench
from ggml_ssd.sweep.speed import Gain, Speed

MODEL = Path(__file__).parents[1] / "data" / "demo.gguf"
TEXT = MODEL.with_suffix(".txt")

_N_PROMPT = 4096
_PROMPT_LETTERS = 11_500  # about that many tokens
_N_GENERATED = 64
_TEXT_ATTEMPTS = 5
_SIDES = {"stock": "stock", "ours": "ggml-ssd"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_host_argument(parser)


def run(args: argparse.Namespace) -> int:
    host = find_host(args.host)
    on_gpu = has_attached_gpu(probe_attached(host))
    gpus.warn_if_backend_misses_gpu()
    ubatch = 2048 if on_gpu else 512
    n_thread = min(8, len(os.sched_getaffinity(0)))  # more only wait for each other on a model this small
    # Left to itself, the host would put the model on a GPU that the backend has no kernels for.
    flags = ["-t", str(n_thread), *([] if on_gpu else ["-dev", "none"])]
    report: dict[str, Any] = {"host": str(host.bin_dir), "n_prompt": _N_PROMPT, "ubatch": ubatch, "threads": n_thread}
    with exit_on_termination():  # the steps have temporary files
        for step in tqdm((_speeds, _agreement, _texts), desc="demo", unit="step", leave=False, disable=None):
            report |= step(host, ubatch, flags)
    if args.json:
        print_json(report)
    else:
        print(_format(report))
    return 0


def _speeds(host: Host, ubatch: int, flags: list[str]) -> dict[str, Any]:
    flags = ["-fa", "1", "-p", str(_N_PROMPT), "-n", "0", "-r", "5", "-ub", str(ubatch), *flags]
    stock, ours = llama_bench.run(host, MODEL, flags, None), llama_bench.run(host, MODEL, flags, {})
    paths = _paths_taken("llama-bench", ours.counters)
    before, after = Speed.of(stock.samples), Speed.of(ours.samples)
    return {
        "device": ours.test["cpu_info" if list(paths) == ["cpu"] else "gpu_info"],
        "speed": {"stock": dataclasses.asdict(before), "ours": dataclasses.asdict(after)},
        "gain": dataclasses.asdict(Gain.between(before, after)),
        "paths": paths,
        "mixers": library.paths_taken(ours.counters, "mixer"),
        "projections": library.paths_taken(ours.counters, "projection"),
    }


def _paths_taken(tool: str, counters: dict[str, Any] | None) -> dict[str, int]:
    """The scans on each path. With none, the demo would compare stock with itself."""
    if counters and (paths := library.paths_taken(counters)):
        return paths
    reasons = "; ".join(counters.get("declined", {}).get("scan", {})) if counters else "it was not loaded"
    raise UserError(f"the backend took no scan in {tool}: {reasons or 'it was offered none'}")


def _agreement(host: Host, ubatch: int, flags: list[str]) -> dict[str, Any]:
    arguments = ["-f", TEXT, "-c", _N_PROMPT, "--chunks", 1, *flags]
    settings = library.describe()["settings"]
    planned = [Run("stock", ubatch), Run("ours", ubatch, settings["precision"], settings["projection"])]
    stock, ours = measure(host, MODEL, arguments, planned)
    return {
        "perplexity": {"stock": stock.perplexity, "ours": ours.perplexity},
        "logits": dataclasses.asdict(ours.agreement),
    }


def whole_text(host: Host, tool: str, arguments: list[object], environment: dict[str, str]) -> str:
    """The tool exits without waiting for its logger, so a run that lacks its closing blank line is repeated."""
    for _ in range(_TEXT_ATTEMPTS):
        if (text := host.run(tool, *arguments, environment=environment)).endswith("\n\n"):
            break
    return text


def _texts(host: Host, ubatch: int, flags: list[str]) -> dict[str, Any]:
    text = TEXT.read_text(encoding="utf-8")
    prompt = text[: text.index(" said", _PROMPT_LETTERS)]
    # Before llama-completion was split from it, llama-cli did this.
    tool = "llama-completion" if host.find_command("llama-completion") else "llama-cli"
    sampling = ["-n", _N_GENERATED, "--temp", 0.6, "--seed", 1, "--ignore-eos", "-no-cnv", "--no-display-prompt"]
    with tempfile.TemporaryDirectory() as directory:
        prompt_file, stats_file = Path(directory, "prompt.txt"), Path(directory, "stats.json")
        prompt_file.write_text(prompt, encoding="utf-8")
        arguments = ["-m", MODEL, "-f", prompt_file, "-c", 2 * _N_PROMPT, "-ub", ubatch, *flags, *sampling]
        environments = {"stock": host.environment(), "ours": host.backend_environment(stats_file)}
        texts = {side: whole_text(host, tool, arguments, each).strip() for side, each in environments.items()}
        _paths_taken(tool, library.read_stats(stats_file))
    return {"prompt_end": " ".join(prompt.split()[-24:]), "text": texts}


def _format(report: dict[str, Any]) -> str:
    logits, texts = report["logits"], report["text"]
    paths = [
        f"{count} scans on {path}, {report['mixers'].get(path, 0)} of them with the whole mixer"
        for path, count in report["paths"].items()
    ]
    paths += [f"{count} projections on {path}" for path, count in report["projections"].items()]
    lines = [
        f"A small Nemotron-H reads {report['n_prompt']} tokens of Pride and Prejudice, {report['ubatch']} at a time",
        f"on {report['device']}, with the llama.cpp in {report['host']}",
        "",
        f"{'':<10}{'tokens/s':>18}{'perplexity':>12}",
        *(
            f"{label:<10}{Speed(**report['speed'][side])!s:>18}{report['perplexity'][side]:>12.4f}"
            for side, label in _SIDES.items()
        ),
        "",
        f"gain      {Gain(**report['gain'])}",
        f"paths     {'; '.join(paths)}",
        f"logits    the same top token in {logits['same_top']:.2f}% of {logits['n_prediction']} predictions; "
        f"KL divergence {logits['mean_kl']:.0e} (worst {logits['worst_kl']:.0e})",
        "",
    ]
    same = texts["ours"] == texts["stock"]
    passages = {"prompt": f"... {report['prompt_end']}", "stock": texts["stock"]}
    for label, passage in (passages | {"ggml-ssd": "(the same text)" if same else texts["ours"]}).items():
        lines += textwrap.wrap(
            " ".join(passage.split()), 100, initial_indent=f"{label:<10}", subsequent_indent=" " * 10
        )
    return "\n".join(lines)
