"""Measure an op's error beside its derived bound, or the backend's effect on a model's predictions.

With no model: the scan, or the gated delta rule, against float64, by value range and length. It shows each path,
stock, and emulated F16, TF32 and BF16 operands.
With -m: perplexity, KL divergence and top-1 agreement, for stock and for the backend, against the host's serial F32
scan. The backend has its default settings, or those in the environment. With --reference, quantization's loss is told
from ours, and the limits apply to ours. Flags after -- go to llama-perplexity.

The exit status is 1 if the backend is past a bound or a limit.

examples:
  ggml-ssd precision
  ggml-ssd precision --values usual large-x --tokens 512 8192 --shape 8x64x1x128
  ggml-ssd precision --delta-net --tokens 512
  ggml-ssd precision -m model.gguf -f text.txt --max-mean-kl 1e-4 -- -ngl 20
  ggml-ssd precision -m model-q4.gguf -f text.txt --reference model-f32.gguf
  ggml-ssd precision -m model.gguf -f text.txt --projections
"""

import argparse
import dataclasses
import itertools
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ggml_ssd import files
from ggml_ssd.bench.options import add_common_arguments, choose_device, print_table
from ggml_ssd.console import positive_int, print_json
from ggml_ssd.errors import UserError, say
from ggml_ssd.hosts import find_host
from ggml_ssd.ops.delta_net.study import DeltaNetStudy
from ggml_ssd.ops.mamba2.study import ScanStudy
from ggml_ssd.precision import model_level
from ggml_ssd.precision.model_level import Limits
from ggml_ssd.signals import exit_on_termination
from ggml_ssd.sweep.table import Table
from ggml_ssd.weight_types import PATHS

_TOKENS = (128, 512, 2048)
_MODEL_DEFAULTS = {"ctx_size": 2048, "ubatch": 512, "chunks": 4}
_PROJECTIONS = ("auto", "fp8")
_LIMITS = [field.name for field in dataclasses.fields(Limits)]
# llama-perplexity's flags that would change what the runs compare.
_OWN_FLAGS = (
    "-m",
    "--model",
    "-f",
    "--file",
    "-bf",
    "--binary-file",
    "-p",
    "--prompt",
    "-c",
    "--ctx-size",
    "-ub",
    "--ubatch-size",
    "--chunks",
    "--kl-divergence",
)


def _limit(text: str) -> float:
    if not 0 <= (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a finite number that is not negative, not {text!r}")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_arguments(parser)
    op = parser.add_argument_group("with no model")
    op.add_argument("--delta-net", action="store_true", default=None, help="study the gated delta rule, not the scan")
    op.add_argument("--values", nargs="+", metavar="NAME", help="value ranges, such as usual or spikes (default: all)")
    op.add_argument(
        "--shape",
        help=f"a model's name, or HEADSxDIMxGROUPSxSTATE (default: {ScanStudy.default_shape}), "
        f"or with --delta-net KEY_HEADSxHEADS (default: {DeltaNetStudy.default_shape})",
    )
    model = parser.add_argument_group("with a model")
    model.add_argument("-m", "--model", type=Path, help="a GGUF file")
    model.add_argument(
        "-f", "--file", type=Path, metavar="TEXT", help="UTF-8 text to predict, two contexts long or more"
    )
    model.add_argument(
        "--projections",
        nargs="*",
        choices=[*_PROJECTIONS, "on", *PATHS],
        metavar="SETTING",
        help=f"measure these values of GGML_SSD_PROJECTION, on a GPU (with none: {' '.join(_PROJECTIONS)})",
    )
    model.add_argument("--reference", type=Path, metavar="GGUF", help="the model unquantized, for the reference run")
    for flags, meaning in (
        (("-c", "--ctx-size"), "tokens in a chunk of the text (default: {ctx_size})"),
        (("-ub", "--ubatch"), "of stock and the backend (default: {ubatch})"),
        (("--chunks",), "the most chunks to use (default: {chunks})"),
    ):
        model.add_argument(*flags, type=positive_int, metavar="N", help=meaning.format(**_MODEL_DEFAULTS))
    for field in dataclasses.fields(Limits):
        meaning = f"{field.metadata['help']} (default: {field.default})"
        model.add_argument(f"--{field.name.replace('_', '-')}", type=_limit, metavar="X", help=meaning)
    model.add_argument("flags", nargs="*", metavar="-- FLAG", help="flags for llama-perplexity")


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) not in (None, [])}


def run(args: argparse.Namespace) -> int:
    if args.projections == []:
        args.projections = _PROJECTIONS
    if args.model and (stray := _given(args, "delta_net", "values", "shape", "tokens")):
        raise UserError(f"--{next(iter(stray)).replace('_', '-')} does not go with -m")
    if not args.model and (
        stray := _given(args, "file", "flags", "projections", "reference", *_MODEL_DEFAULTS, *_LIMITS)
    ):
        name = next(iter(stray))
        raise UserError(f"{args.flags[0] if name == 'flags' else '--' + name.replace('_', '-')} needs a model: add -m")
    device, device_name = choose_device(args.device)
    table, document, failures = (_model_level if args.model else _op_level)(args, device, device_name)
    if args.json:
        print_json(_finite_or_null({"device": device_name, **document, "failures": failures}))
    else:
        print_table(table, args.format)
    sys.stdout.flush()
    for failure in failures:
        say(failure)
    return int(bool(failures))


def _finite_or_null(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite_or_null(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite_or_null, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _op_level(args: argparse.Namespace, device: str, device_name: str) -> tuple[Table, dict[str, Any], list[str]]:
    kind = DeltaNetStudy if args.delta_net else ScanStudy
    if unknown := [name for name in args.values or () if name not in kind.value_ranges]:
        raise UserError(f"there is no value range {unknown[0]!r}: choose from {', '.join(kind.value_ranges)}")
    cases = list(itertools.product(args.values or kind.value_ranges, args.tokens or _TOKENS))
    try:
        study = kind(device, args.host, args.shape or kind.default_shape)
        rows = [study.measure(*case) for case in tqdm(cases, unit="row", leave=False, disable=None)]
    except MemoryError as error:
        raise UserError(f"the inputs do not fit in memory: {error}") from None
    document = {
        "shape": study.sizes,
        "subjects": {each.name: {"kind": each.kind, "bound": each.bound} for each in study.subjects},
        "dropped": study.dropped,
        "rows": list(map(dataclasses.asdict, rows)),
    }
    return study.table(rows, device_name), document, study.failures(rows)


def _model_level(args: argparse.Namespace, device: str, device_name: str) -> tuple[Table, dict[str, Any], list[str]]:
    if not args.file:
        raise UserError("-m needs a text to predict: add -f TEXT")
    for path in filter(None, (args.model, args.file, args.reference)):
        if not path.is_file():
            raise UserError(f"{path} is not a file")
    if args.projections and device == "cpu":
        raise UserError("--projections needs a GPU: on the CPU the host makes every product")
    if own := [flag for flag in args.flags if flag.replace("_", "-") in _OWN_FLAGS]:
        raise UserError(f"{own[0]} cannot be passed on to llama-perplexity, because this command sets it: see --help")
    n_ctx, ubatch, n_chunk = (_MODEL_DEFAULTS | _given(args, *_MODEL_DEFAULTS)).values()
    limits = Limits(**_given(args, *_LIMITS))
    arguments = ["-c", n_ctx, "-b", n_ctx, "--chunks", n_chunk]
    arguments += ["--device", "none"] * (args.device == "cpu") + args.flags
    host = find_host(args.host)
    delta_net = model_level.has_delta_net(args.model)
    planned = model_level.runs(device, min(ubatch, n_ctx), args.projections or (), args.reference, delta_net)

    with exit_on_termination(), tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="ggml-ssd-text-") as text:
        print(files.read_text(args.file), end="", file=text, flush=True)  # the tool would take any bytes for text
        measured = model_level.measure(host, args.model, ["-f", text.name, *arguments], planned)
        results = list(tqdm(measured, total=len(planned), unit="run", leave=False, disable=None))
    document = {
        "model": str(args.model),
        "host": str(host.bin_dir),
        "limits": dataclasses.asdict(limits),
        "results": list(map(dataclasses.asdict, results)),
    }
    table = model_level.table(results, limits, f"{args.model.name} on {device_name}")
    return table, document, model_level.failures(results, limits)
