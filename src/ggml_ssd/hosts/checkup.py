"""What a host's tools say of themselves, and of the backend's kernels inside them."""

import re
from pathlib import Path
from typing import Any

from ggml_ssd.hosts.host import Host, failure_cause, run_captured


def llama_version(host: Host) -> str | None:
    """As `--version` gives it, such as "9222 (9a532ae)"."""
    for tool in ("llama-server", "llama-cli", "llama-completion", "llama-bench"):
        if command := host.find_command(tool):
            try:
                done = run_captured([*command, "--version"], host.environment() | {"CUDA_VISIBLE_DEVICES": ""})
            except OSError:
                continue
            if found := re.search(r"^version: (.+)", f"{done.stderr}\n{done.stdout}", re.MULTILINE):
                return found[1]
    return None


def check_kernels(host: Host, model: Path) -> dict[str, Any] | None:
    """The self-checks that a prompt and a token of `model` bring about. None if the host has no llama-bench."""
    if not (command := host.find_command("llama-bench")):
        return None
    environment = host.backend_environment() | {"GGML_SSD_LOG": "1"}
    for name in ("GGML_SSD_STATS", "GGML_SSD_EXPLAIN"):
        environment.pop(name, None)
    flags = ["-m", model, "-p", 128, "-n", 1, "-r", 1, "--no-warmup", "-v"]
    done = run_captured([*command, *flags], environment)
    failed = set(re.findall(r"ggml-ssd: (.*) failed the self-check on", done.stderr))
    tried = set(re.findall(r"ggml-ssd: the self-check of (.*) found an NMSE", done.stderr))
    problem = failure_cause(done.stderr, done.returncode) if done.returncode else None
    return {"passed": sorted(tried - failed), "failed": sorted(failed), "problem": problem}
