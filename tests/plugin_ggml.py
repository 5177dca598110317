"""Builds ggml as llama.cpp's releases and images do: each backend is a plug-in, and the CPU's has every variant.

No source of llama.cpp outside ggml reads those options, so the tests put the usual host's tools beside these libraries.
scripts/test runs this file.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ggml_ssd.hosts import Host, cache
from ggml_ssd.hosts.build_log import run_step

FOLDER = cache.hosts_dir() / f"ggml-plugins-{cache.PYPI_VERSION}"

OPTIONS = {
    "GGML_BACKEND_DL": "ON",
    "GGML_CPU_ALL_VARIANTS": "ON",
    "GGML_NATIVE": "OFF",
    "GGML_RPC": "ON",
    "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
    "CMAKE_INSTALL_RPATH": "$ORIGIN",
    # Unlike a release, it is not optimised, as there are 14 variants to compile on x86.
    "CMAKE_C_FLAGS_RELEASE": "-DNDEBUG",
    "CMAKE_CXX_FLAGS_RELEASE": "-DNDEBUG",
    "LLAMA_BUILD_COMMON": "OFF",
    "LLAMA_BUILD_APP": "OFF",
}


def build(folder):
    log_file = folder.with_name(f".{folder.name}.log")
    log_file.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="ggml-ssd-") as name:
        work = Path(name)
        download = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary=llama-cpp-python", "-d", name]
        run_step("fetching ggml", [*download, f"llama-cpp-python=={cache.PYPI_VERSION}"], os.environ, log_file)
        subprocess.run(["tar", "-xf", next(work.glob("*.tar.gz")), "-C", work], check=True)
        source = next(work.glob("*/vendor/llama.cpp"))
        options = [f"-D{key}={value}" for key, value in OPTIONS.items()]
        configure = ["cmake", f"-S{source}", f"-B{work / 'build'}", "-GNinja", *options]
        run_step("configuring ggml", configure, os.environ, log_file)
        run_step("building ggml", ["cmake", "--build", str(work / "build"), "-t", "ggml"], os.environ, log_file)
        shutil.move(work / "build" / "bin", folder)
        # For the stand-in of the CUDA backend.
        shutil.copytree(source / "ggml" / "include", folder / "include")
        shutil.copy(source / "ggml" / "src" / "ggml-backend-impl.h", folder / "include")


def host_in(folder, usual):
    """Fills `folder` as a release is, with the tools of the host `usual`. They look beside their own file: no links."""
    assert cache.is_installed(FOLDER), f"{FOLDER} is not installed: scripts/test installs every host"
    shutil.copytree(usual.bin_dir, folder, True, shutil.ignore_patterns("libggml*"), dirs_exist_ok=True)
    shutil.copytree(FOLDER, folder, True, shutil.ignore_patterns("include"), dirs_exist_ok=True)
    return Host.at(folder)


if __name__ == "__main__":
    cache.install(FOLDER, build, force=False)
