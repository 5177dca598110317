"""Runners for each path of the backend."""

import pytest
from tool_runner import Runner


def _on_gpu(path):
    return pytest.param(path, marks=pytest.mark.gpu)


@pytest.fixture(scope="session", params=["cpu", _on_gpu("fused"), _on_gpu("fused-mma"), _on_gpu("gemm")])
def each_path(request, host, tmp_path_factory):
    return Runner(host, request.param, tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="session", params=["cpu", _on_gpu("fused")])
def each_device(request, host, tmp_path_factory):
    return Runner(host, request.param, tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="session")
def cpu(host, tmp_path_factory):
    return Runner(host, "cpu", tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="session")
def gpu(host, tmp_path_factory):
    return Runner(host, "fused", tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="session")
def conda(conda_host, tmp_path_factory):
    return Runner(conda_host, "cpu", tmp_path_factory.mktemp("runs"))
