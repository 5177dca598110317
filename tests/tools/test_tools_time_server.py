"""tools/time-server, on the demo model. No test judges a speed."""

import re
import subprocess
import sys
from pathlib import Path

from ggml_ssd.commands.demo import MODEL

TOOL = Path(__file__).parents[2] / "tools/time-server"


def run(host, model, *flags):
    command = [sys.executable, TOOL, model, "--host", host.bin_dir, *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_both_servers_are_timed(host):
    done = run(host, MODEL, "--prompts", "100,70,20,20", "--tokens", "600")
    speeds = re.findall(r"^(stock|ggml-ssd), prompts of .*: ([\d.]+) t/s$", done.stdout, re.MULTILINE)
    assert [name for name, speed in speeds if float(speed) > 0] == ["stock", "ggml-ssd"], done.stderr
    assert re.search(r"'scan': [1-9]", done.stdout)


def test_a_missing_model_is_named(host, tmp_path):
    done = run(host, tmp_path / "absent.gguf")
    assert (done.returncode, "absent.gguf" in done.stderr, "Traceback" in done.stderr) == (1, True, False)
