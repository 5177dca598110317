"""Install a llama.cpp, for those who have none.

    ggml-ssd host install            builds a current one, with CUDA if there is a GPU and nvcc
    ggml-ssd host install --conda    fetches conda-forge's, which is quick but older and has no test-backend-ops
    ggml-ssd host list               shows the installed ones, and the one in use

They go to ~/.cache/ggml-ssd/hosts. A llama.cpp on PATH, or named by --host, comes before them.
"""

import argparse
from functools import partial

from ggml_ssd.console import positive_int, print_json
from ggml_ssd.errors import UserError, say
from ggml_ssd.hosts import Host, cache, conda, find_host, gpus, pypi


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["install", "list"])
    parser.add_argument(
        "--conda",
        nargs="?",
        type=positive_int,
        const=cache.CONDA_BUILD,
        metavar="BUILD",
        help=f"fetch this build from conda-forge (default: {cache.CONDA_BUILD}) instead of building",
    )
    parser.add_argument("--device", choices=["auto", "cuda", "cpu"], default="auto", help="what to build for")
    parser.add_argument("--force", action="store_true", help="install again; the old copy stays if that fails")


def run(args: argparse.Namespace) -> int:
    return _install(args) if args.action == "install" else _list(args)


def _install(args: argparse.Namespace) -> int:
    if args.conda:
        if args.device == "cuda":
            raise UserError("--conda takes a CUDA build by itself where the driver allows one: leave out --device cuda")
        directory = cache.conda_dir(args.conda)
        fill = partial(conda.create, build=args.conda, cpu_only=args.device == "cpu")
    else:
        cuda = args.device == "cuda"
        if args.device == "auto" and gpus.compute_capabilities():
            cuda = pypi.find_nvcc() is not None
            if not cuda:
                say("there is a GPU but no nvcc, so this llama.cpp is for the CPU alone")
        directory = cache.pypi_dir(cuda=cuda)
        fill = partial(pypi.build, cuda=cuda)
    cache.install(directory, fill, force=args.force)

    host = Host.at(directory)
    tools = [name for name in pypi.TOOLS if host.find_tool(name)]
    if args.json:
        print_json({"host": str(directory), "bin": str(host.bin_dir), "tools": tools})
    else:
        print(f"{host.bin_dir} holds {', '.join(tools)}")
        if (chosen := _chosen()) != host:
            print(f"To use it, add --host {directory}" + (f": {chosen.bin_dir} comes first" if chosen else ""))
    return 0


def _chosen() -> Host | None:
    try:
        return find_host()
    except UserError:
        return None


def _list(args: argparse.Namespace) -> int:
    chosen = _chosen()
    installed = [str(directory) for directory in cache.installed_dirs()]
    if args.json:
        print_json({"installed": installed, "in_use": str(chosen.bin_dir) if chosen else None})
    else:
        for directory in installed:
            print(f"installed  {directory}")
        print(f"in use     {chosen.bin_dir if chosen else 'none: run `ggml-ssd host install`'}")
    return 0
