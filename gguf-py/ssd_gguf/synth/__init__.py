"""Models with a real one's shapes and types, and random weights: they run at its speed and say nothing."""

import os
from dataclasses import replace
from pathlib import Path

from ..errors import ModelError
from ..file_types import find_file_type
from ..spec import DRAFT, QWENS, Family, ModelSpec
from ..tensor_types import SCALED_TYPES
from ..writer import Model, Summary, write_model
from .presets import find_preset
from .tokenizer import N_UNPRINTABLE, letter_vocabulary
from .weights import RandomWeights

# llama.cpp's graphs for these ignore the scales of their experts or of their other matrices.
_UNSCALED = (Family.QWEN3_NEXT, Family.KIMI_LINEAR, Family.GPT_OSS)


def synthesize(
    preset: str,
    path: Path,
    file_type: str | None = None,
    *,
    seed: int = 0,
    mtp: bool = False,
    force: bool = False,
    progress: bool = False,
) -> Summary:
    """Writes the preset of that name to `path`, by default in its own type. The same arguments give the same bytes."""
    if seed < 0:
        raise ModelError(f"the seed must be 0 or more, not {seed}")
    chosen = find_preset(preset)
    spec = with_draft_layer(chosen.spec) if mtp else chosen.spec
    types = find_file_type(chosen.file_type if file_type is None else file_type)
    if types.base in SCALED_TYPES and spec.family in _UNSCALED:
        raise ModelError(f"llama.cpp does not apply the scales of {file_type} in {preset}: choose another type")
    weights = RandomWeights(spec, seed, n_muted=N_UNPRINTABLE)
    model = Model(f"{chosen.title} (random weights)", spec, letter_vocabulary(spec.n_vocab), weights.data)
    return write_model(model, path, types, force=force, progress=progress, n_thread=len(os.sched_getaffinity(0)))


def with_draft_layer(spec: ModelSpec) -> ModelSpec:
    """The model with a layer for multi-token prediction."""
    if spec.family not in QWENS and not (spec.family is Family.NEMOTRON_H and spec.experts):
        raise ModelError("only the Qwens and the Nemotrons with experts can have a layer for multi-token prediction")
    return replace(spec, layers=spec.layers + DRAFT)
