"""An install with no CUDA compiler says so, in the version that pip prints."""

import runpy
from pathlib import Path

import pytest

Provider = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "package_version.py"))["Provider"]


@pytest.mark.parametrize(
    ("state", "compiler", "cmake_args", "version"),
    [
        ("wheel", "nvcc", "", "1.0"),
        ("wheel", "gone", "", "1.0+cpu"),
        ("wheel", "nvcc", "-DGGML_SSD_CUDA=OFF", "1.0+cpu"),
        ("wheel", "gone", "-DCMAKE_CUDA_COMPILER=/opt/nvcc", "1.0"),
        ("sdist", "gone", "", "1.0"),
    ],
)
def test_version_label(cli, monkeypatch, state, compiler, cmake_args, version):
    cli.program("path/nvcc", "")
    monkeypatch.setenv("CUDACXX", str(cli.bin_dir / compiler))
    monkeypatch.setenv("CMAKE_ARGS", cmake_args)
    provider = Provider()
    provider.build_state(state)
    assert provider.dynamic_metadata({"version": "1.0"}, {}) == {"version": version}
