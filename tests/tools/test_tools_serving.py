"""The recipes of docs/serving.md, with the page's paths and port moved to a folder and a port of the test's own."""

import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from tool_runner import MODEL, N_MAMBA_LAYER, TEXT, TIMEOUT, wait_until

from ggml_ssd import library

PAGE = Path(__file__).parents[2] / "docs" / "serving.md"
JSON = {"Content-Type": "application/json"}


class Machine:
    """Has a model in /srv/models, and `ggml-ssd` and `python` on its PATH."""

    def __init__(self, host, root):
        self.root = root
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        for folder in ("opt/ggml-ssd/bin", "srv/models"):
            (root / folder).mkdir(parents=True)
        (root / "srv/models/model.gguf").symlink_to(MODEL)
        (root / "opt/llama.cpp").symlink_to(host.bin_dir)
        for name, arguments in {"ggml-ssd": "-m ggml_ssd", "python": ""}.items():
            program = root / "opt/ggml-ssd/bin" / name
            program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
            program.chmod(0o755)
        self.environment = host.environment() | {
            "PATH": os.pathsep.join(map(str, (program.parent, host.bin_dir, os.environ["PATH"]))),
            "GGML_SSD_STATS": str(root / "stats.json"),
            "CUDA_VISIBLE_DEVICES": "",
            "HOST": "127.0.0.1",
            "LLAMA_CACHE": str(root / "cache"),
            "LLAMA_ARG_THREADS": "1",
            "LLAMA_ARG_CTX_SIZE": "2048",
        }

    def recipe(self, heading):
        text = re.search(rf"^## {heading}\n.*?^```\w+\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)[1]
        text = re.sub(r"8080|\$\{PORT\}", str(self.port), text)
        return re.sub(r"/(opt|srv|var)/", lambda found: f"{self.root}{found[0]}", text)

    def check_serves(self, command, **variables):
        """The server answers a prompt, and the backend has taken its scans."""
        with (self.root / "log").open("w") as log:
            environment = self.environment | variables
            server = subprocess.Popen(["sh", "-c", f"exec {command}"], env=environment, stdout=log, stderr=log)
        try:
            wait_until(lambda: server.poll() is not None or self._is_up())
            assert server.poll() is None, (self.root / "log").read_text(errors="replace")[-3000:]
            body = {"model": "model", "prompt": TEXT.read_text()[:800], "max_tokens": 2, "temperature": 0}
            answer = self._ask("completions", json.dumps(body).encode())
        finally:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(30)
            server.kill()
        assert answer["choices"][0]["text"]
        assert library.paths_taken(library.read_stats(self.root / "stats.json"))["cpu"] >= N_MAMBA_LAYER

    def _is_up(self):
        with contextlib.suppress(OSError):
            return self._ask("models")

    def _ask(self, route, body=None):
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}/v1/{route}", body, JSON)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=TIMEOUT) as response:
            return json.load(response)


@pytest.fixture
def machine(host, tmp_path):
    return Machine(host, tmp_path)


def _values(key, text):
    return re.findall(rf"^ *{key}(.*)", text, re.MULTILINE)


def _variables(key, text):
    return dict(each.split("=", 1) for each in _values(key, text))


def test_systemd_unit(machine):
    unit = machine.recipe("systemd")
    machine.check_serves(*_values("ExecStart=", unit), **_variables("Environment=", unit))


def test_router_mode(machine):
    machine.check_serves(machine.recipe("Router mode"))


def test_llama_swaps_command(machine):
    machine.check_serves(*_values("cmd: ", machine.recipe("llama-swap")))


def test_llama_cpp_pythons_server(machine, host):
    for name in ("fastapi", "pydantic_settings", "sse_starlette", "starlette_context", "uvicorn"):
        pytest.importorskip(name)
    search_path = os.pathsep.join(filter(None, (str(host.bin_dir.parent), os.environ.get("PYTHONPATH"))))
    variables = {"PYTHONPATH": search_path, "LLAMA_CPP_LIB_PATH": str(host.lib_dir), "N_THREADS_BATCH": "1"}
    machine.check_serves(machine.recipe("llama-cpp-python's server"), **variables)
