"""The types that only llama.cpp's own quantizer makes, from an unquantized file that is written first."""

import sys
from dataclasses import replace
from pathlib import Path

from gguf import GGUFReader

from ..errors import ModelError
from ..file_types import FILE_TYPES, FileType, assign_types, total_bytes
from ..layout import tensors_of
from ..output import staged_file
from ..spec import DRAFT, ModelSpec
from ..staging import scratch_file
from ..writer import Model, Summary, write_file
from .llama_cpp import LlamaCpp
from .tensor_counts import count_tensor_types

# Each name, and the type whose mix gives about its size.
QUANTIZER_TYPES = {
    **{name: name for name in FILE_TYPES if name.startswith(("q", "iq", "mxfp4")) and name != "q8_0"},
    **{"q5_k_s": "q5_k_m", "q4_k_s": "q4_k_m", "q3_k_l": "q3_k_m", "q3_k_s": "q3_k_m"},
}
_NEED_IMATRIX = ("iq3_xs", "iq3_xxs", "iq2_m", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s")


class Quantizer:
    """What can be checked is checked at once, as the quantizer runs only after the download and a whole file."""

    def __init__(self, name: str, imatrix: Path | None, llama_cpp: LlamaCpp) -> None:
        if not llama_cpp.quantize:
            raise ModelError(
                f"--type {name} needs llama-quantize: name a llama.cpp with --host, or run `ggml-ssd host install`"
            )
        if not imatrix and name in _NEED_IMATRIX:
            raise ModelError(f"--type {name} needs --imatrix, with a file from llama-imatrix")
        self._name, self._imatrix, self._run = name, imatrix, llama_cpp.quantize
        self._row_lengths = _read_row_lengths(imatrix) if imatrix else None

    def check(self, spec: ModelSpec) -> None:
        if self._row_lengths is None:
            return
        row_lengths = {tensor.name: tensor.shape[-1] for tensor in tensors_of(spec)}
        for name, length in self._row_lengths.items():
            if row_lengths.get(name) != length:
                raise ModelError(f"{self._imatrix} is of another model: this one has no {name} with rows of {length}")

    def n_byte(self, spec: ModelSpec) -> int:
        """About the size of the result."""
        return total_bytes(assign_types(spec, tensors_of(spec), FILE_TYPES[QUANTIZER_TYPES[self._name]]))

    def write(self, model: Model, path: Path, first_type: FileType, *, force: bool, progress: bool) -> Summary:
        assert model.types
        n_byte = total_bytes(model.types) + self.n_byte(model.spec)
        with staged_file(path, n_byte, force) as staged, scratch_file(path.resolve(), unquantized=True) as first:
            summary = write_file(model, first, first_type, progress=progress)
            if progress:
                print(f"quantizing to {self._name} with llama-quantize", file=sys.stderr)
            self._run([*self._options(model.spec), first, staged, self._name.upper()])
            types = count_tensor_types(staged)
        return replace(summary, path=str(path), bytes=path.stat().st_size, tensor_types=types)

    def _options(self, spec: ModelSpec) -> list[object]:
        options: list[object] = ["--imatrix", self._imatrix.resolve()] if self._imatrix else []
        if DRAFT in spec.layers and self._name in _NEED_IMATRIX:  # llama-imatrix does not run the draft head
            options += ["--tensor-type", rf"^blk\.{spec.layers.index(DRAFT)}\.=q4_k"]
        return options


def _read_row_lengths(imatrix: Path) -> dict[str, int] | None:
    """Of the matrices that the file covers. None for the format of older builds, which is left to the quantizer."""
    if not imatrix.is_file():
        raise ModelError(f"--imatrix {imatrix} is not a file")
    with imatrix.open("rb") as file:
        start = file.read(4)
    if start != b"GGUF":
        if not 0 < int.from_bytes(start, "little") < 1 << 16:  # that format opens with its number of matrices
            raise ModelError(f"--imatrix {imatrix} is not a file from llama-imatrix")
        return None
    try:
        sums = [tensor for tensor in GGUFReader(imatrix).tensors if tensor.name.endswith(".in_sum2")]
    except (ValueError, IndexError, KeyError) as error:
        raise ModelError(f"--imatrix {imatrix} is damaged: {error}") from error
    if not sums:
        raise ModelError(f"--imatrix {imatrix} is not a file from llama-imatrix")
    return {tensor.name.removesuffix(".in_sum2"): int(tensor.shape[0]) for tensor in sums}
