"""The `ggml-ssd` command line: finds the commands, parses the arguments and reports errors."""

import argparse
import errno
import io
import os
import pkgutil
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module, metadata
from typing import Any

from ggml_ssd import commands
from ggml_ssd.errors import UserError


def _version() -> str:
    try:
        return metadata.version("ggml-ssd")
    except metadata.PackageNotFoundError:
        return "(not installed)"


class _CommandParser(argparse.ArgumentParser):
    """It gets its arguments when its command is chosen, so that no command waits for another's imports."""

    add_arguments: Callable[[argparse.ArgumentParser], None] | None = None

    def parse_known_args(self, *args: Any, **keywords: Any) -> Any:
        if add_arguments := self.add_arguments:
            self.add_arguments = None
            add_arguments(self)
        return super().parse_known_args(*args, **keywords)


def build_parser() -> argparse.ArgumentParser:
    """The parser of every command in `ggml_ssd.commands`."""
    parser = argparse.ArgumentParser(
        prog="ggml-ssd", description="Faster Mamba-2 and Nemotron-H for an unmodified llama.cpp."
    )
    parser.add_argument("--version", action="version", version=f"ggml-ssd {_version()}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True, parser_class=_CommandParser)
    for entry in pkgutil.iter_modules(commands.__path__):
        if entry.name.startswith("_"):
            continue
        module = import_module(f"{commands.__name__}.{entry.name}")
        description = (module.__doc__ or entry.name).strip()
        subparser = subparsers.add_parser(
            entry.name,
            help=description.splitlines()[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
        subparser.add_arguments = module.add_arguments
        subparser.set_defaults(run_command=module.run, command_parser=subparser)
    return parser


def _fail(message: str) -> int:
    print(f"ggml-ssd: error: {message}", file=sys.stderr)
    return 1


def _describe(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename and error.strerror else str(error)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # reports have ± and µ in any locale, and a path may be any bytes
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    args, unknown = build_parser().parse_known_args(argv)
    if unknown:
        passes_flags = any(hasattr(args, name) for name in ("flags", "command"))
        hint = " (flags for llama.cpp go after --)" if passes_flags else ""
        args.command_parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    try:
        status: int = args.run_command(args)
        sys.stdout.flush()
    except UserError as error:
        return _fail(str(error))
    except BrokenPipeError:
        # The reader has gone, as in `| head`. Python flushes stdout once more at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        return _fail(_describe(error))
    except RuntimeError as error:
        # Before Python 3.13, Path.resolve reports a loop of links this way, in other packages too.
        if not (isinstance(error.__context__, OSError) and error.__context__.errno == errno.ELOOP):
            raise
        return _fail(_describe(error.__context__))
    except KeyboardInterrupt:
        print("ggml-ssd: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return status
