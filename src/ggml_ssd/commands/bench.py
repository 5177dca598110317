"""Time a kernel beside stock's and other peers: the scan, or one named by a flag."""

import argparse
import textwrap
from collections import defaultdict
from collections.abc import Mapping

from ggml_ssd.bench import driver
from ggml_ssd.bench.options import add_common_arguments, print_table
from ggml_ssd.console import positive_int, print_json
from ggml_ssd.errors import UserError
from ggml_ssd.ops import registry
from ggml_ssd.spec import Option, Spec


def _words(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _describe(spec: Spec) -> str:
    groups = defaultdict(list)
    for column, each in spec.columns.items():
        groups[each.help + "; only on request" * (not each.usual_on)].append(column)
    width = max(len(", ".join(names)) for names in groups.values())
    models = f", or one of {', '.join(spec.models)}" * bool(spec.models)
    lines = [
        f"ggml-ssd bench --{spec.name} {spec.example}",
        *textwrap.wrap(f"--shapes takes {spec.shape_form}{models} (default: {_words(spec.shapes)})", 116),
        f"--tokens counts {spec.unit}, and the columns are",
        *(f"  {', '.join(names):{width}}   {meaning}" for meaning, names in groups.items()),
    ]
    return "\n  ".join(lines)


def _own_options(specs: Mapping[str, Spec]) -> dict[str, dict[str, Option]]:
    """By flag, and then by the rule that offers it."""
    options: dict[str, dict[str, Option]] = defaultdict(dict)
    for name, spec in specs.items():
        for option in spec.options:
            options[option.flag][name] = option
    return options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    specs = registry.specs()
    ending = "Each is checked against float64 before it is timed, and a failure makes the exit status 1."
    parser.description = "\n\n".join([str(__doc__), *map(_describe, specs.values()), ending])
    parser.set_defaults(subject=next(iter(specs)))
    flags = parser.add_mutually_exclusive_group()
    for name, spec in specs.items():
        flags.add_argument(f"--{name}", action="store_const", dest="subject", const=name, help=f"time {spec.subject}")
    parser.add_argument("--columns", nargs="+", metavar="NAME", help="of those above (default: all for the device)")
    parser.add_argument("--shapes", nargs="+", metavar="SHAPE", help="as above")
    parser.add_argument("--samples", type=positive_int, metavar="N", help="timings behind each median")
    parser.add_argument("--threads", type=positive_int, metavar="N", help="for every CPU column (default: one a core)")
    for flag, offers in _own_options(specs).items():
        first = next(iter(offers.values()))
        defaults = "; ".join(f"with --{name}, {_words(option.default)}" for name, option in offers.items())
        parser.add_argument(flag, help=f"{first.help} (default: {defaults})", **first.settings)
    add_common_arguments(parser)


def run(args: argparse.Namespace) -> int:
    specs = registry.specs()
    for flag, offers in _own_options(specs).items():
        if args.subject not in offers and getattr(args, next(iter(offers.values())).name):
            raise UserError(f"{flag} needs {' or '.join(f'--{name}' for name in offers)}")
    results = driver.run(specs[args.subject], args)
    if args.json:
        print_json(results.document())
    else:
        print_table(results.table(), args.format)
    return int(results.failed)
