"""Convert a checkpoint to a GGUF file.

It reads Nemotron-H (dense and MoE), Mamba-2 (transformers' layout, the original releases', Codestral),
Granite 4 hybrids and Falcon-H1. Only a pytorch_model.bin needs PyTorch. No code from a checkpoint is run.

examples:
  ggml-ssd convert nvidia/NVIDIA-Nemotron-Nano-9B-v2 -o nano-9b.gguf --type q8_0
  ggml-ssd convert ./checkpoint -o model.gguf
"""

import argparse

from ggml_ssd.commands._model_file import add_output_arguments, write_and_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a checkpoint's folder, or its name on Hugging Face")
    add_output_arguments(parser)
    parser.add_argument("--type", help="f32, f16, bf16 or q8_0 (default: bf16 for a BF16 checkpoint, otherwise f16)")
    parser.add_argument("--tokenizer", metavar="SOURCE", help="take the tokenizer from this folder or name")
    parser.add_argument(
        "--pre-tokenizer", metavar="NAME", help="llama.cpp's name for the rule that splits words (default: detected)"
    )
    parser.add_argument("--name", help="the model's name in the file (default: its family and size)")


def run(args: argparse.Namespace) -> int:
    from ssd_gguf.convert import convert

    return write_and_report(
        lambda: convert(
            args.source,
            args.output,
            args.type,
            tokenizer=args.tokenizer,
            pre_tokenizer=args.pre_tokenizer,
            name=args.name,
            force=args.force,
            progress=True,
        ),
        args.json,
    )
