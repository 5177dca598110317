"""llama.cpp's own test-llama-archs, which compares a GPU with the CPU, on each architecture that has a delta net."""

import re
import shutil
import subprocess

import pytest
from trained_model import BOTH_ON

from ggml_ssd import library

pytestmark = pytest.mark.gpu

ARCHITECTURES = (
    *("qwen35", "qwen35moe", "qwen3next", "qwen4exp", "kimi-linear", "kimi-k3", "kimi-k31"),
    *("glm5-next", "bailingmoe3", "clover_moe", "zonos3"),
)


@pytest.mark.parametrize("short", ["on", "off"], ids=["both-rules", "chunked"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_it_passes_with_every_delta_rule_taken(host, architecture, short, tmp_path, measured):
    """Its ubatches have at most 64 tokens, which the rule for prompts gets only where the other leaves them."""
    if not (program := host.find_tool("test-llama-archs") or shutil.which("test-llama-archs")):
        pytest.skip("build the host's test-llama-archs, and put it on PATH")
    settings = BOTH_ON | {"GGML_SSD_SHORT_DELTA_NET": short, "TMPDIR": str(tmp_path)}
    done = subprocess.run(
        [program, "-a", f"^{architecture}$", "-b", "CUDA0", "-s", "1"],
        env=host.backend_environment(tmp_path / "stats") | settings,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=300,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    errors = list(map(float, re.findall(r"OK\S* \((\S+)\)", done.stdout + done.stderr)))
    counters = library.read_stats(tmp_path / "stats")
    taken = {rule: paths for rule in ("delta_net", "short_delta_net") if (paths := counters["paths"].get(rule))}
    measured(f"NMSE up to {max(errors):.1e}, {taken}")
    assert "delta_net" in taken if short == "off" else taken
    assert counters["declined"].get("delta_net", {}) == {}
