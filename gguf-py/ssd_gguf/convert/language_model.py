"""The language model inside a checkpoint that also has encoders of images or sound."""

import re
from collections.abc import Sequence

from ..text import listed
from .config import Config
from .report import Report
from .stored import StoredTensor

_SECTIONS = ("llm_config", "text_config", "language_config")
_INHERITED = ("bos_token_id", "eos_token_id", "tie_word_embeddings", "quantization_config", "compression_config")
# Its tensors lie under a prefix, or keep the names that they have in a checkpoint of their own.
_OWN_NAME = re.compile(
    r"(?:(?:_orig_mod|module|base_model|model)\.)*"
    r"(?:language_model|llm|backbone|layers|mtp|lm_head|embeddings?|embed_tokens|norm|norm_f|final_layernorm)\."
)


def language_config(config: Config) -> Config | None:
    """None if the config wraps no other."""
    for key in filter(config.__contains__, _SECTIONS):
        return config.section(key).over(config.only(*_INHERITED))
    return None


def language_tensors(tensors: Sequence[StoredTensor], report: Report) -> list[StoredTensor]:
    others = [tensor.name for tensor in tensors if not _OWN_NAME.match(tensor.name)]
    if others:
        parts = sorted({name.removeprefix("model.").partition(".")[0] for name in others})
        report.warn(f"only the language model is converted, so the file takes only text; left out: {listed(parts)}")
    return [tensor for tensor in tensors if _OWN_NAME.match(tensor.name)]
