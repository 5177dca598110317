"""`ggml-ssd host`, with a stand-in for the conda client. scripts/test makes the real installations."""

import json
import os
import sys

import pytest

from ggml_ssd.errors import UserError
from ggml_ssd.hosts.build_log import run_step

CLIENT = """
prefix = pathlib.Path(next(word for word in sys.argv if word.startswith("--prefix=")).partition("=")[2])
(prefix / "bin").mkdir(parents=True)
(prefix / "bin/llama-cli").touch(0o755)
(prefix / "mark").write_text(os.environ["MARK"])
if os.environ["MARK"] == "killed":
    os.kill(os.getppid(), signal.SIGKILL)
sys.exit(os.environ["MARK"] == "fails")
"""
INSTALL = ("host", "install", "--conda")


@pytest.fixture
def mark(cli):
    """The file in which the stand-in says which of its runs made the installation."""
    cli.program("path/micromamba", CLIENT)
    return cli.hosts_dir / "conda-forge-9222" / "mark"


def test_install_then_list(cli, mark):
    assert json.loads(cli("host", "list", "--json").stdout) == {"installed": [], "in_use": None}
    assert json.loads(cli(*INSTALL, "--json", MARK="first").stdout)["tools"] == ["llama-cli"]
    listed = json.loads(cli("host", "list", "--json").stdout)
    assert listed == {"installed": [str(mark.parent)], "in_use": str(mark.parent / "bin")}


def test_install_is_repeated_only_by_force(cli, mark):
    cli(*INSTALL, MARK="first")
    cli(*INSTALL, MARK="second")
    assert mark.read_text() == "first"
    cli(*INSTALL, "--force", MARK="third")
    assert mark.read_text() == "third"


def test_failed_install_leaves_nothing(cli, mark):
    assert "could not install llama.cpp==9222" in cli.error(*INSTALL, MARK="fails")
    assert not mark.parent.exists()


def test_failed_or_killed_install_keeps_the_old_copy(cli, mark):
    cli(*INSTALL, MARK="first")
    cli.error(*INSTALL, "--force", MARK="fails")
    assert mark.read_text() == "first"
    cli(*INSTALL, "--force", MARK="killed", status=-9)
    cli(*INSTALL, MARK="fourth")
    assert mark.read_text() == "first"


def test_install_tells_when_another_host_comes_first(cli, mark):
    cli.program("path/llama-cli", "")
    assert f"--host {mark.parent}" in cli(*INSTALL, MARK="first").stdout


def test_build_without_a_compiler_names_the_remedy(cli):
    assert "--conda" in cli.error("host", "install", CXX="c++")


def test_cuda_build_without_nvcc_names_the_remedy(cli):
    cli.program("path/c++", "")
    assert "--device cpu" in cli.error("host", "install", "--device", "cuda", CXX="c++", CUDACXX="gone")


def test_build_step_shows_progress_and_its_first_error(tmp_path, capsys):
    output = "[1/3] a.o\n[2/3] b.o\nb.c:1: error: the cause\nninja: error: a consequence"
    command = [sys.executable, "-c", f"print({output!r}); raise SystemExit(1)"]
    with pytest.raises(UserError, match=r"building failed: b\.c:1: error: the cause"):
        run_step("building", command, os.environ, tmp_path / "log")
    assert (tmp_path / "log").read_text() == output + "\n"
    assert "2/3" in capsys.readouterr().err
