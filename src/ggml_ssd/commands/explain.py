"""Say what each rule would take of a model on a given card, and why not the rest. It needs no GPU.

llama-bench builds the model's graphs on the CPU, and the rules and their plans read them for that card, under the
present GGML_SSD_* settings and the card's tuning record. Nothing is computed.

    ggml-ssd explain -m model.gguf --card rtx-4090
    ggml-ssd explain -m model.gguf --card h100 -- -p 0 -n 1 -d 32768
"""

import argparse
from pathlib import Path

from ggml_ssd.console import add_host_argument, print_json
from ggml_ssd.errors import UserError
from ggml_ssd.explain import CARDS, USUAL_WORK, card_key
from ggml_ssd.explain.findings import examine
from ggml_ssd.hosts import find_host
from ggml_ssd.signals import exit_on_termination


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--model", type=Path, required=True, metavar="GGUF")
    parser.add_argument("--card", type=card_key, choices=CARDS, required=True)
    add_host_argument(parser)
    parser.add_argument(
        "flags",
        nargs="*",
        metavar="-- FLAG",
        help=f"flags of llama-server or llama-bench (defaults: {' '.join(USUAL_WORK)})",
    )


@exit_on_termination()
def run(args: argparse.Namespace) -> int:
    if not args.model.is_file():
        raise UserError(f"the model {args.model} is not a file")
    card = CARDS[args.card]
    found = examine(find_host(args.host), args.model, card, args.flags)
    if args.json:
        print_json(found.counters)
    else:
        print(found.text(f"{args.model.name} on {card.name}"), end="")
    return 0
