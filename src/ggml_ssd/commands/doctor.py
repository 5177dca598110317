"""Report the host, the GPUs, their tuning, the self-checks, and what the backend will take.

It exits with status 1, and tells the fix, if the backend cannot work here. Paste its output into a bug report.
With -m it adds what each rule takes of that model, why not the rest, and the memory to leave free.

examples:
  ggml-ssd doctor
  ggml-ssd doctor -m model.gguf -- -p 512 -ub 512 -n 1 -d 32768
  ggml-ssd doctor -m model.gguf -- -ub 512 -ngl 99 -ncmoe 20
  ggml-ssd doctor -m model.gguf --card rtx-4090
"""

import argparse
import os
import platform
import shlex
from pathlib import Path
from typing import Any

from ggml_ssd import explain, library
from ggml_ssd.commands.demo import MODEL
from ggml_ssd.console import add_host_argument, print_json
from ggml_ssd.errors import UserError
from ggml_ssd.explain.findings import Findings, examine
from ggml_ssd.hosts import checkup, find_host, gpus
from ggml_ssd.hosts.probe import attach_problem, has_attached_gpu, probe
from ggml_ssd.interop.device import Device
from ggml_ssd.signals import exit_on_termination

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
    parser.add_argument(
        "flags", nargs="*", metavar="-- FLAG", help=f"flags of llama-server or llama-bench (a GPU's defaults: {usual})"
    )


@exit_on_termination()
def run(args: argparse.Namespace) -> int:
    model, card, flags = args.model, args.card, args.flags
    if not model and (card or flags):
        raise UserError("--card and llama.cpp's flags need a model: add -m")
    if model and not model.is_file():
        raise UserError(f"the model {model} is not a file")
    report, model_text = _examine(args.host), ""
    if model and not report["problems"]:
        try:
            found = examine(find_host(args.host), model, explain.CARDS[card] if card else _card(report), flags)
            report["model"] = _model_report(model, found)
            place = found.card.name if found.card else "the CPU"
            model_text = "\n" + found.text(f"{model.name} on {place}, in llama-bench {shlex.join(found.work.flags)}")
        except UserError as error:
            report["problems"].append(str(error))
    if args.json:
        print_json(report)
    else:
        for label, text in _lines(report):
            print(f"{label:<12}{text}")
        print(model_text, end="")
    return 1 if report["problems"] else 0


def _examine(host_dir: Path | None) -> dict[str, Any]:
    """The backend's description from inside the host, or from this process if there is no host that loads."""
    report: dict[str, Any] = {
        "library": str(library.library_path()),
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "host_dir": None,
        "tools": [],
        "llama_version": None,
        "kernel_checks": None,
    }
    try:
        host = find_host(host_dir)
        report |= {"host_dir": str(host.bin_dir), "tools": [name for name in _TOOLS if host.find_command(name)]}
        report["llama_version"] = checkup.llama_version(host)
        host.backend_environment()  # fails if another backend is in the way, or the preload library is missing
        report |= probe(host)
        if not (problem := attach_problem(report)):
            report["kernel_checks"] = checkup.check_kernels(host, MODEL)
    except UserError as error:
        report |= library.describe()
        problem = str(error)
    kinds = {card["name"]: card for card in report["host"]["cards"]}
    report["tuning"] = [card | {"record": next(iter(card["records"]), None)} for card in kinds.values()]
    return report | {"problems": [problem] if problem else [], "warnings": _warnings(report)}


def _card(report: dict[str, Any]) -> explain.Card | None:
    """The first GPU, if the backend is attached to the host's."""
    if not has_attached_gpu(report):
        return None
    facts = Device.cuda(0)
    name = report["cuda"]["gpus"][0]["name"]
    return explain.Card(name, facts.compute_capability, facts.n_processor, facts.shared_bytes)


def _model_report(model: Path, found: Findings) -> dict[str, Any]:
    return {
        "file": model.name,
        "card": found.card and found.card.name,
        "flags": found.work.flags,
        "ignored_flags": found.work.ignored,
        "counters": found.counters,
        "host_ops": found.host_ops,
        "tuned_scratch_bytes": found.tuned_scratch_bytes,
        "leave_free_bytes": found.leave_free_bytes,
    }


def _warnings(report: dict[str, Any]) -> list[str]:
    """What leaves the backend working, but with less gain than the user may expect."""
    warnings = [gpus.CPU_ONLY_WARNING] if gpus.backend_misses_gpu() else []
    if report["host"]["attached"]:
        warnings += report["messages"]
    if checks := report["kernel_checks"]:
        warnings += [f"{each} failed its self-check, so the host keeps that work" for each in checks["failed"]]
        warnings += [f"llama-bench failed on the demo model: {checks['problem']}"] if checks["problem"] else []
    for card in report["tuning"]:
        if program := card["outdated_by"]:
            warnings.append(
                f"the tuning record of {card['name']} is from another version of {program}: `ggml-ssd tune` renews it"
            )
        warnings += [
            f"{rule} is off on {card['name']}, where it was found wrong: `ggml-ssd tune --rules {rule}` checks it again"
            for rule in card["wrong"]
        ]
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
    if report["host_dir"]:
        ggml = f", with ggml {host['version']}" if host["version"] else ""
        lines.append(("llama.cpp", f"{report['llama_version'] or 'of an unknown version'}{ggml}"))
    if report["tools"]:
        lines.append(("tools", ", ".join(report["tools"])))
    if host["attached"]:
        lines.append(("self-check", f"passed, with ggml's backend API {host['api_version']}"))
        lines.append(("kernels", _kernel_checks(report["kernel_checks"])))
        lines += [("device", f"{each['name']}: {_device_state(each['problem'])}") for each in host["devices"]]
        lines.append(("takes", _takes(settings)))
        for card in report["tuning"]:
            lines.append(("rules", f"{card['name']}: {', '.join(card['rules']) or 'none'}"))
            more = f"; `ggml-ssd tune` may add: {', '.join(card['untuned'])}" if card["untuned"] else ""
            lines.append(("tuning", f"{', '.join(card['records']) or 'no record'}{more}"))
        if changed := sorted(f"{name}={value}" for name, value in os.environ.items() if _is_setting(name, settings)):
            lines.append(("settings", " ".join(changed)))
    else:
        lines.append(("self-check", "failed" if host["problem"] and settings["enabled"] else "not run"))
        lines.append(("takes", "nothing"))
    lines += [("warning", warning) for warning in report["warnings"]]
    return lines + [("problem", problem) for problem in report["problems"]]


def _device_state(problem: str | None) -> str:
    return f"left to the host: {problem}" if problem else "attached"


def _is_setting(name: str, settings: dict[str, Any]) -> bool:
    return name.startswith("GGML_SSD_") and name.removeprefix("GGML_SSD_").lower() in (*settings, "rules")


def _kernel_checks(checks: dict[str, Any] | None) -> str:
    if not checks:
        return "not checked, as the host has no llama-bench"
    counts = f"{len(checks['passed'])} passed and {len(checks['failed'])} failed"
    return f"{counts} of the self-checks that the demo model needs"


def _takes(settings: dict[str, Any]) -> str:
    if settings["scan"] == "off":
        return "no scan, because of GGML_SSD_SCAN=off"
    return (
        f"Mamba-2 scans of more than {max(1, settings['min_tokens'])} tokens a sequence "
        f"(path {settings['scan']}, precision {settings['precision']}), "
        + ("with the mixer around each" if settings["mixer"] else "but no mixer, because of GGML_SSD_MIXER=0")
    )
