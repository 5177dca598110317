"""Write a BF16 checkpoint with Nemotron-Nano-9B-v2's shapes and random weights (17.8 GB), to measure `convert` on."""

import argparse
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, quants
from numpy.typing import NDArray
from tqdm import tqdm

from ssd_gguf.convert.families.nemotron_h import NemotronH
from ssd_gguf.convert.families.recipe import in_layer
from ssd_gguf.file_types import is_matrix
from ssd_gguf.layout import EMBEDDING, OUTPUT, Tensor, tensors_of
from ssd_gguf.synth.presets import PRESETS
from ssd_gguf.synth.tokenizer import letter_vocabulary
from ssd_gguf.synth.weights import RandomWeights

SPEC = PRESETS["nano-9b"].spec
N_SHARD = 4
NAMES = {**NemotronH.names, EMBEDDING: "embeddings.weight"}


def write_config(folder: Path) -> None:
    assert SPEC.attention
    assert SPEC.ssm
    config = {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": SPEC.layers,
        "vocab_size": SPEC.n_vocab,
        "hidden_size": SPEC.n_embd,
        "intermediate_size": SPEC.n_ff,
        "mamba_num_heads": SPEC.ssm.n_head,
        "mamba_head_dim": SPEC.ssm.head_dim,
        "ssm_state_size": SPEC.ssm.d_state,
        "n_groups": SPEC.ssm.n_group,
        "num_attention_heads": SPEC.attention.n_head,
        "num_key_value_heads": SPEC.attention.n_head_kv,
        "head_dim": SPEC.attention.head_dim,
    }
    (folder / "config.json").write_text(json.dumps(config))


def write_tokenizer(folder: Path) -> None:
    vocabulary = letter_vocabulary(SPEC.n_vocab)
    (folder / "vocab.json").write_text(json.dumps({text: index for index, text in enumerate(vocabulary.tokens)}))
    (folder / "merges.txt").write_text("\n".join(vocabulary.merges), encoding="utf-8")


def values_of(tensor: Tensor, weights: RandomWeights) -> Iterator[NDArray[Any]]:
    for piece in weights.data(tensor, GGMLQuantizationType.BF16):
        if is_matrix(tensor):
            yield piece
        else:  # these come as F32, and checkpoints hold log(-A)
            yield quants.quantize(np.log(-piece) if tensor.role == "ssm_a" else piece, GGMLQuantizationType.BF16)


def write_shard(path: Path, tensors: Sequence[Tensor], weights: RandomWeights) -> None:
    entries, end = {}, 0
    for tensor in tensors:
        name = "lm_head.weight" if tensor.role == OUTPUT else f"backbone.{in_layer(tensor, NAMES[tensor.role])}"
        shape = (tensor.size,) if tensor.role in ("ssm_a", "ssm_d", "ssm_norm.weight") else tensor.shape
        start, end = end, end + 2 * tensor.size
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tqdm(tensors, path.name, disable=None):
            file.writelines(piece.tobytes() for piece in values_of(tensor, weights))
        file.flush()
        os.fsync(file.fileno())  # or a measurement that follows would pay for these writes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder that does not exist yet")
    folder = parser.parse_args().folder
    try:
        folder.mkdir()
    except OSError as error:
        parser.error(f"cannot make {folder}: {error.strerror}")
    write_config(folder)
    write_tokenizer(folder)
    tensors, weights = tensors_of(SPEC), RandomWeights(SPEC, seed=0, n_muted=0)
    for index in range(N_SHARD):
        part = tensors[index * len(tensors) // N_SHARD : (index + 1) * len(tensors) // N_SHARD]
        write_shard(folder / f"model-{index + 1:05}-of-{N_SHARD:05}.safetensors", part, weights)


if __name__ == "__main__":
    main()
