"""One llama.cpp installation, and the environments in which its tools run."""

import os
import re
import signal
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ggml_ssd.errors import UserError
from ggml_ssd.hosts import oom_killer, preload, single_binary
from ggml_ssd.library import library_path

BASE_LIBRARY = "libggml-base.so"
STATIC_REMEDY = "build it with -DBUILD_SHARED_LIBS=ON, or run `ggml-ssd host install` and name that one with --host"

# Tools that llama.cpp has renamed, under their present names.
_FORMER_NAMES = {"ggml-rpc-server": "rpc-server"}

# These come from outside, so a tool's log does not explain them.
STOPPED_STATUSES = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP, -signal.SIGINT)

_ERROR = re.compile(r"\berror\b(?!\.)|\bfailed to\b|GGML_ASSERT|what\(\):")
# A CUDA build with no GPU goes on with the CPU, and a model's metadata may hold any words.
_HARMLESS = re.compile(r"failed to initialize CUDA|llama_model_loader: - kv|failed to find ggml_backend_init")


class ToolError(UserError):
    """One of a host's tools failed."""

    def __init__(self, name: str, status: int, log: str, *, killed_for_memory: bool = False) -> None:
        self.status = status
        self.killed_for_memory = killed_for_memory
        self.log = log
        self.cause = "the kernel killed it for lack of memory" if killed_for_memory else failure_cause(log, status)
        super().__init__(f"{name} failed: {self.cause}")


@dataclass(frozen=True)
class Host:
    """A llama.cpp: a build tree, an unpacked release, a conda prefix, or a pip target folder."""

    bin_dir: Path
    lib_dir: Path  # holds libggml*; bin_dir when none was found

    @classmethod
    def at(cls, directory: Path) -> "Host":
        """The host in `directory`, which holds the tools itself, or in bin/ or build/bin/."""
        if not directory.is_dir():
            raise UserError(f"the host {directory} is not a folder")
        directory = directory.resolve()
        for bin_dir in (directory / "bin", directory / "build" / "bin", directory):
            if any(map(_is_tool, bin_dir.glob("llama*"))):
                return cls(bin_dir, _find_lib_dir(bin_dir))
        raise UserError(f"{directory} holds no llama.cpp tools (llama, llama-cli, llama-bench...), nor does its bin/")

    def find_tool(self, name: str) -> Path | None:
        """The path of a tool such as "llama-bench", if this host has it."""
        candidates = (self.bin_dir / name, self.bin_dir / _FORMER_NAMES.get(name, name))
        return next(filter(_is_program, candidates), None)

    def tool(self, name: str) -> Path:
        """The path of a tool that is needed."""
        if path := self.find_tool(name):
            return path
        raise UserError(f"the llama.cpp in {self.bin_dir} has no {name}: name another with --host, or build that tool")

    def find_command(self, name: str) -> list[str] | None:
        """The words that start a tool: its own program, or else `llama` and a command of that."""
        if path := self.find_tool(name):
            return [str(path)]
        if name in single_binary.COMMANDS and single_binary.is_one(path := self.bin_dir / single_binary.NAME):
            return [str(path), single_binary.COMMANDS[name]]
        return None

    def command(self, name: str) -> list[str]:
        """The same for a tool that is needed."""
        return self.find_command(name) or [str(self.tool(name))]

    def library(self, name: str) -> Path | None:
        """The path of a shared library such as "libggml.so", with or without a version, if this host has it."""
        return min(self.lib_dir.glob(f"{name}*"), default=None)

    def environment(self) -> dict[str, str]:
        """This process's environment, changed so that the host's tools find their libraries and run as stock."""
        environment = dict(os.environ)
        if _is_ours(environment.get("GGML_BACKEND_PATH", "")):
            del environment["GGML_BACKEND_PATH"]
        if others := preload.removed(environment.pop("LD_PRELOAD", "")):
            environment["LD_PRELOAD"] = others
        # Tools that pip installed carry no run path. Other layouts do, and their lib/ may hold a libstdc++ or the like.
        if (self.bin_dir.parent / "llama_cpp").is_dir():
            paths = (str(self.lib_dir), environment.get("LD_LIBRARY_PATH", ""))
            environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
        return environment

    def backend_environment(self, stats_file: Path | None = None) -> dict[str, str]:
        """The same with the backend loaded, writing its counters to `stats_file` if that is given."""
        environment = self.environment()
        if other := environment.get("GGML_BACKEND_PATH"):
            raise UserError(f"GGML_BACKEND_PATH already names {other}, and llama.cpp loads only one such: unset it")
        environment["GGML_BACKEND_PATH"] = str(library_path())
        environment["LD_PRELOAD"] = preload.added(environment.get("LD_PRELOAD", ""))
        if stats_file:
            environment["GGML_SSD_STATS"] = str(stats_file)
        return environment

    def run(self, name: str, *arguments: object, environment: Mapping[str, str]) -> str:
        """Runs a tool to its end, with no input, and returns its stdout. A failure is reported with its cause."""
        n_kill = oom_killer.kill_count()
        tool = run_captured([*self.command(name), *arguments], environment)
        if tool.returncode:
            for_memory = tool.returncode == -signal.SIGKILL and oom_killer.kill_count() > n_kill
            raise ToolError(name, tool.returncode, tool.stderr, killed_for_memory=for_memory)
        return tool.stdout


def run_captured(command: Iterable[object], env: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Runs a program to its end, with no input, and keeps its output as text."""
    return subprocess.run(
        list(map(str, command)),
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )


def is_tool_name(name: str) -> bool:
    """Whether llama.cpp would give a tool this name. llama-swap is a proxy that starts them."""
    return name.startswith("llama-") and name != "llama-swap"


def describe_exit(status: int) -> str:
    """A `Popen.returncode` in words."""
    return f"exit status {status}" if status >= 0 else f"ended by signal {-status} ({signal.strsignal(-status)})"


def failure_cause(log: str, status: int) -> str:
    """The first error in a failed tool's log: the later ones are its consequences."""
    if status in STOPPED_STATUSES:
        return describe_exit(status)
    errors = (line.strip() for line in log.splitlines() if _ERROR.search(line) and not _HARMLESS.search(line))
    return next(errors, describe_exit(status))


def _is_ours(backend: str) -> bool:
    named = os.environ.get("GGML_SSD_LIBRARY")
    return "ggml-ssd" in Path(backend).name or bool(
        backend and named and os.path.realpath(backend) == os.path.realpath(named)
    )


def _is_program(path: Path) -> bool:
    return path.is_file() and os.access(path, os.X_OK)


def _is_tool(path: Path) -> bool:
    return _is_program(path) if is_tool_name(path.name) else single_binary.is_one(path)


def _find_lib_dir(bin_dir: Path) -> Path:
    prefix = bin_dir.parent
    # The last two are Debian's multiarch folders.
    candidates = [bin_dir, prefix / "lib", prefix / "lib64", *prefix.glob("lib/*-gnu"), *prefix.glob("lib/*-gnu/ggml")]
    return next((path for path in candidates if any(path.glob(f"{BASE_LIBRARY}*"))), bin_dir)
