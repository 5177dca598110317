"""Outside the checkout, each way of getting ggml-ssd runs a model in a llama.cpp that is built as its releases are.

These need the files of scripts/release and a package index, so pytest runs them only when this file is named.
"""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import plugin_ggml
import pytest
from test_tools_plugins import SMALL_BENCH
from test_tools_serving import Machine
from tool_runner import MODEL, N_MAMBA_LAYER

from ggml_ssd import library

ROOT = Path(__file__).parents[2]
STAND_IN_SMI = '#!/bin/sh\ncase "$1" in *name*) echo "A card, 8.9";; *) echo 8.9;; esac\n'
WORK = "-m model.gguf -p 96 -n 0 -r 1 -t 1 --no-warmup"


def released(pattern):
    files = list((ROOT / "dist").glob(pattern))
    assert files, f"dist/ has no {pattern}: run scripts/release"
    return max(files, key=os.path.getmtime)


class User:
    """Has a llama.cpp and a model, and none of the variables that lead to the checkout or to its environment."""

    def __init__(self, folder, host):
        self.folder = folder
        self.host = plugin_ggml.host_in(folder / "app", host)
        shutil.copy(MODEL, folder / "model.gguf")
        (folder / "path").mkdir()
        (folder / "path/python3").symlink_to(os.path.realpath(sys.executable))
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("GGML_", "PYTHON", "CMAKE_ARGS"))
        }
        others = [each for each in os.get_exec_path() if not Path(each, "ggml-ssd").exists()]
        self.environment["PATH"] = os.pathsep.join([str(folder / "path"), *others])
        self.environment |= {"CUDA_VISIBLE_DEVICES": "", "GGML_SSD_STATS": str(folder / "stats.json")}

    def shell(self, script, **variables):
        options = {"cwd": self.folder, "env": self.environment | variables, "stdin": subprocess.DEVNULL}
        done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done

    def install(self, *arguments, **variables):
        self.shell(f"python3 -m venv venv; venv/bin/pip install {shlex.join(map(str, arguments))}", **variables)
        assert Path(self.shell("venv/bin/ggml-ssd path").stdout).is_relative_to(self.folder / "venv")

    def check_takes_over(self, script):
        self.shell(script)
        counters = library.read_stats(self.folder / "stats.json")
        assert library.paths_taken(counters, "mixer") == {"cpu": N_MAMBA_LAYER}


@pytest.fixture
def user(host, tmp_path):
    return User(tmp_path, host)


def test_the_wheel(user):
    user.install("--no-compile", released("*.whl"))
    user.check_takes_over(f"venv/bin/ggml-ssd run -- app/llama-bench {WORK}")
    report = json.loads(user.shell("venv/bin/ggml-ssd doctor --json --host app -m model.gguf --card h200").stdout)
    assert report["model"]["counters"]["taken"]["mixer"] == N_MAMBA_LAYER
    assert bool(report["cuda"]["toolkit"]) != report["version"].endswith("+cpu")
    built = {path.name for path in Path(report["library"]).parent.iterdir()}
    assert built == {library.LIBRARY_NAME, library.PRELOAD_NAME}


def test_a_git_url(user):
    """It is the last commit that gets built, without kernels or optimisation, as those take long."""
    user.install("--no-deps", f"git+{ROOT.as_uri()}", CMAKE_ARGS="-DGGML_SSD_CUDA=OFF -DCMAKE_CXX_FLAGS_RELEASE=-O0")
    user.check_takes_over(f"venv/bin/ggml-ssd run -- app/llama-bench {WORK}")


@pytest.mark.parametrize("has_plugins", [True, False])
def test_the_archive(user, host, has_plugins):
    """By the manual's own lines. Where the backends are linked in, llama-perplexity needs both of the libraries."""
    lines = re.search(r"^    tar .*\n(?:    .*\n)+", (ROOT / "docs/install.md").read_text(), re.MULTILINE)[0]
    shutil.copy(released("*.tar.gz"), user.folder)
    shutil.copy(MODEL.with_suffix(".txt"), user.folder / "text")
    tool = shlex.quote(str((user.host if has_plugins else host).tool("llama-perplexity")))
    user.check_takes_over(f"{lines}{tool} -m model.gguf -f text -c 96 -b 96 --chunks 1 -t 1 --no-warmup")


def test_the_libraries_need_no_more_than_the_manual_says(user):
    if tuple(map(int, platform.libc_ver()[1].split("."))) > (2, 36):
        pytest.skip("releases are built on Debian 12, and this system is newer")
    archive = shlex.quote(str(released("*.tar.gz")))
    headers = user.shell(f"tar -xf {archive}; objdump --private-headers ggml-ssd-*/*.so").stdout
    needed = set(re.findall(r"NEEDED +(lib[^.]+)", headers))
    assert needed <= {"libc", "libm", "libdl", "librt", "libpthread", "libgcc_s", "libstdc++"}
    for name, newest in (("GLIBC", (2, 34)), ("GLIBCXX", (3, 4, 29)), ("CXXABI", (1, 3, 13))):
        assert max(tuple(map(int, each.split("."))) for each in re.findall(rf"{name}_([\d.]+)", headers)) <= newest


def test_the_dockerfiles_last_stage(user):
    """With no Docker, its lines run in a folder. The release's wheel stands in for the first stage's."""
    stage = (ROOT / "Dockerfile").read_text().rpartition("\nFROM")[2]
    stage = re.sub(r"(?<=[ =])/(opt|app)\b", lambda found: f"{user.folder}{found[0]}", stage)
    words = ("COPY", "RUN", "ENV", "ENTRYPOINT")
    steps = {word: re.findall(rf"^{word} (?!apt-get)(.*)", stage, re.MULTILINE) for word in words}
    # As in the image, the programs do not know where their libraries are.
    for file in user.host.bin_dir.iterdir():
        if not file.is_symlink() and file.name.startswith(("lib", "llama")):
            subprocess.run(["patchelf", "--set-rpath", "/app/build/bin", file], check=True)

    (wheels := Path(steps["COPY"][0].split()[-1])).mkdir(parents=True)
    shutil.copy(released("*.whl"), wheels)
    user.shell("\n".join(steps["RUN"]))
    image = "".join(f"export {each}\n" for each in steps["ENV"])

    (smi := user.folder / "path/nvidia-smi").write_text(STAND_IN_SMI)
    smi.chmod(0o755)
    user.environment["XDG_CACHE_HOME"] = str(user.folder / "volume")
    machine = Machine(user.host, user.folder / "machine")
    machine.environment = user.environment | {"GGML_SSD_STATS": str(machine.root / "stats.json")}
    flags = ["-m", str(user.folder / "model.gguf"), "-t", "1", "--host", "127.0.0.1", "--port", str(machine.port)]
    machine.check_serves(
        shlex.join(["sh", "-c", f"{image}exec {shlex.join(json.loads(*steps['ENTRYPOINT']) + flags)}"])
    )

    # The first start has run `tune` as far as it gets without a real card. `bench` runs its kind of trial on the CPU.
    said = "built for the CPU alone" if "+cpu" in released("*.whl").name else "nothing to tune without a GPU"
    assert said in (machine.root / "log").read_text(errors="replace")
    (row,) = json.loads(user.shell(f"{image}ggml-ssd bench --json {SMALL_BENCH}").stdout)["rows"]
    assert row["cells"]["host"]["detail"].startswith("cpu")
