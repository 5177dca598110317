"""A model's predictions as stock and with the backend, against those with the host's serial F32 scan."""

import math
import operator
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path

from ggml_ssd import library
from ggml_ssd.errors import UserError
from ggml_ssd.hosts import Host
from ggml_ssd.hosts.host import failure_cause, run_captured
from ggml_ssd.precision import predictions
from ggml_ssd.signals import exit_on_termination
from ggml_ssd.sweep.table import Table

SERIAL_UBATCH = 128  # on a GPU, the host's scan goes token by token up to this length; on the CPU it always does
SERIAL_DELTA_UBATCH = 32  # on some GPUs, the host chunks its delta rule from 64 tokens on
_HEADER_BYTES = 64 << 20  # the tensors' names follow a vocabulary of a few MB
DEFAULT = "default"  # as a run's setting: the library's own, or the one in the environment
ANY_RULE = "any"
# Of stock from a reference. The demo model has 0.04 as Q2_K, and 0.7 with one matrix's rows reversed.
_MOST_QUANTIZATION_KL = 0.5


@dataclass(frozen=True)
class Limits:
    """How far a model's predictions may move before `ggml-ssd precision` fails. Each field is a flag of it."""

    max_ppl_change: float = field(default=0.1, metadata={"help": "percent of the reference's perplexity, either way"})
    max_mean_kl: float = field(default=1e-3, metadata={"help": "nats, over all positions"})
    max_kl: float = field(default=0.1, metadata={"help": "nats, at the worst position"})
    min_top1: float = field(default=98, metadata={"help": "percent of positions with the same likeliest token"})


@dataclass(frozen=True)
class Run:
    name: str
    ubatch: int
    precision: str | None = None  # of the backend; None runs the host as stock
    projection: str = "off"  # GGML_SSD_PROJECTION
    rule: str | None = "scan"  # that must take something
    model: str | None = None  # in the place of the one that is measured


@dataclass(frozen=True)
class Loss:
    """How far a run is from the reference, in the measures that have limits."""

    perplexity: float  # percent, either way
    mean_kl: float
    worst_kl: float
    other_top: float  # percent of the predictions

    def beyond(self, other: "Loss") -> "Loss":
        return Loss(*map(operator.sub, astuple(self), astuple(other)))


@dataclass(frozen=True)
class Result:
    run: Run
    perplexity: float
    perplexity_change: float  # percent of the reference's
    agreement: predictions.Agreement
    paths: dict[str, int]  # the scans that the backend took
    projections: dict[str, int]
    taken: dict[str, dict[str, int]] = field(default_factory=dict)  # by rule and path
    beyond_stock: Loss | None = None  # for our runs, where the reference is another file

    @property
    def loss(self) -> Loss:
        agreement = self.agreement
        return Loss(abs(self.perplexity_change), agreement.mean_kl, agreement.worst_kl, 100 - agreement.same_top)


def has_delta_net(model: Path) -> bool:
    """By the product that gives beta. The gguf package refuses a file with a type that it does not know."""
    with model.open("rb") as file:
        return re.search(rb"blk\.\d+\.ssm_(beta|ba)\.weight", file.read(_HEADER_BYTES)) is not None


def runs(
    device: str,
    ubatch: int,
    projections: Sequence[str] = (),
    reference_model: Path | None = None,
    delta_net: bool = False,
) -> list[Run]:
    """The reference comes first. Unless `projections` names settings to measure, ours have the default ones."""
    serial = ubatch if device == "cpu" else min(ubatch, SERIAL_DELTA_UBATCH if delta_net else SERIAL_UBATCH)
    if projections:
        ours = [
            Run(f"ours, projection={setting}", ubatch, "fast", setting, "projection")
            for setting in dict.fromkeys(projections)
        ]
    else:
        ours = [Run("ours", ubatch, DEFAULT, DEFAULT, ANY_RULE)]
        if device != "cpu" and not delta_net:  # only the scan has a strict form
            ours.append(Run("ours, strict", ubatch, "strict", DEFAULT, ANY_RULE))
        # The ubatch also changes how the host rounds its products. This run differs from the reference in us alone.
        if serial != ubatch:
            ours.append(Run("ours", serial, DEFAULT, DEFAULT, None))
    return [
        Run("reference", serial, model=str(reference_model) if reference_model else None),
        Run("stock", ubatch),
        *ours,
    ]


def _perplexity(
    host: Host, model: Path, arguments: Sequence[object], run: Run, saved: Path
) -> tuple[float, dict[str, dict[str, int]]]:
    """The perplexity, and what each rule took."""
    environment, stats_file = host.environment(), saved.with_suffix(".json")
    stats_file.unlink(missing_ok=True)
    saved.unlink(missing_ok=True)
    if run.precision:
        settings = {"GGML_SSD_PRECISION": run.precision, "GGML_SSD_PROJECTION": run.projection}
        if run.projection == "off":
            settings["GGML_SSD_EXPERTS"] = "off"
        environment = host.backend_environment(stats_file)
        environment |= {name: value for name, value in settings.items() if value != DEFAULT}
    command = [*host.command("llama-perplexity"), "-m", run.model or model, *arguments]
    tool = run_captured([*command, "-ub", run.ubatch, "--kl-divergence-base", saved], environment)
    if tool.returncode or not saved.exists():
        raise UserError(f"llama-perplexity failed: {failure_cause(tool.stderr, tool.returncode)}")
    # The tool can exit before its log is written, so its own complaint about a short text may be lost.
    if context := predictions.context_of_empty(saved):
        raise UserError(f"the text is too short, as it needs {2 * context} tokens: give a longer one, or a smaller -c")
    perplexity = predictions.perplexity(saved)
    if not run.precision:
        return perplexity, {}
    stats = library.read_stats(stats_file) or {"paths": {}, "declined": {}}
    taken = {rule: paths for rule in stats["paths"] if (paths := library.paths_taken(stats, rule))}
    if run.rule and not (taken if run.rule == ANY_RULE else run.rule in taken):
        raise UserError(_why_nothing(run.rule, stats["declined"], tool.stderr))
    return perplexity, taken


def _why_nothing(rule: str, declined: dict[str, dict[str, int]], log: str) -> str:
    reasons = [reason for name, counts in declined.items() if rule in (name, ANY_RULE) for reason in counts]
    lacking = "weights on a GPU" if rule == "projection" else "Mamba-2 or delta net layer"
    reasons = reasons or [f"the model has no {lacking}, or `ggml-ssd doctor` can say why"]
    what = "scan nor any other node" if rule == ANY_RULE else rule
    cause = "; ".join([*reasons, *re.findall(r"^ggml-ssd: (.*)", log, re.MULTILINE)])
    return f"the backend took no {what}, so there is nothing to compare: {cause}"


def measure(host: Host, model: Path, arguments: Sequence[object], planned: Sequence[Run]) -> Iterator[Result]:
    """Runs llama-perplexity with `arguments` once for each of `planned`."""
    with exit_on_termination(), tempfile.TemporaryDirectory(prefix="ggml-ssd-precision-") as directory:
        base_file, base, stock = Path(directory, "reference.bin"), math.nan, None
        for run in planned:
            saved = base_file if run is planned[0] else Path(directory, "other.bin")
            perplexity, taken = _perplexity(host, model, arguments, run, saved)
            if run is planned[0]:
                base = perplexity
                if not math.isfinite(base):
                    raise UserError(f"the reference's own perplexity is {base}, so the model is broken on this text")
            change, agreement = 100 * (perplexity / base - 1), predictions.compare(base_file, saved)
            result = Result(
                run, perplexity, change, agreement, taken.get("scan", {}), taken.get("projection", {}), taken
            )
            if planned[0].model and not (run.model or run.precision) and all(map(math.isfinite, astuple(result.loss))):
                stock = result.loss
                if stock.mean_kl > _MOST_QUANTIZATION_KL:
                    raise UserError(
                        f"{planned[0].model} is another model, or too far from this one to tell what the backend "
                        f"loses: stock's mean KL from it is {stock.mean_kl:.2g}. Give --reference the quantized "
                        "weights as F32, from `llama-quantize --allow-requantize`"
                    )
            yield replace(result, beyond_stock=result.loss.beyond(stock)) if stock and run.precision else result


def failures(results: Sequence[Result], limits: Limits) -> list[str]:
    """Where one of our runs is past a limit, not counting quantization's loss. Each test is one that NaN fails."""
    found = []
    for result in results:
        run, loss = result.run, result.beyond_stock or result.loss
        same_top = 100 - loss.other_top if result.beyond_stock else result.agreement.same_top
        tests = {
            f"perplexity moved by {loss.perplexity:.3g}%, past {limits.max_ppl_change:g}%": loss.perplexity
            <= limits.max_ppl_change,
            f"mean KL is {loss.mean_kl:.2g}, past {limits.max_mean_kl:g}": loss.mean_kl <= limits.max_mean_kl,
            f"worst KL is {loss.worst_kl:.2g}, past {limits.max_kl:g}": loss.worst_kl <= limits.max_kl,
            f"top-1 agrees on {same_top:.2f}%, under {limits.min_top1:g}%": same_top >= limits.min_top1,
        }
        if run.precision:
            name = (
                f"{run.name} at ubatch {run.ubatch}{', with the loss of stock taken off' * bool(result.beyond_stock)}"
            )
            found += [f"{name}: {text}" for text, passed in tests.items() if not passed]
    return found


def _notes(results: Sequence[Result]) -> list[str]:
    """Whose the loss is."""
    if not (added := [(result.run, result.beyond_stock) for result in results if result.beyond_stock]):
        if not results[0].run.model and any({"projection", "experts"} & set(result.taken) for result in results):
            return ["With a quantized model, our rows also show the reference's own rounding: add --reference."]
        return []
    stock = next(result.loss for result in results[1:] if not result.run.precision)
    losses = {"Quantization, as stock runs it, costs": stock}
    losses |= {f"Beyond that, {run.name} at ubatch {run.ubatch} costs": loss for run, loss in added}
    lines = [
        f"{subject} {loss.perplexity:+.4f}% in perplexity, {loss.mean_kl:+.1e} in mean KL, {loss.worst_kl:+.1e} in "
        f"worst KL and {loss.other_top:+.2f}% of top-1."
        for subject, loss in losses.items()
    ]
    return [*lines, "The limits apply to what we cost beyond stock. Below zero, we are nearer to the reference."]


def _taken_cell(result: Result) -> str:
    taken = {"scan": result.paths, "projection": result.projections} | result.taken
    return ", ".join(f"{count} {rule} ({path})" for rule, paths in taken.items() for path, count in paths.items())


def table(results: Sequence[Result], limits: Limits, title: str) -> Table:
    lines = [
        [
            result.run.name,
            str(result.run.ubatch),
            f"{result.perplexity:.4f}",
            f"{round(result.perplexity_change, 4) or 0:+.4f}%",
            f"{result.agreement.mean_kl:.1e}",
            f"{result.agreement.worst_kl:.1e}",
            f"{result.agreement.same_top:.2f}%",
            _taken_cell(result),
        ]
        for result in results
    ]
    kl_limits = f"{limits.max_mean_kl:.1e}", f"{limits.max_kl:.1e}"
    lines.append(["our limit", "", "", f"±{limits.max_ppl_change:g}%", *kl_limits, f"{limits.min_top1:g}%", ""])
    first = results[0]
    reference = "the host's serial F32 scan" + (f" on {Path(first.run.model).name}" if first.run.model else "")
    return Table(
        [f"{title}; {first.agreement.n_prediction} predictions against {reference}"],
        ["run", "ubatch", "perplexity", "change", "mean KL", "worst KL", "same top-1", "taken"],
        "<>>>>>><",
        lines,
        _notes(results),
    )
