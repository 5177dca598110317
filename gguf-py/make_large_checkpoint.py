"""Write a BF16 checkpoint with Nemotron-Nano-9B-v2's shapes and random weights (17.8 GB), to measure `convert` on."""

import argparse
import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, quants
from numpy.typing import NDArray
from tqdm import tqdm

from ssd_gguf.convert.families.nemotron_h import NemotronH, config_of
from ssd_gguf.convert.families.recipe import in_layer
from ssd_gguf.convert.stored import READABLE_DTYPES
from ssd_gguf.file_types import is_matrix, takes_scale
from ssd_gguf.layout import EMBEDDING, OUTPUT, Tensor, tensors_of
from ssd_gguf.spec import ModelSpec
from ssd_gguf.synth.presets import PRESETS
from ssd_gguf.synth.tokenizer import letter_vocabulary
from ssd_gguf.synth.weights import RandomWeights
from ssd_gguf.tensor_types import NewerType

SPEC = PRESETS["nano-9b"].spec
_MOE = PRESETS["nano-30b"].spec
FP8_SPEC = replace(_MOE, layers=_MOE.layers[:33])
N_SHARD = 4
NAMES = {**NemotronH.names, EMBEDDING: "embeddings.weight"}


def write_tokenizer(folder: Path, spec: ModelSpec = SPEC) -> None:
    vocabulary = letter_vocabulary(spec.n_vocab)
    (folder / "vocab.json").write_text(json.dumps({text: index for index, text in enumerate(vocabulary.tokens)}))
    (folder / "merges.txt").write_text("\n".join(vocabulary.merges), encoding="utf-8")
    names = {f"{role}_token": vocabulary.tokens[token_id] for role, token_id in vocabulary.special_ids.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))


def values_of(tensor: Tensor, weights: RandomWeights) -> Iterator[NDArray[Any]]:
    for piece in weights.data(tensor, GGMLQuantizationType.BF16):
        if is_matrix(tensor):
            yield piece
        else:  # these come as F32, and checkpoints hold log(-A)
            yield quants.quantize(np.log(-piece) if tensor.role == "ssm_a" else piece, GGMLQuantizationType.BF16)


def entries_of(tensor: Tensor, is_fp8: bool) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """The name, type and shape of each tensor that stands for this one, in the order of their bytes."""
    shape = (tensor.size,) if tensor.role in ("ssm_a", "ssm_d", "ssm_norm.weight") else tensor.shape
    if "_exps." in tensor.role:
        matrix = tensor.role.removeprefix("ffn_").replace("_exps", "_proj")
        names = [f"backbone.{in_layer(tensor, 'mixer.experts')}.{index}.{matrix}" for index in range(shape[0])]
        shape = shape[1:]
    else:
        names = ["lm_head.weight" if tensor.role == OUTPUT else f"backbone.{in_layer(tensor, NAMES[tensor.role])}"]
    yield from ((name, "F8_E4M3" if is_fp8 else "BF16", shape) for name in names)
    yield from ((f"{name}_scale", "F32", ()) for name in names if is_fp8)


def write_shard(path: Path, tensors: Sequence[Tensor], weights: RandomWeights, fp8: bool = False) -> None:
    quantized = {tensor for tensor in tensors if fp8 and takes_scale(tensor) and tensor.role != OUTPUT}
    entries, end = {}, 0
    for tensor in tensors:
        for name, dtype, shape in entries_of(tensor, tensor in quantized):
            start, end = end, end + READABLE_DTYPES[dtype].itemsize * math.prod(shape)
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tqdm(tensors, path.name, disable=None):
            pieces = values_of(tensor, weights)
            if tensor in quantized:
                pieces = chain(
                    weights.data(tensor, NewerType.F8_E4M3), weights.data(tensor.scale, GGMLQuantizationType.F32)
                )
            file.writelines(piece.tobytes() for piece in pieces)
        file.flush()
        os.fsync(file.fileno())  # or a measurement that follows would pay for these writes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder that does not exist yet")
    parser.add_argument("--fp8", action="store_true", help="instead, Nemotron-3-Nano-30B's first 33 layers in FP8")
    args = parser.parse_args()
    folder, spec = args.folder, FP8_SPEC if args.fp8 else SPEC
    try:
        folder.mkdir()
    except OSError as error:
        parser.error(f"cannot make {folder}: {error.strerror}")
    (folder / "config.json").write_text(json.dumps(config_of(spec)))
    write_tokenizer(folder, spec)
    tensors, weights = tensors_of(spec), RandomWeights(spec, seed=0, n_muted=0)
    for index in range(N_SHARD):
        part = tensors[index * len(tensors) // N_SHARD : (index + 1) * len(tensors) // N_SHARD]
        write_shard(folder / f"model-{index + 1:05}-of-{N_SHARD:05}.safetensors", part, weights, args.fp8)


if __name__ == "__main__":
    main()
