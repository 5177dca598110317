"""The flags that are worth a try, given those that the user has."""

import re
from collections.abc import Sequence

from ggml_ssd.compare.flags import has, value
from ggml_ssd.compare.results import Trial

_BEST_UBATCH = 2048  # above it, a GPU waits for the host to build its mask
_DRAFT_LENGTH = ("--spec-draft-n-max", "--draft-max", "--draft", "--draft-n")  # the present name, then older ones
_DRAFT_MODEL = ("-md", "--model-draft", "--spec-draft-model")


def _number(text: str, default: int) -> int:
    return int(text) if text.isdecimal() and int(text) else default


def candidates(flags: Sequence[str], usage: str, n_prompt: int) -> list[Trial]:
    """`usage` is the server's --help, which tells what this version has."""
    trials = []
    batch = _number(value(flags, ("-b", "--batch-size"), "LLAMA_ARG_BATCH"), 2048)
    ubatch = min(batch, _number(value(flags, ("-ub", "--ubatch-size"), "LLAMA_ARG_UBATCH"), 512))
    if min(ubatch, n_prompt) != min(_BEST_UBATCH, n_prompt):
        wider = ["-b", str(_BEST_UBATCH)] if batch < _BEST_UBATCH else []
        trials.append(Trial(["-ub", str(_BEST_UBATCH), *wider], "prompt"))
    is_set = has(flags, ("-bs", "--backend-sampling")) or value([], (), "LLAMA_ARG_BACKEND_SAMPLING")
    if " --backend-sampling" in usage and not is_set:
        trials.append(Trial(["-bs"], "generation"))
    drafts = has(flags, _DRAFT_MODEL) or "draft" in value(flags, ("--spec-type",), "LLAMA_ARG_SPEC_TYPE")
    name = next((name for name in _DRAFT_LENGTH if name in usage), None)
    if drafts and name and (default := re.search(rf"{name}\b.*?default:\s+(\d+)", usage, re.DOTALL)):
        length = _number(value(flags, _DRAFT_LENGTH, "LLAMA_ARG_SPEC_DRAFT_N_MAX"), int(default[1]))
        others = [other for other in (2 * length, (length + 1) // 2) if other != length]
        trials += [Trial([name, str(other)], "generation") for other in others]
    return trials
