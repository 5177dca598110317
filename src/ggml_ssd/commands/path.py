"""Print the path of the backend's library.

With these two variables, every llama.cpp tool loads the backend, as under `ggml-ssd run`:

    export GGML_BACKEND_PATH="$(ggml-ssd path)" LD_PRELOAD="$(ggml-ssd path --preload)"

Without the second, llama-cli, llama-server and llama-perplexity run as stock in most builds of llama.cpp.
"""

import argparse
import os

from ggml_ssd.console import print_json
from ggml_ssd.hosts import preload
from ggml_ssd.library import library_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preload", action="store_true", help="print the path for LD_PRELOAD instead")


def run(args: argparse.Namespace) -> int:
    if args.json:
        print_json({"library": str(library_path()), "preload": str(preload.loadable_path())})
    else:
        path = preload.loadable_path() if args.preload else library_path()
        print(os.fsencode(path).decode(errors="surrogateescape"))  # its own bytes, whatever the locale's encoding
    return 0
