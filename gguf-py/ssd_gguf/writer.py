"""Streams a model into a GGUF file, never holding a whole tensor."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn, cast

import numpy as np
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter
from numpy.typing import NDArray
from tqdm import tqdm

from .appender import appending
from .file_types import FileType, assign_types, byte_size, total_bytes
from .layout import Tensor, tensors_of
from .metadata import add_architecture
from .output import staged_file
from .spec import ModelSpec
from .tensor_types import TensorType
from .vocabulary import Vocabulary, add_vocabulary

# Gives a tensor's data, already in the given type, as consecutive pieces of any size.
TensorData = Callable[[Tensor, TensorType], Iterable[NDArray[Any]]]


@dataclass(frozen=True)
class Model:
    name: str
    spec: ModelSpec
    vocabulary: Vocabulary
    data: TensorData
    warnings: tuple[str, ...] = ()
    differences: tuple[str, ...] = ()  # how the file behaves unlike its source; it records them
    types: Mapping[Tensor, TensorType] | None = None  # the file's tensors, if not as its file type has them
    weight_only: tuple[Tensor, ...] = ()  # NVFP4 matrices whose activations must not be rounded to 4 bits
    sampling: Mapping[str, float | str] = field(default_factory=dict)  # by the last part of general.sampling.*


@dataclass(frozen=True)
class Summary:
    path: str
    name: str
    architecture: str
    parameters: int
    bytes: int
    tensor_types: dict[str, int]  # how many tensors have each ggml type
    warnings: tuple[str, ...]
    differences: tuple[str, ...]

    def __str__(self) -> str:
        types = ", ".join(f"{count} {name}" for name, count in self.tensor_types.items())
        size = f"{self.bytes / 2**30:.2f} GiB" if self.bytes >= 2**30 else f"{self.bytes / 2**20:.1f} MiB"
        return f"{self.path}: {self.name}, {self.architecture}, {self.parameters:,} parameters, {size} ({types})"


def write_model(
    model: Model, path: Path, file_type: FileType, *, force: bool, progress: bool, n_thread: int = 1
) -> Summary:
    with staged_file(path, total_bytes(_types(model, file_type)), force) as staged:
        return replace(write_file(model, staged, file_type, progress=progress, n_thread=n_thread), path=str(path))


def write_file(model: Model, path: Path, file_type: FileType, *, progress: bool, n_thread: int = 1) -> Summary:
    """Writes straight to `path`, which the caller removes after an error."""
    types = _types(model, file_type)
    sizes = {tensor: byte_size(tensor.size, ggml_type) for tensor, ggml_type in types.items()}
    with closing(GGUFWriter(path, model.spec.architecture)) as writer:
        writer.add_name(model.name)
        writer.add_file_type(file_type.code)
        writer.add_quantization_version(GGML_QUANT_VERSION)
        add_architecture(writer, model.spec)
        add_vocabulary(writer, model.vocabulary)
        for key, value in model.sampling.items():
            getattr(writer, f"add_sampling_{key}")(value)
        writer.add_array("ggml_ssd.differences", list(model.differences))
        writer.add_array("general.tensor_extra.name", [tensor.name for tensor in model.weight_only])
        writer.add_array("general.tensor_extra.prec_a4", [False] * len(model.weight_only))
        for tensor, ggml_type in types.items():
            number = cast(GGMLQuantizationType, ggml_type)  # it only writes it
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), sizes[tensor], number)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

        # GGUFWriter takes only whole tensors, so the data goes straight to its file.
        assert writer.fout
        file = writer.fout[0]
        writer.write_padding(file, file.tell())
        n_byte = sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes.values())
        with _progress_bar(total_bytes(types), progress) as bar, appending(file, n_byte, n_thread) as append:
            for tensor, ggml_type in types.items():
                n_written = 0
                for piece in model.data(tensor, ggml_type):
                    n_written += append(piece)
                    bar.update(piece.nbytes)
                assert n_written == sizes[tensor], tensor.name
                append(np.zeros(-n_written % writer.data_alignment, np.uint8))

    return Summary(
        path=str(path),
        name=model.name,
        architecture=model.spec.architecture,
        parameters=sum(tensor.size for tensor in types if not tensor.scale_of),
        bytes=path.stat().st_size,
        tensor_types=dict(Counter(ggml_type.name for ggml_type in types.values()).most_common()),
        warnings=model.warnings,
        differences=model.differences,
    )


def _types(model: Model, file_type: FileType) -> Mapping[Tensor, TensorType]:
    return model.types or assign_types(model.spec, tensors_of(model.spec), file_type)


def _progress_bar(n_byte: int, shown: bool) -> "tqdm[NoReturn]":
    interval = 0.2 if sys.stderr.isatty() else 10  # a log keeps every update
    return tqdm(
        desc="writing", total=n_byte, unit="B", unit_scale=True, delay=1, mininterval=interval, disable=not shown
    )
