"""Check each rule against stock on your GPUs, measure where it gains and on which engine, and store that.

A rule whose results are wrong is turned off, and the exit status is then 1. Run it on an idle GPU. A record belongs to
a kind of card, and serves after an update of ggml-ssd or llama.cpp until this renews it. Records are in
~/.cache/ggml-ssd/tune.

examples:
  ggml-ssd tune
  ggml-ssd tune --rules experts --margin 20 --dry-run
"""

import argparse
import math
import time
from typing import Any

from tqdm import tqdm

from ggml_ssd.bench.options import print_table
from ggml_ssd.console import add_host_argument, print_json
from ggml_ssd.errors import UserError, say
from ggml_ssd.hosts import Host, find_host
from ggml_ssd.ops import registry
from ggml_ssd.signals import exit_on_termination
from ggml_ssd.spec.jobs import HOPPER
from ggml_ssd.spec.place import Place
from ggml_ssd.spec.trials import Trial
from ggml_ssd.tune import findings, record, search
from ggml_ssd.tune.cards import HostCard, find_cards
from ggml_ssd.tune.examiner import Examiner
from ggml_ssd.tune.findings import Finding

_ONCE_SECONDS = 50


def _percent(text: str) -> int:
    if not text.isdecimal() or int(text) > 1000:
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 to 1000, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rules", nargs="+", metavar="RULE", help="as the counters name them (default: all)")
    parser.add_argument(
        "--once",
        action="store_true",
        help=f"only cards that this ggml-ssd has yet to tune, the common cases first, for {_ONCE_SECONDS} seconds",
    )
    parser.add_argument(
        "--margin", type=_percent, default=5, metavar="PERCENT", help="by which ours must be faster (default: 5)"
    )
    parser.add_argument("--dry-run", action="store_true", help="show the result, and store nothing")
    parser.add_argument("--format", choices=["table", "markdown"], default="table", help="what to print")
    add_host_argument(parser)


def _trials(card: HostCard, rules: list[str] | None, is_once: bool) -> list[Trial]:
    """A first run may never come to the case that a rule got wrong, so it leaves that rule off."""
    known = sorted(registry.trials(card.card), key=lambda trial: trial.rank)
    names = list(dict.fromkeys(trial.rule for trial in known))
    if unknown := set(rules or ()) - set(names):
        raise UserError(f"{card.card.name} has no rule {min(unknown)!r}: choose from {', '.join(names)}")
    chosen = set(rules or names) - (card.wrong_rules if is_once else set())
    return [trial for trial in known if trial.rule in chosen]


def _examine(host: Host, card: HostCard, trials: list[Trial], margin: float, deadline: float) -> list[Finding]:
    with (
        exit_on_termination(),
        Examiner(Place("cuda", host, ordinal=int(card.device.removeprefix("CUDA")), quiet=True), trials) as examiner,
    ):
        searches = search.search_all(trials, examiner.measure, margin, deadline)
        found = list(tqdm(searches, card.card.name, len(trials), unit="trial", leave=False, disable=None))
    if not any(each.runs is not None or each.is_wrong for each in found):
        cause = found[0].note if found else "the time ran out"
        raise UserError(f"nothing could be timed on {card.card.name}, so nothing is stored for it: {cause}")
    return found


def _document(card: HostCard, found: list[Finding], is_stored: bool) -> dict[str, Any]:
    return {
        "name": card.card.name,
        "device": card.device,
        "file": str(card.record_file) if is_stored else None,
        "findings": [each.document() for each in found],
    }


def run(args: argparse.Namespace) -> int:
    start = time.monotonic()

    host, margin = find_host(args.host), args.margin / 100
    cards = find_cards(host)
    if args.once:  # Hopper's costs are built in
        cards = [each for each in cards if not each.is_tuned and each.card.compute_capability != HOPPER]
    if not args.dry_run:
        for card in cards:
            record.check_updatable(card.record_file)

    documents, is_wrong = [], False
    for number, card in enumerate(cards, 1):
        if args.once:
            say(f"tuning for {card.card.name}, once, in a minute or less; Ctrl-C skips it")
        deadline = start + _ONCE_SECONDS * number / len(cards) if args.once else math.inf
        found = _examine(host, card, _trials(card, args.rules, args.once), margin, deadline)
        if not args.dry_run:
            record.update(card.record_file, found, card.wrong_rules)
        documents.append(_document(card, found, not args.dry_run))
        is_wrong |= any(each.is_wrong for each in found)
        if not args.json:
            ending = "Nothing was stored." if args.dry_run else f"Stored in {card.record_file}."
            ending += " `ggml-ssd tune` measures every rule and type." * args.once
            print_table(findings.table(card.card.name, found, margin, ending), args.format)
    if args.json:
        print_json({"host": str(host.bin_dir), "margin_percent": args.margin, "cards": documents})
    return int(is_wrong)
