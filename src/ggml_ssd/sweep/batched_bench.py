"""One run of the host's llama-batched-bench: generation in several sequences at once."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ggml_ssd.errors import UserError
from ggml_ssd.hosts import Host
from ggml_ssd.hosts.host import ToolError
from ggml_ssd.sweep.llama_bench import Result, run_counted
from ggml_ssd.sweep.plan import Case, Plan

TOOL = "llama-batched-bench"

_ATTEMPTS = 5
_WARM_UP_TOKENS = 16  # the tool aborts if a context has no room for them
_SPEED = re.compile(r'"speed_tg": (\d+\.\d+),')  # with no prompt, the rest of the line has a NaN and is no JSON

# What becomes of llama-bench's flags. These have the same value here, but for a list's separator.
_WITH_VALUE = {
    "--cache-type-k": ("-ctk",),
    "--cache-type-v": ("-ctv",),
    "--cpu-mask": ("-C",),
    "--cpu-strict": (),
    "--device": ("-dev",),
    "--lazy-mode": ("-lzm",),
    "--load-mode": ("-lm",),
    "--main-gpu": ("-mg",),
    "--n-gpu-layers": ("-ngl",),
    "--numa": (),
    "--override-tensor": ("-ot",),
    "--poll": (),
    "--prio": (),
    "--rpc": ("-rpc",),
    "--split-mode": ("-sm",),
    "--tensor-split": ("-ts",),
    "--threads": ("-t",),
}
_SEPARATORS = {"--device": "/", "--tensor-split": "/", "--override-tensor": ";"}
# These have no value here: the flag, and the value of llama-bench's that calls for it.
_SWITCHES = {
    ("-nkvo", "--no-kv-offload"): ("--no-kv-offload", "1"),
    ("-nopo", "--no-op-offload"): ("--no-op-offload", "1"),
    ("--no-host",): ("--no-host", "1"),
    ("--repack",): ("--no-repack", "0"),
    ("-mmp", "--mmap"): ("--no-mmap", "0"),
}
_WITHOUT_EFFECT = ("--no-warmup", "--offline", "--progress", "-v", "--verbose")


def problem(host: Host, plan: Plan) -> str | None:
    """Why parallel sequences cannot be measured under the conditions of the plan's other rows."""
    if not host.find_command(TOOL):
        return f"the llama.cpp in {host.bin_dir} has no {TOOL}: build that, or run `ggml-ssd host install --force`"
    try:
        list(_translated(plan.other_flags))
    except UserError as error:
        return str(error)
    return None


def flags(plan: Plan, case: Case) -> list[str]:
    """The tool has no repetitions, so the count is repeated, and once more for a warm-up of the same shape."""
    n_seq = case.n_seq or 1
    counts = ",".join([str(n_seq)] * (plan.repetitions + 1))
    n_ctx = n_seq * max(case.depth + plan.n_gen, _WARM_UP_TOKENS)
    words = ["-fa", plan.flash_attn, "-c", n_ctx, "-b", plan.n_batch]
    words += ["-ub", plan.generation_ubatch, "-npp", case.depth, "-ntg", plan.n_gen, "-npl", counts]
    words += ["--n-cpu-moe", case.n_cpu_moe] if case.n_cpu_moe else []
    return [*map(str, words), *(word for pair in _translated(plan.other_flags) for word in pair if word)]


def _translated(bench_flags: Sequence[str]) -> Iterator[tuple[str, str]]:
    words = iter(bench_flags)
    for word in words:
        name = word.replace("_", "-")
        if flag := next((flag for flag, others in _WITH_VALUE.items() if name in (flag, *others)), None):
            value = next(words, "").replace(_SEPARATORS.get(flag, ","), ",")
            if (flag, value) != ("--device", "auto"):
                yield flag, value
        elif switch := next((switch for names, switch in _SWITCHES.items() if name in names), None):
            if next(words, "") == switch[1]:
                yield switch[0], ""
        elif name == "--delay":
            next(words, "")
        elif name not in _WITHOUT_EFFECT:
            raise UserError(f"{TOOL} has nothing for llama-bench's {word}")


def run(host: Host, model: Path, plan: Plan, case: Case, backend_settings: Mapping[str, str] | None) -> Result:
    """The samples are the tokens a second of all sequences together.

    The tool exits without waiting for its logger, so a run that lacks its last lines is repeated.
    """
    arguments = ["-m", model, "--output-format", "jsonl", *flags(plan, case)]
    for _ in range(_ATTEMPTS):
        output, counters = run_counted(host, TOOL, arguments, backend_settings)
        if len(samples := list(map(float, _SPEED.findall(output)))[1:]) == plan.repetitions and all(samples):
            return Result({"samples_ts": samples}, counters)
    raise ToolError(TOOL, 0, f"error: it printed {len(samples)} of {plan.repetitions} speeds")
