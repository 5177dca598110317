"""Models with a real one's shapes and types, and random weights: they run at its speed and say nothing."""

from pathlib import Path

from ..errors import ModelError
from ..file_types import find_file_type
from ..writer import Model, Summary, write_model
from .presets import find_preset
from .tokenizer import N_UNPRINTABLE, letter_vocabulary
from .weights import RandomWeights


def synthesize(
    preset: str, path: Path, file_type: str = "q4_k_m", *, seed: int = 0, force: bool = False, progress: bool = False
) -> Summary:
    """Writes the preset of that name to `path`. The same arguments give the same bytes."""
    if seed < 0:
        raise ModelError(f"the seed must be 0 or more, not {seed}")
    chosen = find_preset(preset)
    weights = RandomWeights(chosen.spec, seed, n_muted=N_UNPRINTABLE)
    model = Model(f"{chosen.title} (random weights)", chosen.spec, letter_vocabulary(chosen.spec.n_vocab), weights.data)
    return write_model(model, path, find_file_type(file_type), force=force, progress=progress)
