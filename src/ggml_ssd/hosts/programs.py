"""Compiles a C program against a host's own libllama, for the tests and the tools."""

import os
from pathlib import Path

from ggml_ssd.errors import UserError
from ggml_ssd.hosts.host import Host, ToolError, run_captured

# Macros, each defined if llama.h has that word.
_FEATURES = {
    "HAS_ROLLBACK": "n_rs_seq",
    "HAS_LORA_LIST": "llama_set_adapters_lora",
    "HAS_EXPERT_CACHE": "moe_cache_size",
    "HAS_LOAD_MODE": "LLAMA_LOAD_MODE_MMAP",
}


def _find_header(host: Host) -> Path:
    own = host.bin_dir.parent / "include"
    for folder in (str(own), *filter(None, os.environ.get("CPATH", "").split(os.pathsep))):
        if (header := Path(folder, "llama.h")).is_file():
            return header
    raise UserError(f"{own} has no llama.h: `ggml-ssd host install --force` makes a host with headers")


def compile_program(host: Host, source: Path, folder: Path) -> Path:
    """Returns the program's path, in `folder`."""
    header, program = _find_header(host), folder / source.stem
    flags = [
        f"-I{header.parent}",
        f"-I{Path(__file__).parent}",  # for programs.h
        "-Wno-deprecated-declarations",  # the older hosts lack what replaces llama_decode
        f'-DBACKEND_DIR="{host.bin_dir}"',
        *(f"-D{feature}" for feature, word in _FEATURES.items() if word in header.read_text()),
        f"-Wl,-rpath,{host.lib_dir},--allow-shlib-undefined",
        "-ldl",
        "-pthread",
    ]
    libraries = filter(None, map(host.library, ("libllama.so", "libggml.so", "libggml-base.so")))
    compiler = os.environ.get("CC", "cc")
    done = run_captured([compiler, source, *libraries, *flags, "-o", program])
    if done.returncode:
        raise ToolError(compiler, done.returncode, done.stderr)
    return program
