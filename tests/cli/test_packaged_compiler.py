"""CMake's own test of the compiler must find the libraries of NVIDIA's packaged nvcc."""

import os
import subprocess
from pathlib import Path

import pytest


@pytest.mark.parametrize("variables", [{}, {"CUDAFLAGS": "-O2"}, {"LIBRARY_PATH": "/opt/lib"}], ids=str)
def test_its_libraries_are_on_the_linkers_path(variables, cli, tmp_path, monkeypatch):
    monkeypatch.delenv("LIBRARY_PATH", raising=False)
    package, seen = tmp_path / "a b/nvidia/cu13", tmp_path / "seen"
    nvcc = cli.program(package / "bin/nvcc", f"open({str(seen)!r}, 'w').write(os.environ['LIBRARY_PATH']); sys.exit(1)")
    command = ["cmake", "-S", Path(__file__).parents[2], "-B", tmp_path / "build", "-G", "Ninja"]
    subprocess.run(
        [*command, f"-DCMAKE_CUDA_COMPILER={nvcc}"], env=os.environ | variables, capture_output=True, check=False
    )
    assert seen.read_text().split(":") == [str(package / "lib"), *variables.get("LIBRARY_PATH", "").split()]
