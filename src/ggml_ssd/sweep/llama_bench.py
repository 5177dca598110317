"""One run of the host's llama-bench, for one test."""

import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggml_ssd import library
from ggml_ssd.errors import UserError
from ggml_ssd.hosts import Host
from ggml_ssd.hosts.host import STOPPED_STATUSES, ToolError

_OUT_OF_MEMORY = re.compile(
    r"out of (device )?memory|OutOfDeviceMemory|failed to allocate|insufficient memory|bad_alloc|ALLOC_FAILED",
    re.IGNORECASE,
)
# llama.cpp goes on without pinned memory, and a model's metadata may hold any words.
_HARMLESS = re.compile(r"of pinned memory|llama_model_loader: - kv")
_MEASURED = ("test_time", "avg_", "stddev_", "samples_")


@dataclass(frozen=True)
class Result:
    """What a run reported."""

    test: dict[str, Any]  # llama-bench's own record: the build, the machine, the settings and the samples
    counters: dict[str, Any]  # the backend's; empty for stock

    @property
    def samples(self) -> list[float]:
        """Tokens a second, in each repetition."""
        return [float(sample) for sample in self.test["samples_ts"]]


def run(host: Host, model: Path, flags: Sequence[str], backend_settings: Mapping[str, str] | None) -> Result:
    """Runs llama-bench with the backend and these variables added, or as stock if they are None."""
    output, counters = run_on(host, model, ["-o", "json", *flags], backend_settings)
    return Result(_only_test(output), counters)


def run_on(
    host: Host, model: Path, flags: Sequence[object], backend_settings: Mapping[str, str] | None
) -> tuple[str, dict[str, Any]]:
    """`run_counted` for llama-bench and a model, with any number of tests."""
    with tempfile.TemporaryDirectory() as directory:
        # Without -v it does not say why it failed.
        arguments = ["-m", _without_commas(model, Path(directory)), "-v", *flags]
        return run_counted(host, "llama-bench", arguments, backend_settings)


def run_counted(
    host: Host, tool: str, arguments: Sequence[object], backend_settings: Mapping[str, str] | None
) -> tuple[str, dict[str, Any]]:
    """A tool's stdout, and the backend's counters, which are empty for stock."""
    with tempfile.TemporaryDirectory() as directory:
        stats_file = Path(directory, "stats.json")
        if backend_settings is None:
            environment = host.environment()
        else:
            environment = host.backend_environment(stats_file) | dict(backend_settings)
        # These stand for flags in most tools, but not in llama-bench.
        environment = {name: value for name, value in environment.items() if not name.startswith("LLAMA_ARG_")}
        output = host.run(tool, *arguments, environment=environment)
        counters = library.read_stats(stats_file)
    if backend_settings is not None and counters is None:
        raise UserError(f"{' '.join(host.command(tool))} did not load the backend: `ggml-ssd doctor` may tell why")
    return output, counters or {}


def ran_out_of_memory(error: ToolError) -> bool:
    """Whether that is why a run failed."""
    if error.status in STOPPED_STATUSES:
        return error.killed_for_memory
    return any(_OUT_OF_MEMORY.search(line) and not _HARMLESS.search(line) for line in error.log.splitlines())


def _without_commas(model: Path, directory: Path) -> Path:
    """Another path to `model`, if llama-bench would take its own for a list of models."""
    if "," not in str(model):
        return model
    for file in model.parent.glob("*.gguf"):  # the other parts of a split model must lie beside the first
        _link(file, directory)
    return _link(model, directory)


def _link(file: Path, directory: Path) -> Path:
    link = directory / file.name.replace(",", "%2C")
    link.unlink(missing_ok=True)
    link.symlink_to(file.absolute())
    return link


def _only_test(output: str) -> dict[str, Any]:
    try:
        tests: list[dict[str, Any]] = json.loads(output[output.index("[\n") :], strict=False)
        first = tests[0]
    except (ValueError, IndexError) as error:
        raise UserError(f"llama-bench printed no result, but: {output.strip()[:200]!r}") from error
    if len(tests) > 1:
        varied = [key for key in first if not key.startswith(_MEASURED) and any(t[key] != first[key] for t in tests)]
        raise UserError(
            f"only -ub, -p, -d and -ncmoe take lists in a sweep: give one value for {' and '.join(varied) or 'a flag'}"
        )
    return first
