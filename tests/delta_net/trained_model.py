"""The small Qwen3.5 that `scripts/train-demo-model --delta-net` trains, and the settings that force our rules."""

from pathlib import Path

import numpy as np
from demo_model.qwen_spec import SPEC
from gguf import GGUFReader, TokenType
from small_models import SmallModel

from ssd_gguf.file_types import find_file_type
from ssd_gguf.synth import with_draft_layer
from ssd_gguf.synth.weights import RandomWeights
from ssd_gguf.vocabulary import Vocabulary
from ssd_gguf.writer import Model, write_model

TRAINED = SmallModel(SPEC, Path(__file__).with_name("trained.gguf"))
BOTH_ON = {"GGML_SSD_SHORT_DELTA_NET": "on", "GGML_SSD_DELTA_NET": "on"}


def write_with_draft_layer(path):
    """As F32. The layer is random, but only with one does the server keep snapshots to roll back to."""
    reader, spec = GGUFReader(TRAINED.path), with_draft_layer(SPEC)
    stored, random = {tensor.name: tensor.data for tensor in reader.tensors}, RandomWeights(spec, seed=0, n_muted=0)
    tokens, types, pre, merges = (
        reader.get_field(f"tokenizer.ggml.{key}").contents() for key in ("tokens", "token_type", "pre", "merges")
    )
    vocabulary = Vocabulary(tokens, list(map(TokenType, types)), pre, merges, special_ids={"bos": 0, "eos": 1})

    def data(tensor, ggml_type):
        return [stored[tensor.name].astype(np.float32)] if tensor.name in stored else random.data(tensor, ggml_type)

    write_model(Model("drafting", spec, vocabulary, data), path, find_file_type("f32"), force=False, progress=False)
    return path
