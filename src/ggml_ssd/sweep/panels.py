"""What a sweep's chart shows. A panel varies one size, and holds the others at those of the main group of prompts."""

from dataclasses import dataclass

from ggml_ssd.sweep.advice import advise
from ggml_ssd.sweep.results import Row, Sweep

_AXES = {
    "-p": ("n_prompt", "prompt, tokens"),
    "-d": ("depth", "depth, tokens of context"),
    "-ncmoe": ("n_cpu_moe", "layers with experts on the CPU"),
}


@dataclass(frozen=True)
class Panel:
    """Speed against one size."""

    rows: dict[int, Row]  # by that size, ascending
    x_label: str
    y_label: str
    held: str  # the flags that the sweep varies and this panel does not


def panels(sweep: Sweep) -> list[list[Panel]]:
    """Line by line, the prompt's panel and then generation's: ubatches and sequences first, then each list."""
    group, varied = sweep.prompt_groups()[0], sweep.plan.varied
    main = group[-1]
    prompt_label = f"tokens/s on a prompt of {main.n_prompt}"
    generation_label = f"tokens/s in all, generating {sweep.plan.n_gen} each"
    generations = [row for row in sweep.all_rows if not row.ubatch and _agree(row, main, {"-d", "-ncmoe"})]
    lines = [
        [
            Panel({row.ubatch or 0: row for row in group}, "ubatch, tokens", prompt_label, main.setting(varied)),
            Panel(
                {row.n_seq or 1: row for row in generations},
                "sequences at once",
                generation_label,
                main.setting(varied - {"-p"}),
            ),
        ]
    ]
    ubatch = advise(sweep).ubatch or max((row.ubatch or 0 for row in group if row.ours.speed), default=main.ubatch or 0)
    for flag, (field, x_label) in _AXES.items():
        if flag in varied:
            others = varied - {flag}
            rows = [row for row in sweep.rows if _agree(row, main, others if row.ubatch else others - {"-p"})]
            prompts = {getattr(row, field): row for row in rows if row.ubatch == min(ubatch, row.n_prompt)}
            y_label = "tokens/s on the prompt" if flag == "-p" else prompt_label
            lines.append([Panel(prompts, x_label, y_label, f"-ub {ubatch} {main.setting(others)}".strip())])
            if flag != "-p":
                single = {getattr(row, field): row for row in rows if not row.ubatch}
                y_label = f"tokens/s, generating {sweep.plan.n_gen}"
                lines[-1].append(Panel(single, x_label, y_label, main.setting(others - {"-p"})))
    fewest = 2 if varied else 1  # beside a list, a lone point tells nothing more
    return list(filter(None, ([panel for panel in line if len(panel.rows) >= fewest] for line in lines)))


def _agree(a: Row, b: Row, flags: set[str]) -> bool:
    return a.setting(flags) == b.setting(flags)
