"""The ways in which a real tool comes to load the backend, besides a plain `ggml-ssd run`."""

import shutil
import subprocess
import sys

from tool_runner import N_MAMBA_LAYER, SHORT

from ggml_ssd import library


def _check_by_hand(runner, tmp_path):
    folder = tmp_path / "my libs: new"
    folder.mkdir()
    shutil.copy(library.preload_path(), folder)
    installed = {"GGML_SSD_LIBRARY": shutil.copy(library.library_path(), folder), "XDG_CACHE_HOME": tmp_path}

    def path(*options):
        command = [sys.executable, "-m", "ggml_ssd", "path", *options]
        return subprocess.check_output(command, env=runner.environment(**installed), text=True).removesuffix("\n")

    by_hand = runner.perplexity(*SHORT, stock=True, GGML_BACKEND_PATH=path(), LD_PRELOAD=path("--preload"))
    by_run = runner.perplexity(*SHORT, LD_PRELOAD="libm.so.6", **installed)
    assert by_hand.paths == by_run.paths == {"cpu": N_MAMBA_LAYER}
    preload_alone = runner.perplexity(*SHORT, stock=True, LD_PRELOAD=path("--preload"))
    assert preload_alone.counters is None


def test_variables_set_by_hand_with_an_awkward_path(cpu, tmp_path):
    _check_by_hand(cpu, tmp_path)


def test_variables_set_by_hand_for_an_older_host(conda, tmp_path):
    _check_by_hand(conda, tmp_path)
