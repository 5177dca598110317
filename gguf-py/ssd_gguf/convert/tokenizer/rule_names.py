"""The names that llama.cpp takes for a rule that splits words. It refuses to load a file with any other."""

from difflib import get_close_matches

from ..report import Report

# Those of llama-cpp-python 0.3.38. A later llama.cpp has more, so another name is no error.
_LISTED = """
    a.x-4.0 afmoe bailingmoe bailingmoe2 bloom chameleon chatglm-bpe codeshell cohere2moe command-r dbrx deepseek-coder
    deepseek-llm deepseek-r1-qwen deepseek-v3 default domyn-edge domyn-small exaone exaone-moe exaone4 f2llmv2 falcon
    falcon-h1 falcon3 flint gemma4 gigachat glm4 glm5 gpt-2 gpt-4o gpt3-finnish granite-docling granite-embed-multi-311m
    granite-embed-multi-97m grok-2 hunyuan hunyuan-dense hy_v4 inkling2 jais jais-2 jina-de jina-es jina-v1-en
    jina-v2-code jina-v2-de jina-v2-es jina-v5-nano joyai-llm k2-horizon kanana2 kimi-k2 kormo laguna lfm2 llada-moe
    llama-bpe llama-v3 llama3 llama4 megrez mellum mellum2 midm-2.0 minerva-7b minicpm5 minimax-m2 mmbert modern-bert
    mpt nemotron-3.5-embed olmo phi-2 pixtral poro-chat qwen2 qwen35 refact roberta-bpe sarvam-moe seed-coder smaug-bpe
    smollm solar-open soprano spark2_5 stablelm2 starcoder superbpe talkie tekken tekken-num3 tiny_aya trillion ufakzeka
    viking whitespace youtu zonos3
"""
KNOWN_NAMES = tuple(_LISTED.split())


def warn_if_unknown(name: str, report: Report) -> None:
    if name not in KNOWN_NAMES:
        hint = "".join(f" (did you mean {near!r}?)" for near in get_close_matches(name.lower(), KNOWN_NAMES, n=1))
        report.warn(f"unknown pre-tokenizer {name!r}{hint}: only a llama.cpp that has that name will load the file")
