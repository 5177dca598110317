"""The `ggml-ssd` command line: finds the commands, parses the arguments and reports errors."""

import argparse
import ast
import errno
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from ggml_ssd import commands
from ggml_ssd.compare.flags import hidden
from ggml_ssd.errors import UserError, say
from ssd_gguf.errors import ModelError

_BLAS_THREADS = "OPENBLAS_NUM_THREADS"


def _version() -> str:
    try:
        return metadata.version("ggml-ssd")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _import_command(name: str) -> ModuleType:
    """NumPy loads with one BLAS thread. The references' products are small, and BLAS's threads spin while they wait:
    that is ten times slower where cores are busy, and disturbs timings. A host's tools do not inherit the setting."""
    if _BLAS_THREADS in os.environ:
        return import_module(name)
    os.environ[_BLAS_THREADS] = "1"
    try:
        return import_module(name)
    finally:
        del os.environ[_BLAS_THREADS]


class _CommandParser(argparse.ArgumentParser):
    """It imports its command when that is chosen, so that no command waits for another's imports."""

    def parse_known_args(self, *args: Any, **keywords: Any) -> Any:
        if not self.get_default("run_command"):
            module = _import_command(self.get_default("command_module"))
            module.add_arguments(self)
            self.set_defaults(run_command=module.run, command_parser=self)
        return super().parse_known_args(*args, **keywords)


def build_parser() -> argparse.ArgumentParser:
    """The parser of every command in `ggml_ssd.commands`."""
    parser = argparse.ArgumentParser(
        prog="ggml-ssd", description="Faster Mamba-2 and Nemotron-H for an unmodified llama.cpp."
    )
    parser.add_argument("--version", action="version", version=f"ggml-ssd {_version()}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True, parser_class=_CommandParser)
    for path in sorted(Path(commands.__file__).parent.glob("[a-z]*.py")):
        description = ast.get_docstring(ast.parse(path.read_bytes()), clean=False) or path.stem
        subparser = subparsers.add_parser(
            path.stem,
            help=description.splitlines()[0],
            description=description.strip(),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
        subparser.set_defaults(command_module=f"{commands.__name__}.{path.stem}")
    return parser


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    args, unknown = build_parser().parse_known_args(argv)
    if unknown:
        passes_flags = any(hasattr(args, name) for name in ("flags", "command"))
        hint = " (flags for llama.cpp go after --)" if passes_flags else ""
        args.command_parser.error(f"unrecognized arguments: {' '.join(hidden(unknown))}{hint}")
    return args


def _fail(error: Exception) -> int:
    if isinstance(error, OSError) and error.filename and error.strerror:
        say(f"error: {error.filename}: {error.strerror}")
    else:
        say(f"error: {error}")
    return 1


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # reports have ± and µ in any locale, and a path may be any bytes
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        args = _parse(argv)
        status: int = args.run_command(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as in `| head`. Python flushes stdout once more at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (UserError, ModelError, OSError) as error:
        return _fail(error)
    except RuntimeError as error:
        # Before Python 3.13, Path.resolve reports a loop of links this way, in other packages too.
        if not (isinstance(error.__context__, OSError) and error.__context__.errno == errno.ELOOP):
            raise
        return _fail(error.__context__)
    except KeyboardInterrupt:
        say("interrupted")
        return 128 + signal.SIGINT
    return status
