"""What all commands share, and `path`."""

import json
import pkgutil
import subprocess
import sys

import pytest

from ggml_ssd import commands, library

COMMANDS = [entry.name for entry in pkgutil.iter_modules(commands.__path__) if not entry.name.startswith("_")]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_json(cli, command):
    assert "--json" in cli(command, "--help").stdout


def test_help_lists_the_commands(cli):
    assert set(COMMANDS) <= set(cli("--help").stdout.split())


def test_unknown_command_is_named(cli):
    assert "'swep'" in cli("swep", status=2).stderr


def test_start_up_loads_nothing_heavy():
    program = "import sys; from ggml_ssd import cli; cli.build_parser().parse_args(['run']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "ggml_ssd.commands.run" in loaded
    assert not {"numpy", "matplotlib", "torch", "gguf"} & set(loaded)


def test_only_numpy_gets_one_blas_thread(monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    program = """import os; from ggml_ssd import cli; cli.build_parser().parse_args(['precision']); import numpy
print(len(os.listdir('/proc/self/task')), os.environ.get('OPENBLAS_NUM_THREADS'))"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 None\n"


def test_path(cli):
    assert cli("path").stdout == f"{library.library_path()}\n"
    paths = json.loads(cli("path", "--json").stdout)
    assert paths["library"] == str(library.library_path())
    assert library.preload_path().samefile(paths["preload"])
    assert cli("path", "--preload").stdout == f"{paths['preload']}\n"


def test_missing_library_is_named(cli):
    assert "GGML_SSD_LIBRARY names gone.so" in cli.error("path", GGML_SSD_LIBRARY="gone.so")


def test_has_cuda_kernels_agrees_with_the_library():
    assert library.has_cuda_kernels() == bool(library.describe()["cuda"]["toolkit"])
