"""Checkpoints to GGUF. Whatever can be checked without reading the weights is checked before a byte is written."""

from dataclasses import replace
from pathlib import Path

from ..errors import ModelError
from ..file_types import FILE_TYPES, total_bytes
from ..layout import tensors_of
from ..output import check_destination, check_space
from ..spec import ModelSpec
from ..text import as_utf8
from ..writer import Model, Summary, write_model
from .encode import Encoder
from .families import read_recipe
from .families.recipe import Recipe
from .generation import read_generation
from .llama_cpp import LlamaCpp, features_of_vocabulary
from .plan import Plan, make_plan
from .quantizer import QUANTIZER_TYPES, Quantizer
from .report import Report
from .source import Source, open_source
from .tokenizer import find_tokenizer, read_vocabulary
from .weight_files import WeightFiles

TYPES = ("f32", "f16", "bf16", "q8_0")  # those that need no llama.cpp
KEEP = "keep"  # as by default, but whatever the llama.cpp at hand can load


def convert(
    source: str | Path,
    path: Path,
    file_type: str | None = None,
    *,
    tokenizer: str | Path | None = None,
    pre_tokenizer: str | None = None,
    name: str | None = None,
    force: bool = False,
    progress: bool = False,
    llama_cpp: LlamaCpp | None = None,
    imatrix: Path | None = None,
    inexact: bool = False,
) -> Summary:
    """Writes the checkpoint in a folder, or of a Hugging Face name, to `path`.

    The file depends on the model and on what `llama_cpp` can load, not on where the checkpoint lies or how it is
    spelled. By default FP8 and NVFP4 matrices keep their bits, and the others are bf16 in a BF16 checkpoint, and f16
    elsewhere. A file that would behave unlike the checkpoint is written only if `inexact`.
    """
    llama_cpp = llama_cpp or LlamaCpp()
    target = LlamaCpp() if (file_type or "").lower() == KEEP else llama_cpp
    name = name and as_utf8(name, "--name")
    pre_tokenizer = pre_tokenizer and as_utf8(pre_tokenizer, "--pre-tokenizer")
    check_destination(path, force)
    if imatrix and imatrix.exists() and path.exists() and path.samefile(imatrix):
        raise ModelError(f"{path} is the importance matrix; name another file to write")
    file_type, quantizer = _read_type(file_type, imatrix, llama_cpp)
    checkpoint = open_source(source)
    report = Report(inexact)
    recipe = read_recipe(checkpoint, report)
    generation = read_generation(checkpoint, recipe, target, report)
    recipe.check_unread(report)
    words = open_source(tokenizer) if tokenizer else find_tokenizer(checkpoint, recipe.spec)
    vocabulary = read_vocabulary(words, recipe.spec.n_vocab, generation, pre_tokenizer, llama_cpp, report)
    _protect(words, path, "tokenizer" if words is not checkpoint else "checkpoint")
    if quantizer:
        quantizer.check(recipe.spec)

    files = WeightFiles(checkpoint, report)
    if headers := files.preview():
        plan = make_plan(recipe, headers, target, Report(), are_equal=lambda *_: True)
        _choose_types(plan, recipe, file_type, target, Report())
        check_space(path, total_bytes(plan.types) + (quantizer.n_byte(plan.spec) if quantizer else 0))
    report.settle()  # before the download
    tensors = files.read()
    _protect(checkpoint, path, "checkpoint")
    plan = make_plan(recipe, tensors, target, report)
    report.settle()
    _choose_types(plan, recipe, file_type, target, report)
    llama_cpp.warn_of_needs(plan.needs | features_of_vocabulary(vocabulary), report)

    with Encoder(plan.runs) as encoder:
        model = Model(
            name or _describe(recipe.title, replace(recipe.spec, tied_output=plan.spec.tied_output)),
            plan.spec,
            vocabulary.padded(plan.spec.n_vocab),  # only now that the embedding has borne out vocab_size
            encoder.data,
            warnings=tuple(report.warnings),
            differences=tuple(report.differences),
            types=plan.types,
            weight_only=tuple(plan.weight_only),
            sampling=generation.sampling,
        )
        write = quantizer.write if quantizer else write_model
        return write(model, path, plan.file_type, force=force, progress=progress)


def _read_type(name: str | None, imatrix: Path | None, llama_cpp: LlamaCpp) -> tuple[str, Quantizer | None]:
    chosen, known = (name or KEEP).lower(), (KEEP, *TYPES, *QUANTIZER_TYPES)
    if chosen not in known:
        raise ModelError(f"unknown type {name!r}; choose one of {', '.join(known)}")
    if chosen in QUANTIZER_TYPES:
        return chosen, Quantizer(chosen, imatrix, llama_cpp)
    if imatrix:
        raise ModelError("--imatrix needs a --type that llama-quantize makes, such as q4_k_m")
    return chosen, None


def _choose_types(plan: Plan, recipe: Recipe, file_type: str, llama_cpp: LlamaCpp, report: Report) -> None:
    if file_type in TYPES:
        plan.choose_types(FILE_TYPES[file_type])
    elif file_type in QUANTIZER_TYPES:  # the quantizer starts from the checkpoint's own precision
        plan.choose_types(FILE_TYPES.get(plan.dtype.lower(), FILE_TYPES["f32"]))
    else:
        plan.choose_types(FILE_TYPES["bf16" if plan.dtype == "BF16" else "f16"])
        plan.keep_codes(recipe, llama_cpp, report)


def _protect(source: Source, path: Path, what: str) -> None:
    """--force is for an earlier result: not for a file that was read, by any name, nor for those beside it."""
    files = source.found if path.suffix == ".gguf" else source.found.union(source.files())
    if path.exists() and any(map(path.samefile, files)):
        raise ModelError(f"{path} is part of the {what}; name another file to write")


def _describe(title: str, spec: ModelSpec) -> str:
    count = sum(tensor.size for tensor in tensors_of(spec))
    return f"{title} {count / 1e9:.1f}B" if count >= 1e9 else f"{title} {count / 1e6:.3g}M"
