"""How a checkpoint generates: where it ends, and how it samples. llama.cpp's tools take these as their defaults."""

from dataclasses import dataclass, field

from ..errors import ModelError
from .config import Config, read_json
from .families.recipe import Recipe
from .llama_cpp import Feature, LlamaCpp
from .report import Report
from .source import Source
from .unread_settings import check_unread

# With transformers' defaults.
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
# The settings that change what is generated and have no key in GGUF, each with the value that turns it off.
_NEUTRAL: dict[str, object] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("stop_strings", "forced_bos_token_id", "forced_eos_token_id", "begin_suppress_tokens"), None),
    **dict.fromkeys(("sequence_bias", "force_words_ids", "exponential_decay_length_penalty", "top_h"), None),
    **dict.fromkeys(("watermarking_config", "dola_layers", "constraints"), None),
    "token_healing": False,
}
_GGUF_NAMES = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
# llama.cpp's usual chain, with the temperature ahead of the cuts, where transformers has it.
_SEQUENCE = "penalties;dry;temperature;top_n_sigma;top_k;typ_p;top_p;min_p;xtc"


@dataclass
class Generation:
    starts: list[int]  # bos_token_id
    ends: list[int]
    sampling: dict[str, float | str] = field(default_factory=dict)  # by the last part of general.sampling.*
    suppressed: list[int] = field(default_factory=list)


def read_generation(checkpoint: Source, recipe: Recipe, llama_cpp: LlamaCpp, report: Report) -> Generation:
    model = recipe.config
    # Without a file of their own, these settings are in the model's config, often with every default written out.
    defaults = _NEUTRAL | _SAMPLING | {"do_sample": False, "suppress_tokens": None, "bad_words_ids": None}
    name, values = "config.json", {key: model.raw(key) for key in defaults if model.raw(key) != defaults[key]}
    if path := checkpoint.find("generation_config.json"):
        name, values = path.name, read_json(path)
    config = Config(values, name)
    starts, ends = (
        [n for n in config.ids(key, default=model.ids(key)) if 0 <= n < recipe.spec.n_vocab]
        for key in ("bos_token_id", "eos_token_id")
    )
    generation = Generation(starts, ends, _read_sampling(config, recipe.spec.n_ctx, report))
    generation.suppressed = _read_suppressed(config, name, llama_cpp, report)
    for key, neutral in _NEUTRAL.items():
        if config.raw(key) not in (None, neutral, [], {}):
            report.differ(f"{name} sets {key}, which a GGUF file cannot hold")
    check_unread(config, name, report)
    return generation


def _read_sampling(config: Config, n_ctx: int, report: Report) -> dict[str, float | str]:
    """Where the checkpoint says nothing of do_sample, what it leaves out is left to llama.cpp."""
    settings: dict[str, float | str] = {}
    if "do_sample" in config and config.flag("do_sample", default=False):
        settings = {**_SAMPLING, "sequence": _SEQUENCE}
    for key in filter(config.__contains__, _SAMPLING):
        try:
            if key == "top_k":
                settings[key] = 0 if config.raw(key) == -1 else config.size(key, least=0)  # both mean no limit
            else:
                settings[key] = 0.0 if config.raw(key) == 0 else config.number(key)
        except ModelError as error:
            report.differ(str(error))
    if not config.flag("do_sample", default=True):
        settings["temperature"] = 0.0
    if settings.get("repetition_penalty", 1) != 1:
        settings["penalty_last_n"] = min(n_ctx, 1 << 20)  # transformers looks at all tokens, and llama.cpp at 64
    return {_GGUF_NAMES.get(key, key): value for key, value in settings.items()}


def _read_suppressed(config: Config, name: str, llama_cpp: LlamaCpp, report: Report) -> list[int]:
    words = config.id_lists("bad_words_ids")
    if any(len(word) > 1 for word in words):
        report.differ(f"{name} has several tokens in one of bad_words_ids, which a GGUF file cannot hold")
    suppressed = sorted({*config.ids("suppress_tokens"), *(word[0] for word in words if len(word) == 1)})
    if suppressed and llama_cpp.lacks(Feature.SUPPRESSED_TOKENS):
        report.differ(f"{name} has suppress_tokens or bad_words_ids, which only a newer llama.cpp obeys")
    return suppressed
