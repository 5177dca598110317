"""Report the host, the GPUs, the self-check, and what the backend will take.

It exits with status 1, and tells the fix, if the backend cannot work here. Paste its output into a bug report.
With -m it adds what each rule takes of that model, why not the rest, and the memory to leave free.

examples:
  ggml-ssd doctor
  ggml-ssd doctor -m model.gguf -- -p 512 -ub 512 -n 1 -d 32768
  ggml-ssd doctor -m model.gguf --card rtx-4090
"""

import argparse
import math
import platform
import shlex
from pathlib import Path
from typing import Any

from ggml_ssd import explain, library
from ggml_ssd.console import add_host_argument, print_json
from ggml_ssd.errors import UserError
from ggml_ssd.hosts import find_host, gpus
from ggml_ssd.hosts.probe import attach_problem, has_attached_gpu, probe
from ggml_ssd.interop.device import Device

_TOOLS = (
    "llama",
    "llama-cli",
    "llama-completion",
    "llama-bench",
    "llama-batched-bench",
    "llama-server",
    "llama-perplexity",
    "test-backend-ops",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--model", type=Path, metavar="GGUF", help="say what is taken of this model")
    parser.add_argument(
        "--card",
        type=explain.card_key,
        choices=explain.CARDS,
        metavar="NAME",
        help=f"answer for this card, which need not be here: {', '.join(explain.CARDS)}",
    )
    add_host_argument(parser)
    usual = " ".join(explain.USUAL_WORK)
    parser.add_argument("flags", nargs="*", metavar="-- FLAG", help=f"flags for llama-bench (for a GPU: {usual})")


def run(args: argparse.Namespace) -> int:
    model, card, flags = args.model, args.card, args.flags
    if not model and (card or flags):
        raise UserError("--card and llama-bench's flags need a model: add -m")
    if model and not model.is_file():
        raise UserError(f"the model {model} is not a file")
    report = _examine(args.host)
    if model and not report["problems"]:
        try:
            report["model"] = _examine_model(args.host, model, explain.CARDS[card] if card else _card(report), flags)
        except UserError as error:
            report["problems"].append(str(error))
    if args.json:
        print_json(report)
    else:
        for label, text in _lines(report):
            print(f"{label:<12}{text}")
        if "model" in report:
            print(f"\n{_model_text(report['model'])}", end="")
    return 1 if report["problems"] else 0


def _examine(host_dir: Path | None) -> dict[str, Any]:
    """The backend's description from inside the host, or from this process if there is no host that loads."""
    report: dict[str, Any] = {
        "library": str(library.library_path()),
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "host_dir": None,
        "tools": [],
    }
    try:
        host = find_host(host_dir)
        report |= {"host_dir": str(host.bin_dir), "tools": [name for name in _TOOLS if host.find_command(name)]}
        host.backend_environment()  # fails if another backend is in the way, or the preload library is missing
        report |= probe(host)
        problem = attach_problem(report)
    except UserError as error:
        report |= library.describe()
        problem = str(error)
    return report | {"problems": [problem] if problem else [], "warnings": _warnings(report)}


def _card(report: dict[str, Any]) -> explain.Card | None:
    """The first GPU, if the backend is attached to the host's."""
    if not has_attached_gpu(report):
        return None
    facts = Device.cuda(0)
    name = report["cuda"]["gpus"][0]["name"]
    return explain.Card(name, facts.compute_capability, facts.n_processor, facts.shared_bytes)


def _examine_model(
    host_dir: Path | None, model: Path, card: explain.Card | None, flags: list[str] | None
) -> dict[str, Any]:
    work = flags or list(explain.USUAL_WORK if card else explain.CPU_WORK)
    counters = explain.explain(find_host(host_dir), model.absolute(), card, work)
    return {
        "file": model.name,
        "card": card and card.name,
        "flags": work,
        "counters": counters,
        "leave_free_bytes": explain.bytes_to_leave_free(counters) if card else None,
    }


def _model_text(found: dict[str, Any]) -> str:
    title = f"{found['file']} on {found['card'] or 'the CPU'}, in llama-bench {shlex.join(found['flags'])}"
    scratch = f"Scratch: {math.ceil(found['counters']['scratch_bytes'] / 2**20)} MiB."
    if free := math.ceil((found["leave_free_bytes"] or 0) / 2**20):
        scratch += f" Leave {free} MiB of the card free: llama.cpp's --fit-target must be at least that."
    others = f"Any other rule found no node of its kind{'' if found['card'] else ', or needs a GPU: try --card'}."
    return explain.table(found["counters"], [title], [others, scratch]).terminal()


def _warnings(report: dict[str, Any]) -> list[str]:
    """What leaves the backend working, but with less gain than the user may expect."""
    warnings = [gpus.CPU_ONLY_WARNING] if gpus.backend_misses_gpu() else []
    if report["host"]["attached"]:
        warnings += report["messages"]
    devices = report["host"]["devices"]
    if report["host"]["attached"] and report["cuda"]["gpus"] and not any("CUDA" in each["name"] for each in devices):
        warnings.append(
            "this llama.cpp has no CUDA device, so the backend cannot use the GPU: build it with -DGGML_CUDA=ON, or "
            "run `ggml-ssd host install --device cuda`"
        )
    return warnings


def _lines(report: dict[str, Any]) -> list[tuple[str, str]]:
    cuda, host, settings = report["cuda"], report["host"], report["settings"]
    architectures = cuda["architectures"]
    architectures = ", ".join(map(str, architectures)) if isinstance(architectures, list) else architectures
    kernels = f"CUDA {cuda['toolkit']} (for {architectures}) and CPU" if cuda["toolkit"] else "the CPU alone"
    cards = [
        f"{gpu['name']}, compute capability {gpu['compute_capability']}, {gpu['sm_count']} SMs" for gpu in cuda["gpus"]
    ]
    lines = [
        ("ggml-ssd", f"{report['version']}, built for {kernels}"),
        ("library", report["library"]),
        ("system", report["system"]),
        ("CPU kernel", report["cpu"]),
        ("driver", f"CUDA {cuda['driver']}" if cuda["driver"] else "none" if cuda["toolkit"] else "not used"),
        *(("GPU", card) for card in cards or [f"none ({cuda['problem']})" if cuda["problem"] else "none"]),
        ("host", report["host_dir"] or "none"),
    ]
    if report["tools"]:
        lines.append(("tools", ", ".join(report["tools"])))
    if host["attached"]:
        lines.append(("self-check", f"passed, with ggml's backend API {host['api_version']}"))
        lines += [("device", f"{each['name']}: {_device_state(each['problem'])}") for each in host["devices"]]
        lines.append(("takes", _takes(settings)))
        if has_attached_gpu(report):
            lines.append(("", _takes_of_projections(settings["projection"])))
            if (experts := settings["experts"]) != "off":
                scope = "where this card is known to gain" if experts == "auto" else "even at a loss"
                lines.append(("", f"experts in prefill, {scope} (GGML_SSD_EXPERTS={experts})"))
            for rule in ("decode_attention", "prefill_attention", "delta_net", "short_delta_net"):
                if settings[rule] != "off":
                    scope = "even at a loss" if settings[rule] == "on" else "where this card is known to gain"
                    lines.append(("", f"{rule.replace('_', ' ')}, {scope} (GGML_SSD_{rule.upper()}={settings[rule]})"))
            if settings["indexer"] != "0":
                lines.append(("", f"MiniMax-M3's page indexer in prefill (GGML_SSD_INDEXER={settings['indexer']})"))
            for rule in ("short_mixer", "router", "skinny", "skinny_experts"):
                if settings[rule] != "off":
                    lines.append(("", f"few tokens, by the rule {rule} (GGML_SSD_{rule.upper()}={settings[rule]})"))
    else:
        lines.append(("self-check", "failed" if host["problem"] and settings["enabled"] else "not run"))
        lines.append(("takes", "nothing"))
    lines += [("warning", warning) for warning in report["warnings"]]
    return lines + [("problem", problem) for problem in report["problems"]]


def _device_state(problem: str | None) -> str:
    return f"left to the host: {problem}" if problem else "attached"


def _takes_of_projections(setting: str) -> str:
    if setting == "off":
        return "no projection, because of GGML_SSD_PROJECTION=off"
    scopes = {"auto": "where this card is known to gain", "fp8": "the large ones in FP8, even at a loss"}
    scope = scopes.get(setting, "wherever there is a kernel")
    return f"projections in prefill, {scope} (GGML_SSD_PROJECTION={setting})"


def _takes(settings: dict[str, Any]) -> str:
    if settings["scan"] == "off":
        return "no scan, because of GGML_SSD_SCAN=off"
    return (
        f"Mamba-2 scans of more than {max(1, settings['min_tokens'])} tokens a sequence "
        f"(path {settings['scan']}, precision {settings['precision']}), "
        + ("with the mixer around each" if settings["mixer"] else "but no mixer, because of GGML_SSD_MIXER=0")
    )
