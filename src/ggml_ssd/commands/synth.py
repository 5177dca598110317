"""Write a GGUF file with a real model's shapes and random weights.

It runs like the real model, so it serves for benchmarks without a download. Its text is noise.

presets:
  nano-9b  nano-4b  nano-30b  super-120b  (Nemotron)
  super-small  (the first 22 layers of super-120b)
  mamba2-130m  mamba2-2.7b  codestral-7b  granite-h-small  falcon-h1-7b
  mamba-370m  (Mamba-1)
  qwen3.5-35b  qwen3.5-27b  (gated delta nets)
  qwen3-next-small  kimi-linear-small  (the first 12 layers of Qwen3-Next-80B and of Kimi-Linear-48B)
  llama-8b  gpt-oss-20b  (transformers, with no scan)
  minimax-m3-small  (a small MiniMax-M3, with sparse attention)
  tiny  (a Nemotron-H for tests)

types:
  f32  f16  bf16  f8_e4m3  nvfp4  mxfp4_moe
  q8_0  q6_k  q5_k_m  q5_1  q5_0  q4_k_m  q4_1  q4_0  q3_k_m  q2_k
  iq4_nl  iq4_xs  iq3_m  iq3_s  iq3_xs  iq3_xxs  iq2_m  iq2_s  iq2_xs  iq2_xxs  iq1_m  iq1_s

example:
  ggml-ssd synth nano-9b -o nano-9b.gguf
"""

import argparse

from ggml_ssd.commands._model_file import add_output_arguments, report
from ggml_ssd.signals import exit_on_termination
from ssd_gguf.synth import synthesize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("preset", metavar="PRESET", help="a preset above, or its model's full name")
    add_output_arguments(parser)
    parser.add_argument("--type", help="a type above (default: q4_k_m; mxfp4_moe for gpt-oss, q8_0 for Mamba-1)")
    parser.add_argument(
        "--mtp", action="store_true", help="add a layer for multi-token prediction to a Qwen or a Nemotron with experts"
    )
    parser.add_argument("--seed", type=int, default=0, help="the same seed gives the same file (default: 0)")


def run(args: argparse.Namespace) -> int:
    with exit_on_termination():
        summary = synthesize(
            args.preset, args.output, args.type, seed=args.seed, mtp=args.mtp, force=args.force, progress=True
        )
    return report(summary, args.json)
