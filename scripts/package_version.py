"""Gives the build its version, with `+cpu` added where there is no CUDA compiler.

pip hides what CMake prints, so this is how an install comes to say that it is for the CPU alone.
"""

import os
import re
import shutil
from collections.abc import Mapping
from typing import Any


class Provider:
    """A provider for `[[tool.dynamic-metadata]]`."""

    is_source = False

    def build_state(self, build_state: str) -> None:
        self.is_source = build_state == "sdist"

    def dynamic_metadata(self, settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, str]:
        return {"version": settings["version"] + ("" if self.is_source or _builds_cuda() else "+cpu")}


def _builds_cuda() -> bool:
    options = " ".join(
        os.environ.get(name, "") for name in ("CMAKE_ARGS", "SKBUILD_CMAKE_ARGS", "SKBUILD_CMAKE_DEFINE")
    )
    if choice := re.findall(r"GGML_SSD_CUDA=(ON|OFF)", options):
        return bool(choice[-1] == "ON")
    if "CMAKE_CUDA_COMPILER" in options:
        return True
    compilers = os.environ.get("CUDACXX", "").split()[:1] or ["nvcc", "/usr/local/cuda/bin/nvcc"]
    return any(map(shutil.which, compilers))
