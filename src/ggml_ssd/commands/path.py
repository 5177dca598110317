"""Print the path of the backend's library.

Set GGML_BACKEND_PATH to it, and every llama.cpp tool loads the backend:

    export GGML_BACKEND_PATH="$(ggml-ssd path)"
"""

import argparse

from ggml_ssd.commands import print_json
from ggml_ssd.library import library_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(args: argparse.Namespace) -> int:
    if args.json:
        print_json({"library": str(library_path())})
    else:
        print(library_path())
    return 0
