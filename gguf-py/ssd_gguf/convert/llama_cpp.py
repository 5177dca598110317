"""The llama.cpp that a file is made for: what it can load, its tokenizer and its quantizer."""

import mmap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from ..spec import DRAFT, Family, ModelSpec
from ..tensor_types import NewerType, TensorType
from ..vocabulary import Vocabulary
from .report import Report

CURRENT = "the llama.cpp of llama-cpp-python 0.3.38 (`ggml-ssd host install`)"


class Feature(Enum):
    """What only newer builds load. Build numbers do not tell, so each has text that such a build's binaries hold."""

    FP8 = "FP8 weights", b"f8_e4m3\0"
    NVFP4 = "NVFP4 weights", b"input_scale\0"  # the loader's name for a scale: the type itself is older
    # Build 9222 loads these, and ignores some of their scales. The text is of the loader that applies them all.
    GATED_NVFP4 = "NVFP4 weights in Granite, Bamba or Falcon-H1", b"output scales require a separate output weight"
    CACHE_SCALES = "scales for an FP8 attention cache", b"KV cache scales for layer"
    DRAFT_HEAD = "Nemotron-H's multi-token prediction", b"llama_model_nemotron_h_moe9graph_mtp"
    LATENT_EXPERTS = "latent experts", b".moe_latent_size\0"
    LAYER_EXPERTS = "experts whose width or top-k differs by layer", b"75B.A9B\0"
    LAYER_EXPERT_COUNTS = "a number of experts that differs by layer", b"per-layer Nemotron expert count"
    SUPPRESSED_TOKENS = "tokens that are never generated", b"tokenizer.ggml.suppress_tokens\0"
    FIRST_SPACE = "a tokenizer that puts a space only at a text's start", b"tokenizer.ggml.metaspace.prepend_scheme\0"
    MARKS_IN_WORDS = "combining marks inside the words of `tekken` and `gpt-4o`", rb"(?=[\p{L}\p{M}])([^a-z])"

    def __init__(self, words: str, mark: bytes) -> None:
        self.words = words
        self.mark = mark


class Tokenized(NamedTuple):
    ids: list[list[int]]  # of each text, with special tokens added and parsed
    ends: list[int]  # the tokens that end a generation


@dataclass(frozen=True)
class LlamaCpp:
    """By default a current build that is not at hand."""

    name: str = CURRENT
    features: frozenset[Feature] | None = frozenset(Feature)  # None: unknown
    quantize: Callable[[Sequence[object]], object] | None = None  # runs llama-quantize with these arguments
    # Runs a GGUF file's tokenizer. It gives None if this build cannot, and raises OSError if it can run none.
    tokenize: Callable[[Path, Sequence[str]], Tokenized | None] | None = None

    def lacks(self, feature: Feature) -> bool:
        return self.features is not None and feature not in self.features

    def warn_of_needs(self, needed: set[Feature], report: Report) -> None:
        if doubtful := [each.words for each in Feature if each in needed - (self.features or frozenset())]:
            verdict = "only a recent llama.cpp runs" if self.features is None else f"{self.name} does not run"
            report.warn(f"{verdict} this file, which has {' and '.join(doubtful)}; {CURRENT} does")


def features_in(binaries: Iterable[Path]) -> frozenset[Feature]:
    """Those of the build with these libraries, or with this program if it is static."""
    found: set[Feature] = set()
    for path in (path for path in binaries if path.stat().st_size):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            found.update(feature for feature in Feature if content.find(feature.mark) >= 0)
    return frozenset(found)


def feature_for(ggml_type: TensorType, family: Family) -> Feature:
    """That which FP8 or NVFP4 matrices need."""
    if ggml_type is NewerType.F8_E4M3:
        return Feature.FP8
    return Feature.GATED_NVFP4 if family in (Family.GRANITE, Family.FALCON_H1) else Feature.NVFP4


def features_of(spec: ModelSpec) -> set[Feature]:
    """Those that a model needs, whatever its types."""
    has = {
        Feature.DRAFT_HEAD: DRAFT in spec.layers,
        Feature.LATENT_EXPERTS: bool(spec.experts and spec.experts.n_latent),
        Feature.LAYER_EXPERTS: bool(spec.layer_experts),
        Feature.LAYER_EXPERT_COUNTS: len({experts.n_expert for experts in spec.layer_experts if experts}) > 1,
    }
    return {feature for feature in has if has[feature]}


def features_of_vocabulary(vocabulary: Vocabulary) -> set[Feature]:
    has = {Feature.FIRST_SPACE: vocabulary.add_first_space, Feature.SUPPRESSED_TOKENS: bool(vocabulary.suppressed)}
    return {feature for feature in has if has[feature]}
