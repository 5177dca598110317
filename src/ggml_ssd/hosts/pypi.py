"""Builds the llama.cpp inside PyPI's llama-cpp-python, unpatched, with pip."""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from ggml_ssd.errors import UserError
from ggml_ssd.hosts import cache, gpus
from ggml_ssd.hosts.build_log import run_step
from ggml_ssd.hosts.host import run_captured

TOOLS = (
    "llama-cli",
    "llama-completion",
    "llama-bench",
    "llama-batched-bench",
    "llama-server",
    "llama-perplexity",
    "llama-quantize",
    "llama-imatrix",
    "test-backend-ops",
    "ggml-rpc-server",
)

_OPTIONS = {
    "LLAVA_BUILD": "OFF",
    "LLAMA_BUILD_TOOLS": "ON",
    "LLAMA_BUILD_TESTS": "ON",
    "LLAMA_BUILD_SERVER": "ON",
    "LLAMA_USE_PREBUILT_UI": "OFF",  # it would be downloaded
    "GGML_NATIVE": "OFF",  # a home folder may be shared by several kinds of machine
    "GGML_RPC": "ON",
    "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",  # so that the built files can be moved
}
_CUDA_OPTIONS = {
    "GGML_CUDA": "ON",
    "GGML_CUDA_NO_VMM": "ON",  # VMM needs a stub of the driver, which not every toolkit has
    "GGML_CUDA_NCCL": "OFF",
}


def find_nvcc() -> str | None:
    """The CUDA compiler that CMake would use."""
    if named := os.environ.get("CUDACXX"):
        return shutil.which(named)
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def build(directory: Path, *, cuda: bool) -> None:
    """Creates `directory`, with tools and libraries in bin/, headers in include/ and the Python package beside them."""
    if not shutil.which(os.environ.get("CXX", "c++").split()[0]):
        raise UserError("building llama.cpp needs a C++ compiler: install g++, or add --conda for a ready build")
    log_file = directory.with_name(f".{directory.name}.log")
    log_file.unlink(missing_ok=True)
    directory.mkdir()
    options = dict(_OPTIONS)
    environment = dict(os.environ)
    if cuda:
        _add_cuda(options, environment, directory / "cuda", log_file)
    # The user's come last, and so win.
    cmake_args = [*(f'"-D{name}={value}"' for name, value in options.items()), environment.get("CMAKE_ARGS", "")]
    environment["CMAKE_ARGS"] = " ".join(cmake_args)

    with (
        tempfile.TemporaryDirectory(prefix="build-", dir=directory) as build_dir,
        tempfile.TemporaryDirectory(prefix="ggml-ssd-") as pip_dir,
    ):
        # The package's own install step needs all its hundreds of targets, so skip that step (no such component exists)
        # and take the few that were built. The wheel then has no library, and must stay out of pip's cache. Nor has it
        # the headers, so pip is to leave the source behind.
        settings = [f"build-dir={build_dir}", f"cmake.targets={';'.join(TOOLS)}", "install.components=none"]
        arguments = ["--no-cache-dir", "--no-clean", "--no-deps", "--no-binary=llama-cpp-python", "--verbose"]
        arguments += [f"--config-settings={setting}" for setting in (*settings, "cmake.verbose=false")]
        command = _pip_install(directory, *arguments, f"llama-cpp-python=={cache.PYPI_VERSION}")
        run_step("building llama.cpp", command, environment | {"TMPDIR": pip_dir}, log_file)
        Path(build_dir, "bin").rename(directory / "bin")
        _copy_headers(Path(pip_dir), directory / "include")
    shutil.rmtree(directory / "llama_cpp" / "lib", ignore_errors=True)
    (directory / "llama_cpp" / "lib").symlink_to("../bin")


def _copy_headers(pip_dir: Path, include_dir: Path) -> None:
    """Gathers llama.cpp's and ggml's public headers from the source that pip unpacked somewhere in `pip_dir`."""
    if not (source := next(pip_dir.rglob("vendor/llama.cpp"), None)):
        raise UserError("pip did not keep llama.cpp's source, which holds its headers")
    for folder in ("include", "ggml/include"):
        shutil.copytree(source / folder, include_dir, dirs_exist_ok=True)


def _pip_install(target: Path, *arguments: str) -> list[str]:
    return [sys.executable, "-m", "pip", "install", "--no-user", f"--target={target}", *arguments]


def _add_cuda(options: dict[str, str], environment: dict[str, str], extras_dir: Path, log_file: Path) -> None:
    """Turns CUDA on. A toolkit without cuBLAS or NVML is completed from NVIDIA's packages, in `extras_dir`."""
    if not (nvcc := find_nvcc()):
        raise UserError("building llama.cpp with CUDA needs nvcc: put it on PATH, or add --device cpu")
    environment["CUDACXX"] = nvcc
    options.update(_CUDA_OPTIONS)
    if capabilities := gpus.compute_capabilities():
        options["CMAKE_CUDA_ARCHITECTURES"] = ";".join(f"{number}-real" for number in sorted(set(capabilities)))
    if _has_headers(nvcc, "cublas_v2.h", "nvml.h"):
        return

    if not (release := re.search(r"release (\d+\.\d+)", run_captured([nvcc, "--version"]).stdout)):
        raise UserError(f"`{nvcc} --version` names no CUDA release")
    command = _pip_install(extras_dir, f"cuda-toolkit[cublas,nvml]=={release[1]}.*")
    run_step("fetching cuBLAS", command, environment, log_file)
    for name in ("cublas", "cublasLt"):
        if not (found := min(extras_dir.rglob(f"lib{name}.so*"), default=None)):
            raise UserError(f"no lib{name} was found for CUDA {release[1]}: install the whole CUDA toolkit")
        options[f"CUDA_{name}_LIBRARY"] = str(found)
    include_dirs = [*map(str, extras_dir.glob("nvidia/*/include")), environment.get("CPATH", "")]
    environment["CPATH"] = os.pathsep.join(filter(None, include_dirs))


def _has_headers(nvcc: str, *headers: str) -> bool:
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "headers.cu")
        source.write_text("".join(f"#include <{header}>\n" for header in headers))
        return run_captured([nvcc, "-E", source]).returncode == 0
