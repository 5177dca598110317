"""Run a llama.cpp tool with the backend.

    ggml-ssd run -- llama-cli -m model.gguf -f prompt.txt

The command takes this process's place, so signals and the exit status are its own. With --json its stdout goes to
stderr, and its exit status and the backend's counters are printed when it ends.

The first time on a card, `ggml-ssd tune --once` comes before the command.
"""

import argparse
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from ggml_ssd import library
from ggml_ssd.console import add_host_argument, print_json
from ggml_ssd.errors import UserError, say
from ggml_ssd.hosts import Host, find_host, gpus, single_binary
from ggml_ssd.hosts.host import STATIC_REMEDY, is_tool_name
from ggml_ssd.tune.first_run import tune_if_new


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-tune", action="store_true", help="skip the first run's tuning, as GGML_SSD_TUNE=0 does")
    add_host_argument(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...", help="a tool and its arguments")


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise UserError("run needs a command, as in `ggml-ssd run -- llama-cli -m model.gguf`")
    start, host = _locate(command[0], args.host)
    program, command = start[0], [*start, *command[1:]]
    environment = host.backend_environment()
    gpus.warn_if_backend_misses_gpu()
    if _is_static(Path(program), host):
        say(f"{program} is a static build, so it runs as stock: {STATIC_REMEDY}")
    if not (args.no_tune or {"-h", "--help", "--version"} & set(command)):
        tune_if_new(host)
    if args.json:
        return _run_and_report(command, environment)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execve(program, command, environment)


def _locate(name: str, host_dir: Path | None) -> tuple[list[str], Host]:
    """The words that start the program, and the host whose environment it needs."""
    if host_dir or os.environ.get("GGML_SSD_HOST"):
        host = find_host(host_dir)
        if os.sep not in name and (start := host.find_command(name)):
            return start, host
        # Some other llama.cpp on PATH must not stand in for the one that was named.
        if not (is_tool_name(name) or name == single_binary.NAME) and (program := shutil.which(name)):
            return [program], host
    elif program := shutil.which(name):
        folder = Path(program).resolve().parent
        with contextlib.suppress(UserError):
            return [program], Host.at(folder)
        return [program], Host(folder, folder)  # a script, say, that starts a tool itself
    if os.sep in name:
        raise UserError(f"{name} is not a program")
    try:
        host = find_host(host_dir)
    except UserError as error:
        raise UserError(f"{name} is not on PATH, and {error}") from error
    return host.command(name), host


def _is_static(program: Path, host: Host) -> bool:
    """Whether `program` is a compiled llama.cpp tool that names none of llama.cpp's shared libraries."""
    if host.library("libggml.so") or not os.access(program, os.R_OK):
        return False
    if not (is_tool_name(program.name) or single_binary.is_one(program)):
        return False
    with program.open("rb") as file:
        start = file.read(2**20)  # the linker puts the names of the libraries first
    return start.startswith(b"\x7fELF") and not re.search(rb"lib(llama|ggml)[\w-]*\.so", start)


def _run_and_report(command: list[str], environment: dict[str, str]) -> int:
    with tempfile.TemporaryDirectory() as directory:
        stats_file = Path(environment.get("GGML_SSD_STATS") or Path(directory, "stats.json"))
        earlier = _written_at(stats_file)
        child = subprocess.Popen(command, env=environment | {"GGML_SSD_STATS": str(stats_file)}, stdout=sys.stderr)

        def forward(number: int, _frame: object) -> None:
            # A terminal sends Ctrl-C to the child too, and llama.cpp takes a second one as an order to stop at once.
            if number != signal.SIGINT or not _in_foreground():
                child.send_signal(number)

        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, forward)
        status = child.wait()
        status = status if status >= 0 else 128 - status
        stats = library.read_stats(stats_file)
        # The backend rewrites the file as it loads. If it never loaded, the counters are an earlier run's.
        print_json({"status": status, "stats": None if _written_at(stats_file) == earlier else stats})
    return status


def _written_at(file: Path) -> int | None:
    try:
        return file.stat().st_ctime_ns
    except OSError:
        return None


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
