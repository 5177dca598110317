"""Tell what you gain: run your own llama-server and flags, as stock and with the backend.

In about a minute it prints the time to the first token, the prompt and generation speeds, whether the predictions
agree, and the flags worth changing. The server listens on a free loopback port, whatever the flags say.

examples:
  ggml-ssd compare -m model.gguf
  ggml-ssd compare -m model.gguf --format markdown -- -c 32768 -ncmoe 20
  ggml-ssd compare -m model.gguf --prompts 4x200 40000,24000,2000 --seconds 600
  ggml-ssd compare -m model.gguf --prompts 32x200 --soak 100000 -- -np 32
"""

import argparse
from pathlib import Path

from ggml_ssd.compare import flags, report, server
from ggml_ssd.compare.measure import Plan, measure
from ggml_ssd.console import add_host_argument, positive_int, print_json
from ggml_ssd.errors import require
from ggml_ssd.hosts import find_host, gpus
from ggml_ssd.signals import exit_on_termination
from ggml_ssd.tune.first_run import tune_if_new

_MOST_PROMPTS = 256  # llama.cpp's limit on sequences


def _lengths(text: str) -> list[int]:
    parts = [part.rpartition("x") for part in text.split(",")]
    counts = [positive_int(count) if times else 1 for count, times, _ in parts]
    if sum(counts) > _MOST_PROMPTS:
        raise argparse.ArgumentTypeError(f"a round has at most {_MOST_PROMPTS} prompts")
    return [positive_int(length) for count, (_, _, length) in zip(counts, parts, strict=True) for _ in range(count)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--model", type=Path, required=True, help="the GGUF file to serve")
    parser.add_argument("--seconds", type=positive_int, default=60, metavar="N", help="time to aim for (default: 60)")
    parser.add_argument(
        "--prompts",
        nargs="+",
        type=_lengths,
        default=[],
        metavar="N,N,...",
        help="rounds of prompts that are sent at once, in tokens; 32x200 is 32 of 200 (default: one, sized to fit)",
    )
    parser.add_argument(
        "--tokens",
        type=positive_int,
        metavar="N",
        help="of each answer (default: sized to the time, or 400 with several prompts at once)",
    )
    parser.add_argument(
        "--soak", type=positive_int, metavar="N", help="then generate N tokens with the backend, and watch its memory"
    )
    parser.add_argument("--no-advice", action="store_true", help="try no other flags")
    parser.add_argument("--format", choices=["table", "markdown"], default="table", help="what to print")
    add_host_argument(parser)
    parser.add_argument("flags", nargs="*", metavar="-- FLAG", help="flags for llama-server")


def run(args: argparse.Namespace) -> int:
    passed_on = flags.passed_on(args.flags)
    with args.model.open("rb") as file:  # the server may exit before its own complaint reaches its log
        require(file.read(4) == b"GGUF", f"{args.model} is not a GGUF file: `ggml-ssd convert` makes one")
    host = find_host(args.host)
    host.command(server.NAME)  # its absence should not wait for the tuning
    gpus.warn_if_backend_misses_gpu()
    tune_if_new(host)
    plan = Plan(host, args.model, passed_on, args.seconds, args.prompts, args.tokens, args.soak)
    with exit_on_termination():
        result = measure(plan, tries_flags=not args.no_advice)
    if args.json:
        print_json(report.to_json(result))
    else:
        table = report.table(result)
        print(table.markdown() if args.format == "markdown" else table.terminal(), end="")
    return 1 if result.agreement.agrees is False else 0
