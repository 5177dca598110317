"""A program that uses llama-cpp-python, with contexts made before and after `enable()`. It prints JSON."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from llama_cpp import Llama

import ggml_ssd
from ggml_ssd import library

model, text, n_gpu_layers = sys.argv[1], Path(sys.argv[2]).read_bytes(), int(sys.argv[3])


def context():
    threads = {"n_threads": 1, "n_threads_batch": 2}
    return Llama(model, n_ctx=1024, n_gpu_layers=n_gpu_layers, logits_all=True, verbose=False, **threads)


def logits(llama, tokens):
    llama.reset()
    llama.eval(tokens)
    return llama.scores[: len(tokens)].astype(np.float64)


def n_taken():
    return library.stats()["taken"].get("scan", 0)


def nmse(actual, expected):
    return float(np.sum((actual - expected) ** 2) / np.sum(expected**2))


stock = context()
tokens = stock.tokenize(text, add_bos=False)
prompts = [tokens[:300], tokens[2000:2700], tokens[5000:5129]]
expected = [logits(stock, prompt) for prompt in prompts]

report = {"attached": [ggml_ssd.enable(), ggml_ssd.enable()]}
contexts = [context() for _ in prompts]
in_turn = list(map(logits, contexts, prompts))
report["taken_in_turn"] = n_taken()
with ThreadPoolExecutor(len(contexts)) as pool:
    at_once = list(pool.map(logits, contexts, prompts))
report["taken_at_once"] = n_taken() - report["taken_in_turn"]
contexts[0].close()
after_close = logits(contexts[1], prompts[1])

report["nmse"] = list(map(nmse, in_turn, expected))
report["repeats"] = [*map(np.array_equal, at_once, in_turn), np.array_equal(after_close, in_turn[1])]
report["earlier_context_nmse"] = nmse(logits(stock, prompts[0]), expected[0])
report["paths"] = library.paths_taken(library.stats())
for llama in (stock, *contexts):
    llama.close()
print(json.dumps(report))
