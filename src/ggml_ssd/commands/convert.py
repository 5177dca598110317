"""Convert a checkpoint to a GGUF file.

It reads Nemotron-H (dense, MoE, Puzzle, and inside VL and Omni models), Mamba-2 (transformers' layout, the original
releases', Codestral), Granite 4 hybrids, Bamba and Falcon-H1, unquantized or in FP8 or NVFP4. Only a
pytorch_model.bin needs PyTorch. No code from a checkpoint is run.

The file gives the checkpoint's tokens, prompts, ends of generation and logits. Where it cannot, convert stops and names
the cause.

types:
  by default  FP8 and NVFP4 keep their bits if the host can load them; the rest is bf16 if it was, or else f16
  keep        the same, whatever the host can load
  f32  f16  bf16  q8_0
  by the host's llama-quantize:
    q6_k  q5_k_m  q5_k_s  q5_1  q5_0  q4_k_m  q4_k_s  q4_1  q4_0  q3_k_l  q3_k_m  q3_k_s  q2_k
    mxfp4_moe  iq4_nl  iq4_xs  iq3_m  iq3_s
  and only with --imatrix:
    iq3_xs  iq3_xxs  iq2_m  iq2_s  iq2_xs  iq2_xxs  iq1_m  iq1_s

examples:
  ggml-ssd convert nvidia/NVIDIA-Nemotron-Nano-9B-v2 -o nano-9b.gguf --type q4_k_m
  ggml-ssd convert ./checkpoint -o model.gguf
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ggml_ssd.commands._model_file import add_output_arguments, report
from ggml_ssd.console import add_host_argument
from ggml_ssd.errors import UserError
from ggml_ssd.hosts import Host, find_host
from ggml_ssd.hosts.host import BASE_LIBRARY
from ggml_ssd.hosts.tokenizer import run_tokenizer
from ggml_ssd.signals import exit_on_termination
from ssd_gguf.convert import convert
from ssd_gguf.convert.llama_cpp import LlamaCpp, Tokenized, features_in


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a checkpoint's folder, or its name on Hugging Face")
    add_output_arguments(parser)
    parser.add_argument("--type", help="a type above")
    parser.add_argument("--imatrix", type=Path, metavar="FILE", help="an importance matrix, from llama-imatrix")
    add_host_argument(parser)
    parser.add_argument("--tokenizer", metavar="SOURCE", help="take the tokenizer from this folder or name")
    parser.add_argument(
        "--pre-tokenizer", metavar="NAME", help="llama.cpp's name for the rule that splits words (default: detected)"
    )
    parser.add_argument("--name", help="the model's name in the file (default: its family and size)")
    parser.add_argument(
        "--inexact", action="store_true", help="accept a file that behaves unlike the checkpoint, and record how in it"
    )


def run(args: argparse.Namespace) -> int:
    llama_cpp = _find_llama_cpp(args.host)
    with exit_on_termination():
        summary = convert(
            args.source,
            args.output,
            args.type,
            tokenizer=args.tokenizer,
            pre_tokenizer=args.pre_tokenizer,
            name=args.name,
            force=args.force,
            progress=True,
            llama_cpp=llama_cpp,
            imatrix=args.imatrix,
            inexact=args.inexact,
        )
    return report(summary, args.json)


def describe_host(host: Host) -> LlamaCpp:
    def quantize(arguments: Sequence[object]) -> None:
        host.run("llama-quantize", *arguments, environment=host.environment())

    def tokenize(model: Path, texts: Sequence[str]) -> Tokenized | None:
        answer = run_tokenizer(host, model, texts)
        return Tokenized(*answer) if answer else None

    libraries = [path for name in ("libllama.so", BASE_LIBRARY) if (path := host.library(name))]
    commands = map(host.find_command, ("llama-quantize", "llama-cli", "llama-server"))
    programs = [Path(words[0]) for words in commands if words]
    features = features_in(libraries if len(libraries) == 2 else programs[:1])
    # None at all may also be a script that starts the real program.
    is_known = bool(features) or len(libraries) == 2
    return LlamaCpp(
        f"the llama.cpp in {host.bin_dir}",
        features if is_known else None,
        quantize if host.find_command("llama-quantize") else None,
        tokenize if host.library("libllama.so") else None,
    )


def _find_llama_cpp(directory: Path | None) -> LlamaCpp:
    """Most conversions need none, so only a --host that is wrong is an error."""
    try:
        return describe_host(find_host(directory))
    except UserError:
        if directory:
            raise
        return LlamaCpp(features=None)
