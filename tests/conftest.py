"""Fixtures for all tests: real hosts, the faulty and emulated libraries, the `gpu` marker, and measured figures."""

import functools
import os
from pathlib import Path

import pytest
from emulated import emulated_gpu, real_gpu
from host_process import end_children
from llama_script import Player
from stock_llama import StockLlama

from ggml_ssd import library
from ggml_ssd.hosts import Host, cache

_TEST_SETTINGS = ("GGML_SSD_HOST", "GGML_SSD_LIBRARY", "GGML_SSD_REQUIRE_GPU")


def pytest_configure():
    """Tests start from the defaults, whatever the shell has set."""
    for name in list(os.environ):
        if name.startswith(("GGML_SSD", "GGML_BACKEND_PATH", "LLAMA_ARG_")) and name not in _TEST_SETTINGS:
            del os.environ[name]
    # Two threads that spin at a barrier take seconds where other work has the cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@functools.cache
def _gpu_problem():
    cuda = library.describe()["cuda"]
    return None if cuda["gpus"] else cuda["problem"] or "no CUDA device"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (problem := _gpu_problem()):
        if os.environ.get("GGML_SSD_REQUIRE_GPU") == "1":
            pytest.fail(f"GGML_SSD_REQUIRE_GPU is set, but: {problem}", pytrace=False)
        pytest.skip(problem)


@pytest.fixture(scope="module", autouse=True)
def _children_end_with_their_module():
    """Each has a CUDA context of about 600 MB, and a card allows only about a hundred of those."""
    yield
    end_children()


@pytest.fixture(scope="session")
def host():
    """llama-cpp-python's llama.cpp, with all its tools. GGML_SSD_HOST names another copy."""
    if directory := os.environ.get("GGML_SSD_HOST"):
        return Host.at(Path(directory))
    return _installed(cache.pypi_dir(cuda=True), cache.pypi_dir(cuda=False))


@pytest.fixture(scope="session", params=[9222, 7700], ids="conda-{}".format)
def conda_host(request):
    """Each of the older builds, from conda-forge."""
    return _installed(cache.conda_dir(request.param))


@pytest.fixture(scope="session")
def stock(host, tmp_path_factory):
    return StockLlama(host, tmp_path_factory.mktemp("stock"))


@pytest.fixture(scope="session")
def player_for(tmp_path_factory):
    return functools.cache(lambda host: Player(host, tmp_path_factory.mktemp("player")))


@pytest.fixture(scope="session")
def player(player_for, host):
    return player_for(host)


def _installed(*directories):
    for directory in filter(cache.is_installed, directories):
        return Host.at(directory)
    pytest.fail(f"{directories[-1]} is not installed: scripts/test installs every host", pytrace=False)


@pytest.fixture(scope="session")
def faulty_library():
    """The path of the build of the backend that obeys GGML_SSD_FAULT."""
    path = library.library_path().with_name("libggml-ssd-faulty.so")
    if not path.is_file():
        pytest.fail(f"{path} is missing: build with -DGGML_SSD_TESTS=ON, as scripts/test does", pytrace=False)
    return path


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def target(request):
    """A `Target` that is CUDA device 0. The test runs on the emulated GPU, and on a real one."""
    with emulated_gpu() if request.param == "emulated" else real_gpu(request.node.name) as chosen:
        yield chosen


@pytest.fixture
def emulated_target():
    with emulated_gpu() as chosen:
        yield chosen


@pytest.fixture
def small_card():
    """An emulated `Target` with 99 KB of shared memory, where the kernels' ring has three slots."""
    with emulated_gpu(1) as chosen:
        yield chosen


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu_target(request):
    with real_gpu(request.node.name) as chosen:
        yield chosen


@pytest.fixture
def measured(request):
    """Takes a line of figures, which is printed at the end of the run."""
    return lambda text: request.node.user_properties.append(("measured", text))


def pytest_terminal_summary(terminalreporter):
    reports = (*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed"))
    lines = [
        f"{report.nodeid.rpartition('::')[2]}: {text}"
        for report in reports
        for key, text in getattr(report, "user_properties", ())
        if key == "measured"
    ]
    if lines:
        terminalreporter.section("measured")
        terminalreporter.line("\n".join(sorted(lines)))
