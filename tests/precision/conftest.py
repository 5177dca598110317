"""Runs `ggml-ssd` in a child process: the commands tested here load a host, which a process cannot undo."""

import json
import os
import subprocess
import sys

import pytest


class Finished(subprocess.CompletedProcess):
    def json(self, status=0):
        assert self.returncode == status, self.stderr
        return json.loads(self.stdout)

    def assert_error(self, cause):
        assert self.returncode in (1, 2)
        assert cause in self.stderr.splitlines()[-1]
        assert "Traceback" not in self.stderr


@pytest.fixture
def command():
    def run(*arguments, **environment):
        done = subprocess.run(
            [sys.executable, "-m", "ggml_ssd", *map(str, arguments)],
            env=os.environ | {name: str(value) for name, value in environment.items()},
            capture_output=True,
            text=True,
            timeout=600,
        )
        return Finished(done.args, done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture
def no_host(tmp_path):
    """An environment in which no llama.cpp can be found."""
    return {"GGML_SSD_HOST": tmp_path}


@pytest.fixture
def wrong_kernel(faulty_library):
    return {"GGML_SSD_LIBRARY": faulty_library, "GGML_SSD_FAULT": "kernel"}
